from xlm_platform.cli.commands import main

main()

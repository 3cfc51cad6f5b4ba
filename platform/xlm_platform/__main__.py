from xlm_platform.cli import main

main()

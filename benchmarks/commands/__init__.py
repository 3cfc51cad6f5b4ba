"""How long each command takes, beside its Python function, a submitted job and its peer."""

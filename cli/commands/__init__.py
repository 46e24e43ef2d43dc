"""One module per group of commands. `cli.main` lists them."""

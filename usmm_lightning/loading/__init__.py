"""Networks from names, checkpoints and source files, with the preprocessing that their weights record."""

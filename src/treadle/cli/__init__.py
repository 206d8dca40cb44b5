"""The `treadle` command: argument parsing and printing."""

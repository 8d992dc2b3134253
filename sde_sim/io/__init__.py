"""Reading problems and results from files."""

"""Results to the terminal and to files."""

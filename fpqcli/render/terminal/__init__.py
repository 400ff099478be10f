"""Shows a report on the terminal. Each command has a view in the module of its name."""

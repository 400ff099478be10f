"""The `fpq` command."""

"""The command line. Each command's module lists its options and hands a request to its workflow."""

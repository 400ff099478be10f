"""The machine and the process: devices, ranks, workers, signals, and files that appear whole."""

"""From the files that `--text` and `--calibrate` name to sequences of tokens. It needs no torch."""

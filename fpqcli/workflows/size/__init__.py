"""`fpq size` works out how many bytes tensors take in a format, from their shapes alone."""

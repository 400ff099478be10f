"""`fpq quantize` writes a checkpoint in the compressed-tensors layout."""

"""`fpq eval` runs a model and its quantized variants, and says how much worse they are."""

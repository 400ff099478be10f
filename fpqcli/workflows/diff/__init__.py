"""`fpq diff` compares two checkpoints or dumps, tensor by tensor."""

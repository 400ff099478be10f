"""`fpq plan` chooses a format for each linear layer, within a size budget."""

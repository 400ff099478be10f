"""Logical tensors to plain result records. Nothing here prints."""

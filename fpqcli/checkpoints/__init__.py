"""Reads checkpoints as logical tensors. Opening one reads its headers, and none of its data."""

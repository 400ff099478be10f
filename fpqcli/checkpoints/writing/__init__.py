"""Writes checkpoints: the safetensors container, the compressed-tensors layout, whole folders."""

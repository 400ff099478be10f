"""Turns a checkpoint's tensors into figures by running the kernels on them. It never prints."""

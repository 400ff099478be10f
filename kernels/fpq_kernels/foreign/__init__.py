"""Quantized tensors of other libraries, read by their attributes so that neither is imported.

`torchao` and `transformer_engine` turn a tensor into a `Copy`, which `measuring` measures.
"""

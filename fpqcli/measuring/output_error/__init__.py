"""Measures how quantization changes a layer's output, on the inputs that a dump recorded."""

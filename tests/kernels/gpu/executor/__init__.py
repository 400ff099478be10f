"""Runs the PTX that Triton compiles, in numpy, on the memory of CPU tensors.

`program` parses it, `arithmetic` gives the instructions their meaning, `machine` runs the threads,
and `driver` stands where Triton's CUDA driver does. Whatever is not listed is refused.
"""

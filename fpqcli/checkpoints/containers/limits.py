"""Bounds on what a file may claim, far above real models. docs/checkpoints.md states them."""

#: The safetensors specification sets this limit.
SAFETENSORS_HEADER_BYTES = 100_000_000
#: This limits a pickle, a GGUF header, an index or a configuration.
HEADER_BYTES = 512_000_000
TENSORS = 2_000_000
NESTING = 100
AXES = 16
NAME_LENGTH = 4096
#: This limits a view that repeats its storage, since the size of the file does not.
REPEATED_ELEMENTS = 2**28

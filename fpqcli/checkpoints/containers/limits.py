"""Bounds on what a file may claim, far above real models. docs/checkpoints.md states them."""

#: Of a safetensors header, by its specification.
SAFETENSORS_HEADER_BYTES = 100_000_000
#: Of a pickle, a GGUF header, an index or a configuration.
HEADER_BYTES = 512_000_000
TENSORS = 2_000_000
NESTING = 100
AXES = 16
NAME_LENGTH = 4096
#: Of a view that repeats its storage, and so is not bounded by the size of the file.
REPEATED_ELEMENTS = 2**28

"""The C++ vector kernels. Nothing here imports torch."""

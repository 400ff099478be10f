"""Triton kernels for NVIDIA GPUs. docs/gpu.md is their manual.

On the host, `backend` asks `plans` for a cached `launch` of a kernel compiled for a `spec`. On the
device, the kernels of `codec` and `tally` are built from `tiles`, `scales` and `casts`.
"""

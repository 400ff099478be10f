"""Triton kernels for NVIDIA GPUs. docs/gpu.md is their manual.

On the host, `backend` goes through `quantizing` or a `queue` of measurements. They ask `plans` for
a cached `launch` of a kernel compiled for a `spec`. On the device, the kernels are in `codec`,
`squares`, `tally` and `values`, and are built from the steps in the other modules.
"""

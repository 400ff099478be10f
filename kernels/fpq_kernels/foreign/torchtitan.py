"""Reads the weight that torchtitan 0.4 quantizes as FSDP gathers it, by its attributes.

Such a tensor has no values of its own. Its `operands` hold the rowwise codes and their swizzled
scales, as quantization/mxfp8/tensor.py and quantization/nvfp4/tensor.py there define them.
"""

from typing import Any

import numpy as np

from fpq_kernels.foreign.copies import Copy, Part, as_bytes, unpadded
from fpq_kernels.formats import parse_format
from fpq_kernels.geometry import Geometry, matrix_shape
from fpq_kernels.scale_tables import E4M3_VALUES, E8M0_VALUES


def read(x: Any) -> list[Copy] | None:
    """The tensor's rowwise copy, or None if it is no such tensor. Tiles make the other the same."""
    held: Any = getattr(x, "operands", None)
    if hasattr(held, "weight_scale_fprop_swizzled"):
        return [_copy(x, "mxfp8", held.weight_qdata_dgrad_NK, held.weight_scale_fprop_swizzled)]
    if hasattr(held, "weight_amax"):
        factor = float(held.weight_amax) / (6 * 448)
        return [_copy(x, "nvfp4", held.weight_qdata_fprop, held.weight_scale_fprop, factor)]
    return None


def _copy(x: Any, name: str, codes: Any, scales: Any, factor: float | None = None) -> Copy:
    fmt, shape = parse_format(name), matrix_shape(tuple(x.shape))
    grid = unpadded(as_bytes(scales, "scales"), Geometry(fmt, shape, False, "swizzled"), "weight")
    table = E8M0_VALUES if factor is None else E4M3_VALUES * np.float32(factor)
    return Copy(fmt, False, shape, [Part(as_bytes(codes, "codes"), grid, table, factor)])

"""GGUF's MXFP4 and NVFP4, whose blocks hold their own scales."""

from functools import partial

import numpy as np

from fpq_kernels.internal import parse_format
from fpqcli.checkpoints.containers.archive import Array, Foreign, Items
from fpqcli.checkpoints.layouts.form import quantized_tensor, rows_of, stacked_view, stored_copy
from fpqcli.checkpoints.layouts.pool import Pool
from fpqcli.checkpoints.stored import Scales, TensorScale
from fpqcli.checkpoints.tensors import TensorInfo

#: The format, the encoding of its scales, and how many scales come before their codes.
_TYPES = {"GGUF MXFP4": ("mxfp4", "e8m0", 1), "GGUF NVFP4": ("nvfp4", "e4m3", 4)}


def read(pool: Pool) -> None:
    """Claims each MXFP4 and NVFP4 tensor, and the tensor scale of an NVFP4 one."""
    for name, entry in pool.foreign("GGUF "):
        if entry.kind in _TYPES:
            second = f"{name.removesuffix('.weight')}.scale"
            parts = [name, second] if entry.kind == "GGUF NVFP4" else [name]
            tensor_scale = pool.array(second) if second in parts else None
            pool.claim(name, parts, partial(_build, name, entry, tensor_scale), "gguf")


def _build(name: str, entry: Foreign, tensor_scale: Array | None) -> TensorInfo:
    spelling, encoding, count = _TYPES[entry.kind]
    fmt, shape = parse_format(spelling), entry.shape or ()
    view = stacked_view(shape)
    half = fmt.block_cols // 2
    packed = rows_of(entry.fields["blocks"], view.parts, view.matrix[0])

    def records(part: int, span: slice) -> Items:
        rows = packed(part, span)
        return rows.reshape(len(rows), -1, count * (1 + half))

    def scales(part: int, span: slice) -> Items:
        rows = records(part, span)
        return rows[..., :count].reshape(len(rows), -1)

    def codes(part: int, span: slice) -> Items:
        # A block's low nibbles are its first half and the high ones its second. Two neighbouring
        # bytes, read as one number, give a byte of each half.
        rows = records(part, span)
        pairs = (
            np.ascontiguousarray(rows[..., count:]).view("<u2").reshape(len(rows), -1, half // 2)
        )
        low, high = pairs & 0x0F0F, pairs >> 4 & 0x0F0F
        halves = [(nibbles | nibbles >> 4).astype(np.uint8) for nibbles in (low, high)]
        return np.concatenate(halves, axis=2).reshape(len(rows), -1)

    scale_bytes = entry.nbytes // (1 + half)
    block_scales = Scales(scales, encoding, scale_bytes, scale_bytes)
    copy = stored_copy(fmt, view, codes, block_scales, TensorScale.of(tensor_scale))
    return quantized_tensor(name, shape, view, copy)

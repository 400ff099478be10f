"""The scale of a whole weight, input or KV cache is zero, negative, NaN or infinite."""

import math

import numpy as np
from numpy.typing import NDArray

from fpqcli.checkpoints.stored import Stored
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.findings import Finding
from fpqcli.judging.bits import largest_pattern

_CALIBRATE = "Export it again, from finite weights and with calibration data that reaches it."


def bad_scale(
    name: str, what: str, values: NDArray[np.float32], may_be_zero: bool = False
) -> Finding | None:
    """The error for a scale that is not above zero and finite. `what` names it in the message."""
    if values.size == 1:  # by far the most common, and numpy is slow to start
        value = values.item()
        if 0 < value < math.inf or (value == 0 and may_be_zero):
            return None
        return Finding("bad-global-scale", "error", name, f"{what} is {value:.6g}. {_CALIBRATE}")
    flat = values.ravel()
    bad = np.flatnonzero(~(((flat >= 0) if may_be_zero else (flat > 0)) & (flat < np.inf)))
    if not len(bad):
        return None
    where = f"at index {bad[0]}, and bad at {len(bad):,} of {len(flat):,}"
    message = f"{what} is {flat[bad[0]]:.6g} {where}. {_CALIBRATE}"
    return Finding("bad-global-scale", "error", name, message)


def weight_scale_fault(
    tensor: TensorInfo, copy: Stored, values: NDArray[np.float32] | None, largest: float | None
) -> Finding | None:
    """Checks a weight's tensor scale, `values`, and its `largest` block scale."""
    second = copy.tensor_scale
    if second is None and copy.format.is_one_block and copy.scales.array:
        only = copy.scales.values(copy.scales.array.load())
        if fault := bad_scale(tensor.name, "its scale", only):
            return fault
    if largest == 0 and not _zero_where(tensor, copy, np.ones(1, bool)):
        message = f"every block scale is 0, so all of it decodes to zero. {_CALIBRATE}"
        return Finding("bad-global-scale", "error", tensor.name, message)
    if second is None or values is None:
        return None

    # An amax is zero for a tensor, an expert or a row of zeros, and nothing divides by it.
    zeros = second.meaning == "amax" and (
        second.per_row or values.all() or _zero_where(tensor, copy, values.ravel() == 0)
    )
    what = "its amax" if second.meaning == "amax" else "its tensor scale"
    return bad_scale(tensor.name, what, values, bool(zeros))


def _zero_where(tensor: TensorInfo, copy: Stored, marked: NDArray[np.bool_]) -> bool:
    """Whether the marked parts hold only zeros, of either sign."""
    rows = tensor.view.matrix[copy.columnwise]
    magnitudes = 0x77 if copy.format.element.bits == 4 else 0x7F

    def is_zero(part: int, start: int) -> bool:
        codes = copy.codes(part, slice(start, min(start + 128, rows)))
        return largest_pattern((codes & magnitudes).view) == 0

    parts = np.flatnonzero(np.broadcast_to(marked, tensor.view.parts)).tolist()
    return all(is_zero(part, start) for part in parts for start in range(0, rows, 128))

"""Scales of whole tensors: of weights, inputs and the KV cache. Their size can give them away."""

import math
import re
import statistics
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from fpqcli.checkpoints.stored import Stored
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.findings import Finding
from fpqcli.results.rows import grouped
from fpqcli.workflows.lint.bits import largest_pattern
from fpqcli.workflows.lint.contents import scale_bands
from fpqcli.workflows.lint.scale_names import input_owner

#: Trained weights stay far below the first, and most layers' inputs below the second. An
#: inverted NVFP4 scale implies 2688^2 / amax, and an inverted FP8 one 448^2 / amax.
_WEIGHT_AMAX = 1024.0
_USUAL_INPUT_AMAX = 4096.0
_ANY_INPUT_AMAX = 1e6
_WEIGHT = re.compile(r"(weight|proj|kernel)(\.pt)?$")
_CALIBRATE = "Export it again, from finite weights and with calibration data that reaches it."

Floats = NDArray[np.float32]


def bad_scale(name: str, what: str, values: Floats, may_be_zero: bool = False) -> Finding | None:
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
    tensor: TensorInfo, copy: Stored, values: Floats | None, largest: float | None
) -> Finding | None:
    """`values` is its tensor scale, and `largest` its largest block scale, if all are sound."""
    second, top = copy.tensor_scale, copy.format.element.max
    if second is None and copy.format.is_one_block and copy.scales.array:
        only = copy.scales.values(copy.scales.array.load())
        if fault := bad_scale(tensor.name, "its scale", only):
            return fault
    if largest == 0 and not _zero_where(tensor, copy, np.ones(1, bool)):
        message = f"every block scale is 0, so all of it decodes to zero. {_CALIBRATE}"
        return Finding("bad-global-scale", "error", tensor.name, message)
    if second is None or values is None:
        if largest is None or largest <= 1 or not _is_weight(tensor):
            return None
        usual = _usual_scale(tensor, copy)
        return _inverted(tensor, "scale", usual, top * usual, top / usual) if usual > 1 else None

    # An amax is zero for a tensor, an expert or a row of zeros, and nothing divides by it.
    zeros = second.meaning == "amax" and (
        second.per_row or values.all() or _zero_where(tensor, copy, values.ravel() == 0)
    )
    what = "its amax" if second.meaning == "amax" else "its tensor scale"
    if fault := bad_scale(tensor.name, what, values, bool(zeros)):
        return fault
    if not largest or not _is_weight(tensor):
        return None
    reach = top * largest
    if second.meaning == "divisor":
        value = float(values.min())
        return _inverted(tensor, "tensor scale", value, reach / value, reach * value)
    value = float(values.max())
    implied = value if second.meaning == "amax" else reach * value
    return _inverted(tensor, "tensor scale", value, implied, reach / value) if value else None


def inverted_input_scales(
    scales: Mapping[TensorInfo, float], weights: Mapping[str, TensorInfo]
) -> Iterator[Finding]:
    """One layer's input may be huge, so it takes most of them to be sure."""
    implied = {}
    for tensor, value in scales.items():
        owner = weights.get(input_owner(tensor.name) or "")
        if owner and owner.copies and owner.producer != "mlx":
            reach = 2688.0 if owner.copies[0].format.rule == "two_level" else 448.0
            implied[tensor] = reach / value if "global" in tensor.name[-20:] else reach * value
    for group in grouped(implied, lambda tensor: tensor.name.rpartition("input")[2]).values():
        most = statistics.median(implied[tensor] for tensor in group) > _USUAL_INPUT_AMAX
        for tensor in group:
            if implied[tensor] > (_USUAL_INPUT_AMAX if most else _ANY_INPUT_AMAX):
                message = (
                    f"this input scale of {scales[tensor]:.4g} implies inputs up to "
                    f"{implied[tensor]:.3g}. It looks like the reciprocal of what engines expect."
                )
                yield Finding(
                    "inverted-global-scale", "error" if most else "warning", tensor.name, message
                )


def _inverted(
    tensor: TensorInfo, what: str, value: float, implied: float, other_way: float
) -> Finding | None:
    if implied <= _WEIGHT_AMAX or implied <= 4 * other_way:
        return None
    message = (
        f"its {what} of {value:.4g} implies weights up to {implied:.3g}, or {other_way:.3g} if it "
        "is inverted. A divisor and a multiplier were mixed up: export it again."
    )
    return Finding("inverted-global-scale", "error", tensor.name, message)


def _is_weight(tensor: TensorInfo) -> bool:
    """A dump's activations and gradients may be of any size."""
    exported = tensor.producer not in (None, "transformer-engine", "torchao")
    return exported or _WEIGHT.search(tensor.name) is not None


def _usual_scale(tensor: TensorInfo, copy: Stored) -> float:
    medians = (np.median(copy.scales.values(band)) for band in scale_bands(tensor, copy))
    return statistics.median(map(float, medians))


def _zero_where(tensor: TensorInfo, copy: Stored, marked: NDArray[np.bool_]) -> bool:
    """Whether the marked parts hold only zeros, of either sign."""
    rows = tensor.view.matrix[copy.columnwise]
    magnitudes = 0x77 if copy.format.element.bits == 4 else 0x7F

    def is_zero(part: int, start: int) -> bool:
        codes = copy.codes(part, slice(start, min(start + 128, rows)))
        return largest_pattern((codes & magnitudes).view) == 0

    parts = np.flatnonzero(np.broadcast_to(marked, tensor.view.parts)).tolist()
    return all(is_zero(part, start) for part in parts for start in range(0, rows, 128))

"""A tensor scale is the reciprocal of what engines expect, as its size gives away."""

import re
import statistics
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from fpqcli.checkpoints.input_scales import InputScale
from fpqcli.checkpoints.stored import Stored
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.findings import Finding, Severity
from fpqcli.judging.block_scales import scale_bands
from fpqcli.results.rows import grouped

#: Trained weights stay far below the first, and most layers' inputs below the second. An
#: inverted NVFP4 scale implies 2688^2 / amax, and an inverted FP8 one 448^2 / amax.
_WEIGHT_AMAX = 1024.0
_USUAL_INPUT_AMAX = 4096.0
_ANY_INPUT_AMAX = 1e6
_WEIGHT = re.compile(r"(weight|proj|kernel)(\.pt)?$")


def inverted_weight_scale(
    tensor: TensorInfo, copy: Stored, values: NDArray[np.float32] | None, largest: float | None
) -> Finding | None:
    """Takes the arguments of `weight_scale_fault`, for a weight in which that found no fault."""
    second, top = copy.tensor_scale, copy.format.element.max
    if not largest or not _is_weight(tensor):
        return None
    if second is None or values is None:
        usual = _usual_scale(tensor, copy) if largest > 1 else 0
        return _inverted(tensor, "scale", usual, top * usual, top / usual) if usual > 1 else None
    reach = top * largest
    if second.meaning == "divisor":
        value = float(values.min())
        return _inverted(tensor, "tensor scale", value, reach / value, reach * value)
    value = float(values.max())
    implied = value if second.meaning == "amax" else reach * value
    return _inverted(tensor, "tensor scale", value, implied, reach / value) if value else None


def inverted_input_scales(scales: Iterable[InputScale]) -> Iterator[Finding]:
    """Reports input scales that imply huge inputs: an error if most layers' do."""
    for group in grouped(scales, lambda scale: scale.is_divisor).values():
        most = statistics.median(scale.amax for scale in group) > _USUAL_INPUT_AMAX
        for scale in group:
            if scale.amax > (_USUAL_INPUT_AMAX if most else _ANY_INPUT_AMAX):
                message = (
                    f"this input scale implies inputs up to {scale.amax:.3g}. It looks like the "
                    "reciprocal of what engines expect."
                )
                severity: Severity = "error" if most else "warning"
                yield Finding("inverted-global-scale", severity, scale.name, message)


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

"""An FP8 code or an unquantized value is NaN or Inf, which spreads to every output."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import Pair, Window, swap_if
from fpqcli.checkpoints.containers.archive import Array, gathered
from fpqcli.checkpoints.stored import Stored
from fpqcli.checkpoints.tensors import TensorInfo, planes_of
from fpqcli.findings import Finding
from fpqcli.judging.bits import CAN_BE_NONFINITE, any_nonfinite, locate, nonfinite


def nonfinite_codes(tensor: TensorInfo, copy: Stored) -> Iterator[Finding]:
    """Reports the first NaN or Inf among a copy's FP8 codes, and how many there are."""
    dtype = copy.format.element.dtype
    if copy.format.element.bits < 8:
        return
    parts, (rows, cols) = tensor.view.parts, swap_if(copy.columnwise, tensor.view.matrix)

    def marks(part: int, window: Window) -> NDArray[np.bool_]:
        return nonfinite(gathered(partial(copy.codes, part), *window), dtype)

    found = [
        (part, *locate((rows, cols), partial(marks, part)))
        for part in range(parts)
        if any_nonfinite(partial(copy.codes, part, slice(0, rows)), dtype)
    ]
    if found:
        part, _, place = found[0]
        count = sum(count for _, count, _ in found)
        which = "columnwise " * (copy.columnwise and len(tensor.copies) > 1)
        first = _position(tensor, part, swap_if(copy.columnwise, place))
        message = (
            f"NaN or Inf in {count:,} of its {which}FP8 codes, the first at {first}. Export it "
            "again from finite weights, clamping before the cast."
        )
        yield Finding("nonfinite-value", "error", tensor.name, message)


def nonfinite_values(tensor: TensorInfo, array: Array) -> Iterator[Finding]:
    """Reports the first NaN or Inf in an unquantized array, and how many there are."""
    if array.dtype not in CAN_BE_NONFINITE or not any_nonfinite(array.load, array.dtype):
        return
    planes, (parts, matrix) = planes_of(array, tensor.view), tensor.view

    def marks(part: int, window: Window) -> NDArray[np.bool_]:
        return nonfinite(gathered(lambda rows: planes(part).load()[rows], *window), array.dtype)

    found = [(part, *locate(matrix, partial(marks, part))) for part in range(parts)]
    part, _, place = next(place for place in found if place[1])
    message = (
        f"NaN or Inf in {sum(count for _, count, _ in found):,} of its {array.dtype} values, the "
        f"first at {_position(tensor, part, place)}. Check the model that it was exported from."
    )
    yield Finding("nonfinite-value", "error", tensor.name, message)


def _position(tensor: TensorInfo, part: int, place: Pair) -> list[int]:
    rows, cols = tensor.view.matrix
    flat = (part * rows + place[0]) * cols + place[1]
    return [int(n) for n in np.unravel_index(flat, tensor.shape or (1,))]

"""Rows decode to zero though their scales or their codes say that they held values.

A download that broke off leaves zeros in a file of the right size. A weight that is rightly zero
is told apart by its scales: an exporter gives every block of zeros the same one.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import E4M3, bands, swap_if
from fpqcli.checkpoints.stored import Stored
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.engines.roles import is_embedding, is_head
from fpqcli.findings import Finding
from fpqcli.judging.block_scales import raw_scales, scale_grid

Marks = NDArray[np.bool_]

_BAND_ITEMS = 1 << 24
#: A scale that allows no larger a value than this is an exporter's floor.
_FLOOR_AMAX = 2e-4
_LEAST_NORMAL_E4M3 = 2.0**-6
#: Real models have a few faint rows that flush. This many in a row, or this share, is no accident.
_RUN, _SHARE = 16, 1 / 8
_ADVICE = "The file may be an incomplete download or copy. Fetch or export it again."


def zeroed_values(tensor: TensorInfo, copy: Stored) -> Iterator[Finding]:
    """Reports the first matrix of a copy that has such rows."""
    for part in range(tensor.view.parts):
        if problem := _problem(tensor, copy, part):
            where = f"in expert {part}, " * (tensor.view.parts > 1)
            yield Finding("zeroed-values", "error", tensor.name, where + problem)
            return


def _problem(tensor: TensorInfo, copy: Stored, part: int) -> str | None:
    no_codes, no_scales = _empty_rows(tensor, copy, part)
    if not (no_codes.any() or no_scales.any()):
        return None
    rows = len(no_codes)
    tall = rows if copy.format.is_one_block else copy.scales.height
    # A row of zeros within a tile is sound. Only a tile that is all zeros says anything.
    empty_tiles = np.logical_and.reduceat(no_codes, np.arange(0, rows, tall))
    if _scales_tell_of_values(tensor, copy, part, empty_tiles):
        lost = _rows_text(empty_tiles.repeat(tall)[:rows])
        return f"the codes of {lost} are all zero, under scales that say otherwise. {_ADVICE}"
    unscaled = no_scales.repeat(tall)[:rows]
    lost_rows = unscaled & ~_signed_zeros(tensor, copy, part) if unscaled.any() else unscaled
    if lost_rows.any() and _is_no_accident(lost_rows):
        return f"the scales of {_rows_text(lost_rows)} are zero, but the codes are not. {_ADVICE}"
    if no_codes.all():
        if not _tensor_scale_tells_of_values(copy, part):
            return None
        return f"it is all zeros, under a tensor scale that says otherwise. {_ADVICE}"
    if _has_underflowed(tensor, copy, part, unscaled):
        return (
            f"the scales of {_rows_text(unscaled)} have underflowed, so those rows decode to "
            "zero. Export it with a tensor scale, or in a format with a wider range."
        )
    return None


def _empty_rows(tensor: TensorInfo, copy: Stored, part: int) -> tuple[Marks, Marks]:
    """Marks the rows whose code bytes are all zero, and the rows of scales that are."""
    shape, grid = swap_if(copy.columnwise, tensor.view.matrix), scale_grid(tensor, copy)
    codes = [_all_zero(copy.codes(part, rows)) for rows, _ in bands(shape, _BAND_ITEMS)]
    scales = [_all_zero(raw_scales(copy, part, window)) for window in bands(grid, _BAND_ITEMS)]
    return np.concatenate(codes), np.concatenate(scales)


def _signed_zeros(tensor: TensorInfo, copy: Stored, part: int) -> Marks:
    """Marks the rows whose codes are all zero but for their signs."""
    magnitude = {8: 0x7F, 6: 0x1F, 4: 0x77}[copy.format.element.bits]
    windows = bands(swap_if(copy.columnwise, tensor.view.matrix), _BAND_ITEMS)
    codes = (copy.codes(part, rows).view(np.uint8) for rows, _ in windows)
    return np.concatenate([~(band & magnitude).any(axis=1) for band in codes])


def _all_zero(rows: NDArray[np.generic]) -> Marks:
    """Reads little more than the first item of each row, since most rows do not start with zero."""
    items = rows.view(f"u{rows.itemsize}")
    marks: Marks = items[:, 0] == 0
    if marks.any():
        marks[marks] = ~items[marks, :16].any(axis=1)
        marks[marks] = ~items[marks].any(axis=1)
    return marks


def _scales_tell_of_values(tensor: TensorInfo, copy: Stored, part: int, empty: Marks) -> bool:
    telling: set[float] = set()
    top, is_e4m3 = copy.format.element.max, copy.scales.encoding == "e4m3"
    floor = _LEAST_NORMAL_E4M3 if is_e4m3 else _FLOOR_AMAX / top
    for window in bands(scale_grid(tensor, copy), _BAND_ITEMS) if empty.any() else ():
        values = np.unique(copy.scales.values(raw_scales(copy, part, window)[empty[window[0]]]))
        telling.update(values[(values > floor) & (values != 1) & np.isfinite(values)].tolist())
    if copy.format.scale_bytes == 1 or len(telling) != 1:
        return len(telling) > 1
    return not _is_filler(telling.pop(), top)


def _tensor_scale_tells_of_values(copy: Stored, part: int) -> bool:
    if (second := copy.tensor_scale) is None or second.per_row:
        return False
    values = second.array.floats().ravel()
    value, reach = float(values[part % len(values)]), copy.format.element.max * E4M3.max
    if not 0 < value < math.inf:
        return False
    amax = {"amax": value, "multiplier": value * reach, "divisor": reach / value}[second.meaning]
    return amax > _FLOOR_AMAX and not (_is_filler(value, reach) or _is_filler(amax, 1.0))


def _is_filler(scale: float, top: float) -> bool:
    """Exporters put 1 or an epsilon in place of a scale of zero, or 1 in place of its amax."""
    return math.frexp(scale)[0] == 0.5 or math.isclose(scale * top, 1, rel_tol=1e-2)


def _has_underflowed(tensor: TensorInfo, copy: Stored, part: int, unscaled: Marks) -> bool:
    """Without a tensor scale, NVFP4's block scales can lie at the very end of their range."""
    is_padded = is_embedding(tensor.name) or is_head(tensor.name)
    if copy.scales.encoding != "e4m3" or unscaled.mean() < _SHARE or is_padded:
        return False
    windows = bands(scale_grid(tensor, copy), _BAND_ITEMS)
    values = np.concatenate([copy.scales.values(raw_scales(copy, part, w)) for w in windows])
    return bool(values.any() and np.median(values[values != 0]) < _LEAST_NORMAL_E4M3)


def _is_no_accident(marks: Marks) -> bool:
    runs = np.diff(np.flatnonzero(np.diff(marks, prepend=False, append=False)))[::2]
    return bool(marks.mean() >= _SHARE or runs.max() >= _RUN)


def _rows_text(marks: Marks) -> str:
    if marks.all():
        return "all its rows"
    return f"{np.count_nonzero(marks):,} of its {len(marks):,} rows, from row {marks.argmax():,},"

"""Compares the codes and scales of a stored tensor with another's, or with a recipe's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import Backend, Format, Geometry, Recipe, Window, bands, swap_if
from fpqcli.measuring.cases import Case
from fpqcli.results.rows import Row
from fpqcli.workflows.diff.values import FP32_ROUNDING, WINDOW_ITEMS

KEYS = ("codes_differ_pct", "scales_differ_pct", "first_block", "first_block_bytes")


class _Bytes(NamedTuple):
    """A window in the oriented matrix, in which blocks run along the rows."""

    codes: NDArray[np.uint8]
    #: For each block: its whole multiplier, and its byte.
    scales: NDArray[np.float32]
    scale_codes: NDArray[np.uint8]


@dataclass
class BlockDifference:
    """How many codes and scales differ, and the first block in which any does."""

    codes: int = 0
    scales: int = 0
    code_count: int = 0
    scale_count: int = 0
    #: As `--block` numbers it, with its scale and codes on each side.
    first: int | None = None
    sides: list[Row] = field(default_factory=list)

    @property
    def share(self) -> float:
        """The shares of the codes and of the scales that differ, added."""
        return self.codes / self.code_count + self.scales / self.scale_count

    @property
    def least_share(self) -> float:
        """The smaller of those two shares."""
        return min(self.codes / self.code_count, self.scales / self.scale_count)

    def keys(self, names: tuple[str, str]) -> Row:
        """The keys of a row. `names` are those of the two sides."""
        return {
            "codes_differ_pct": 100 * self.codes / self.code_count,
            "scales_differ_pct": 100 * self.scales / self.scale_count,
            "first_block": self.first,
            "first_block_bytes": dict(zip(names, self.sides, strict=False)) or None,
        }


def block_difference(
    stored: Case, other: Callable[[int], Recipe], backend: Backend[Any], sample: bool = False
) -> BlockDifference:
    """`other` gives each expert's recipe, with blocks of the same shape.

    With `sample`, only the first band of the first expert is compared.
    """
    found, geometry = BlockDifference(), stored.geometry
    for part, window, ours, theirs in _windows(stored, other, backend):
        height, width = geometry.block
        codes = ours.codes != theirs.codes
        with np.errstate(all="ignore"):
            # A tensor scale that differs shows in every block, though their bytes may agree.
            scales = ~np.isclose(ours.scales, theirs.scales, FP32_ROUNDING, 0, equal_nan=True)
        if stored.format.scale_bytes == 1 and stored.format.rule != "two_level":
            scales |= ours.scale_codes != theirs.scale_codes
        found.codes += int(np.count_nonzero(codes))
        found.scales += int(np.count_nonzero(scales))
        found.code_count += codes.size
        found.scale_count += scales.size
        if found.first is None and (found.codes or found.scales):
            for axis, side in enumerate(geometry.block):
                codes = np.logical_or.reduceat(codes, np.arange(0, codes.shape[axis], side), axis)
            row, col = _first(codes | scales, geometry)
            top, left = swap_if(stored.columnwise, (window[0].start, window[1].start))
            down, across = swap_if(geometry.upright, (top // height + row, left // width + col))
            found.first = part * geometry.block_count + down * geometry.grid[1] + across
            block = slice(row * height, (row + 1) * height), slice(col * width, (col + 1) * width)
            found.sides = [_shown(side, (row, col), block, geometry) for side in (ours, theirs)]
        if sample:
            break
    return found


def _windows(
    stored: Case, other: Callable[[int], Recipe], backend: Backend[Any]
) -> Iterator[tuple[int, Window, _Bytes, _Bytes]]:
    for part in range(stored.tensor.view.parts):
        scan = stored.scan(part, backend, WINDOW_ITEMS)
        recipes = stored.recipe(part), scan.with_amax(other(part))
        for window in bands(scan.shape, scan.items, stored.geometry.transposed):
            x = scan.window(window)
            ours, theirs = (
                _bytes(x, r.for_window(*window), stored.format, backend) for r in recipes
            )
            yield part, window, ours, theirs


def _bytes(x: Any, recipe: Recipe, stored: Format, backend: Backend[Any]) -> _Bytes:
    codes, sums = backend.round_trip(x, recipe)[0], backend.block_sums(x, recipe)
    codes = codes.T if recipe.columnwise else codes
    # The kernels count each row as a block if one scale covers all. A file may repeat a tile's.
    rows = 1 if stored.is_one_block else len(codes)
    repeats = 1 if stored.is_one_block else recipe.format.block_rows // stored.block_rows
    scales, scale_codes = sums.scale_inv.repeat(repeats, 0), sums.scale_code.repeat(repeats, 0)
    return _Bytes(codes, scales[:rows], scale_codes[:rows])


def _first(marks: NDArray[np.bool_], geometry: Geometry) -> tuple[int, int]:
    ordered = marks.T if geometry.upright else marks
    return swap_if(geometry.upright, divmod(int(ordered.argmax()), ordered.shape[1]))


def _shown(side: _Bytes, place: tuple[int, int], block: Window, geometry: Geometry) -> Row:
    """A block of a whole row or tensor is cut short, since it could fill gigabytes."""
    fmt, scale, codes = geometry.format, side.scales[place], side.codes[block].flat[: 128 * 128]
    own = fmt.scale_element.value(int(side.scale_codes[place])) if fmt.rule == "two_level" else 0
    signs = (divmod(code, 1 << (fmt.element.bits - 1)) for code in codes.tolist())
    return {
        "scale_inv": float(scale),
        "tensor_scale": float(scale / own) if own else None,
        "values": [(-1) ** sign * fmt.element.value(size) * float(scale) for sign, size in signs],
        "scale_code": int(side.scale_codes[place]) if geometry.format.scale_bytes == 1 else None,
        "codes": codes.tolist(),
    }

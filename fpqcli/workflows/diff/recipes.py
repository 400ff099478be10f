"""Finds the recipe that turns an original into a stored tensor's bytes, or comes closest."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fpq_kernels.internal import Backend, Format, FormatError, Recipe, parse_format
from fpqcli.checkpoints.stored import Stored
from fpqcli.measuring.cases import Case
from fpqcli.workflows.diff.blocks import BlockDifference, block_difference
from fpqcli.workflows.diff.values import FP32_ROUNDING

#: Options that choose other bytes for the same stored format, the most common first.
_OPTIONS = {
    "mx": ("", "floor", "even", "ceil", "2d", "search"),
    "nvfp4": (
        "",
        "4over6",
        "4over6:mse",
        "4over6:448",
        "4over6:mse:448",
        "2d",
        "2d:4over6",
        "search",
    ),
    "fp8": ("", "pow2"),
}
#: A recipe is unrelated to bytes if this share of the codes differ, and of the scales too.
_UNRELATED = 0.1


class Match(NamedTuple):
    """A recipe, and how its bytes differ from the stored ones."""

    format: Format
    difference: BlockDifference
    #: Whether the tensor scale had to be taken from the file, as for a fused layer.
    borrows_amax: bool


def closest_recipe(case: Case, asked: Sequence[Format], backend: Backend[Any]) -> Match | None:
    """Tries the formats that were asked for, or else every one that could be stored so.

    It returns None if none of those that were asked for has the stored elements and blocks, or if
    none was asked for and none comes close, as for weights that GPTQ chose.
    """
    stored = case.format
    formats = [fmt for fmt in asked or _known(stored) if _is_stored_alike(fmt, stored)]

    def tried(fmt: Format, sample: bool) -> Match:
        borrowed: list[int] = []
        recipe = partial(_recipe, case, fmt, backend, borrowed)
        return Match(fmt, block_difference(case, recipe, backend, sample), bool(borrowed))

    if len(formats) > 1:
        shares = {fmt: tried(fmt, True).difference.share for fmt in formats}
        formats = [fmt for fmt in formats if shares[fmt] == min(shares.values())]
    best = None
    for fmt in formats:
        found = tried(fmt, False)
        best = found if best is None or found.difference.share < best.difference.share else best
        if not best.difference.share:
            break
    return None if best and not asked and best.difference.least_share > _UNRELATED else best


def _known(stored: Format) -> Iterator[Format]:
    for option in _OPTIONS["mx" if stored.family.startswith("mx") else stored.family]:
        try:
            yield parse_format(":".join(filter(None, (stored.name, option))))
        except FormatError:
            continue


def _is_stored_alike(fmt: Format, stored: Format) -> bool:
    """A file may repeat a tile's scale for each of its rows."""
    return (
        (fmt.element, fmt.block_cols, fmt.scale_dtype)
        == (stored.element, stored.block_cols, stored.scale_dtype)
        and (
            fmt.block_rows == stored.block_rows or (stored.block_rows == 1 and fmt.scale_bytes == 1)
        )
        and fmt.rht == stored.rht
    )


def _recipe(
    case: Case, fmt: Format, backend: Backend[Any], borrowed: list[int], part: int
) -> Recipe:
    """Adds the part to `borrowed` if its own amax does not give the tensor scale of the file."""
    assert isinstance(case.stored, Stored)
    scaled = case.scan(part, backend).with_amax(Recipe(fmt, case.columnwise, case.seed))
    if scaled.amax is None or fmt.rule == "pow2":
        return scaled
    scale = case.stored.read(part, (slice(0, 1), slice(0, 1))).tensor_scale or 1.0
    amax = scale * fmt.element.max * (fmt.scale_max if fmt.rule == "two_level" else 1)
    if math.isclose(amax, scaled.amax[0], rel_tol=FP32_ROUNDING) or not scaled.amax[0]:
        return scaled
    borrowed.append(part)
    # An amax is one of a weight's values, so it is likely to have few bits.
    fraction, exponent = math.frexp(amax)
    short = math.ldexp(round(fraction * 2**11), exponent - 11) if math.isfinite(amax) else amax
    amax = short if math.isclose(short, amax, rel_tol=FP32_ROUNDING) else amax
    return Recipe(fmt, case.columnwise, case.seed, np.array([amax], np.float32))

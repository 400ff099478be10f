"""The other ways in which a quantized tensor's bytes could be read."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fpqcli.checkpoints.containers.archive import Items
from fpqcli.checkpoints.layouts.form import grid_scales, swizzled_grid, swizzled_scales
from fpqcli.checkpoints.layouts.pool import UnreadableError
from fpqcli.checkpoints.stored import Meaning, Rows, Stored, swapped_nibbles
from fpqcli.checkpoints.tensors import TensorInfo

_MEANINGS: dict[Meaning, str] = {
    "multiplier": "a multiplier",
    "divisor": "a divisor",
    "amax": "an amax",
}


@dataclass(frozen=True)
class Misreading:
    """One way to read the bytes differently, and the code to report if that restores them."""

    code: str
    #: Completes the message "20.4 dB with ...".
    description: str
    apply: Callable[[Stored], Stored]


def misreadings(tensor: TensorInfo, copy: Stored) -> list[list[Misreading]]:
    """The misreadings of the codes, the scales' order and their meaning, a list for each."""
    return [list(_nibbles(tensor, copy)), list(_layouts(tensor, copy)), list(_meanings(copy))]


def _nibbles(tensor: TensorInfo, copy: Stored) -> Iterator[Misreading]:
    def change(words: str, codes: Rows) -> Misreading:
        return Misreading("nibble-order", words, partial(replace, codes=codes))

    if copy.format.element.bits != 4:
        return
    length = copy.format.block_cols
    n, half = np.arange(length), length // 2
    if tensor.producer == "gguf":
        # Its reader takes the low nibbles for a block's first half.
        paired = n // 2 + n % 2 * half
        yield change("the nibbles swapped", _permuted(copy.codes, n ^ half))
        yield change("neighbours in each byte, not GGUF's halves", _permuted(copy.codes, paired))
        yield change("neighbours in each byte, high first", _permuted(copy.codes, paired[n ^ 1]))
        return
    yield change("the nibbles swapped", swapped_nibbles(copy.codes))
    if tensor.view.matrix[not copy.columnwise] % length == 0:
        halves = n % half * 2 + n // half
        yield change("the nibbles in GGUF's order", _permuted(copy.codes, halves))


def _permuted(read: Rows, order: NDArray[np.intp]) -> Rows:
    """Each block's code n becomes the one that `read` has at order[n]."""

    def permuted(part: int, span: slice) -> Items:
        data = read(part, span)
        codes = np.stack([data & 15, data >> 4], -1).reshape(len(data), -1, len(order))[..., order]
        return np.asarray(codes[..., ::2] | codes[..., 1::2] << 4).reshape(len(data), -1)

    return permuted


def _layouts(tensor: TensorInfo, copy: Stored) -> Iterator[Misreading]:
    scales, parts = copy.scales, tensor.view.parts
    array, grid = scales.array, scales.grid
    if array is None or math.prod(grid) == 1:
        return
    padded = grid if array.numel == parts * math.prod(grid) else swizzled_grid(*grid)
    plain = partial(grid_scales, array, scales.encoding, parts, grid, height=scales.height)
    builders = {
        "row-major": partial(plain, padded=padded),
        "column-major": partial(plain, padded=padded, transposed=True),
        "swizzled": partial(swizzled_scales, array, scales.encoding, parts, grid),
    }
    for order, build in builders.items():
        if order == scales.order or (order == "swizzled" and array.nbytes > array.numel):
            continue
        try:
            other = build()
        except UnreadableError:
            continue
        words = f"the scales read as {order}, not {scales.order}"
        yield Misreading("scale-layout", words, partial(replace, scales=other))


def _meanings(copy: Stored) -> Iterator[Misreading]:
    if (second := copy.tensor_scale) is None:
        yield Misreading("inverted-global-scale", "the scales read as divisors", _with_reciprocals)
        return
    for meaning, words in _MEANINGS.items():
        if meaning != second.meaning and (meaning != "amax" or copy.format.rule == "two_level"):
            # An amax and a multiplier differ by a constant.
            code = (
                "inverted-global-scale" if "divisor" in (meaning, second.meaning) else "scale-gain"
            )
            other = replace(second, meaning=meaning)
            how = f"the tensor scale read as {words}, not {_MEANINGS[second.meaning]}"
            yield Misreading(code, how, partial(replace, tensor_scale=other))


def _with_reciprocals(copy: Stored) -> Stored:
    scales = copy.scales

    def rows(part: int, span: slice) -> Items:
        with np.errstate(all="ignore"):
            return 1 / scales.values(scales.rows(part, span))

    return replace(copy, scales=replace(scales, rows=rows, encoding="float32"))

"""`measure` of a tensor that another library has already quantized."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpq_kernels.arguments import checked_call, plain_tensor
from fpq_kernels.backend import Backend
from fpq_kernels.foreign import torchao, torchtitan, transformer_engine
from fpq_kernels.foreign.copies import Copy, Part
from fpq_kernels.geometry import Pair, Window, matrix_shape, swap_if
from fpq_kernels.recipe import Recipe
from fpq_kernels.scan import Scan

#: With no original, this many values are decoded at a time.
_DECODED_ITEMS = 1 << 24


class StoredPart(NamedTuple):
    """One matrix of a quantized tensor, ready to be measured."""

    #: Reads the original if there is one, and otherwise the decoded values.
    scan: Scan[Any]
    recipe: Recipe


def copies_of(x: object) -> list[Copy] | None:
    """The quantized copies that a tensor holds, or None if it is of no class that fpq reads."""
    return torchao.read(x) or transformer_engine.read(x) or torchtitan.read(x)


def stored_parts(copy: Copy, original: Tensor | None, backend: str | None) -> list[StoredPart]:
    """Each matrix of a copy, beside its part of the original if one is given."""
    if not math.prod(copy.shape):
        return []
    codes = copy.parts[0].codes
    cols = math.prod(copy.shape) // len(copy.parts) // len(codes)
    matrix = swap_if(copy.columnwise, (len(codes), cols))
    originals: list[Tensor | None] = [None] * len(copy.parts)
    dtype = torch.float32
    if original is not None:
        original = plain_tensor(original, "original").detach()
        # Transformer Engine flattens the leading axes of a transposed copy.
        if copy.shape not in (original.shape, matrix_shape(tuple(original.shape))):
            shapes = list(original.shape), list(copy.shape)
            raise ValueError("original has shape {}, but x has {}".format(*shapes))
        if original.device != codes.device:
            raise ValueError(f"x is on {codes.device} but original is on {original.device}")
        originals, dtype = list(original.reshape(len(copy.parts), *matrix)), original.dtype
    # Any format gives the same back end, and the same checks of the dtype.
    kernels = checked_call("fp8", (), dtype, codes.device, False, "compact", backend).backend
    return list(map(partial(_stored_part, kernels, copy, matrix), copy.parts, originals))


def chosen_copy(x: object, columnwise: bool) -> Copy:
    """The columnwise copy if that is asked for, and otherwise the first that the tensor holds."""
    kind = type(x).__name__
    copies = copies_of(x)
    if copies is None:
        advice = (
            "call to_local() first" if hasattr(x, "to_local") else "give a format such as 'nvfp4'"
        )
        raise TypeError(
            f"with no format, x must be a quantized tensor of torchao or Transformer Engine. "
            f"For a {kind}, {advice}"
        )
    for copy in copies:
        if copy.columnwise or not columnwise:
            return copy
    raise ValueError(f"this {kind} holds no {'columnwise ' * columnwise}quantized data")


def _stored_part(
    kernels: Backend[Any], copy: Copy, matrix: Pair, part: Part, original: Tensor | None
) -> StoredPart:
    source = partial(copy.read, part, as_numpy=kernels.name == "cpu")
    recipe = Recipe(copy.format, copy.columnwise, source=source, alone=original is None)

    def read(window: Window) -> Any:
        if original is None:
            return kernels.decode(replace(recipe, stored=source(window)))
        return kernels.from_tensor(original[window])

    items = min(kernels.max_items, _DECODED_ITEMS) if original is None else kernels.max_items
    return StoredPart(Scan(kernels, matrix, read, items), recipe)

"""Finds the original of a tensor in another checkpoint, arranged as that tensor is.

Names and shapes can leave several arrangements open, as for a square matrix that may be transposed.
All are offered, and the caller tells them apart by their values.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import Pair, matrix_shape, round_up
from fpqcli.checkpoints.containers.archive import Array, costly
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.names import Key, NameIndex, key_of
from fpqcli.checkpoints.row_orders import gate_up_rows, gguf_row_orders
from fpqcli.checkpoints.tensors import Checkpoint, Plane, TensorInfo, View, planes_of, text_config

Matrix = NDArray[Any]


@dataclass(frozen=True)
class Original:
    """One possible arrangement of a tensor's original values, in that tensor's shape."""

    planes: Callable[[int], Plane]
    dtype: str
    #: Says how it was rearranged, such as "transposed". It is empty if it was not.
    how: str = ""
    #: The array that `planes` reads, or None if it reads several.
    array: Array | None = None


@dataclass(frozen=True)
class _Experts:
    """A matrix for each expert, made on demand."""

    matrix: Callable[[int], Matrix]
    shape: Pair
    dtype: str
    how: str = ""

    def changed(self, change: Callable[[Matrix], Matrix], shape: Pair, how: str) -> "_Experts":
        steps = ", ".join(filter(None, (self.how, how)))
        return _Experts(lambda e: change(self.matrix(e)), shape, self.dtype, steps)

    def either_way(self) -> list["_Experts"]:
        return [self, self.changed(np.transpose, self.shape[::-1], "transposed")]


class Reference:
    """Pairs the tensors of a checkpoint with their originals in a reference checkpoint."""

    def __init__(
        self, checkpoint: Checkpoint, reference: Checkpoint, decode: Callable[[TensorInfo], Matrix]
    ) -> None:
        """`decode` gives the values of a tensor that is quantized in the reference too."""
        self.checkpoint, self.reference, self.decode = checkpoint, reference, decode
        ours, theirs = ([t for t in c.tensors if _has_values(t)] for c in (checkpoint, reference))
        self.index = NameIndex(theirs, ours)
        self.own = {tensor.name: tensor for tensor in ours}
        self.only = theirs[0] if len(ours) == len(theirs) == 1 else None
        #: The reference's tensors that have been paired, or at least found by name.
        self.used: set[TensorInfo] = set()

    def originals(self, tensor: TensorInfo) -> list[Original]:
        """Returns each arrangement of the original that fits the tensor. There may be none.

        If the original shows that the exporter padded the tensor, this corrects the tensor's shape.
        """
        source = self.index.named(tensor.name) or self.only or self._tied_original(tensor)
        found = list(self._whole(tensor, self._array(source))) if source else []
        return found or list(self._from_experts(tensor))

    def guessed_partner(self, tensor: TensorInfo) -> str | None:
        """Returns the name of the tensor's original if the pairing was a guess, or else None."""
        source = self.index.named(tensor.name) or self.only
        return source.name if source and key_of(source.name) != key_of(tensor.name) else None

    def left_over(self) -> list[TensorInfo]:
        """Returns the reference's tensors that pair with nothing in the checkpoint."""
        for tensor in self.checkpoint.tensors:
            if source := self.index.named(tensor.name):
                self.used.add(source)
            elif _has_values(tensor):
                self.originals(tensor)
        return [tensor for tensor in self.index.by_name.values() if tensor not in self.used]

    def why_unpaired(self, tensor: TensorInfo) -> str:
        """Explains, for a message, why `originals` found nothing for the tensor."""
        if source := self.index.named(tensor.name):
            return f"{source.name} in the reference has shape {list(source.shape or ())}"
        return "no one tensor in the reference has its name"

    def column_factors(self, tensor: TensorInfo) -> NDArray[np.float32] | None:
        """Returns the factors that undo the exporter's rescaling, or None if they are unknown."""
        rescaling, factors = tensor.rescaling, None
        if rescaling and rescaling.factors and rescaling.factors.dtype in HIGH_PRECISION:
            factors = rescaling.factors.floats()
        elif rescaling and rescaling.norm:
            new, old = self.own.get(rescaling.norm), self.index.named(rescaling.norm)
            if new and old and new.values and old.values and new.shape == old.shape:
                with np.errstate(all="ignore"):
                    factors = new.values.floats() / old.values.floats()
        if factors is None or factors.size != tensor.view.matrix[1] or tensor.copies[0].columnwise:
            return None
        return factors.ravel() if np.isfinite(factors).all() else None

    def _tied_original(self, tensor: TensorInfo) -> TensorInfo | None:
        """An export may store the head that its original ties to the embedding."""
        if not tensor.name.endswith(("lm_head.weight", "output.weight")):
            return None
        config = text_config(self.reference.archive)
        is_tied = config and config.get("tie_word_embeddings", True)
        is_head = key_of(tensor.name) == ("lm_head", "weight")
        return self.index.find(("embed_tokens", "weight")) if is_tied and is_head else None

    def _array(self, source: TensorInfo) -> Array:
        self.used.add(source)
        return source.values or Array(
            "float32", source.shape or (), costly(partial(self.decode, source))
        )

    def _whole(self, tensor: TensorInfo, array: Array) -> Iterator[Original]:
        shape, theirs = tensor.shape or (), array.shape
        if len(theirs) == 2 and tuple(round_up(n, tensor.padded_to) for n in theirs) == shape:
            tensor.shape = shape = theirs
            tensor.view = View(1, (theirs[0], theirs[1]))
        view = tensor.view
        if _squeezed(theirs) == _squeezed(shape) or matrix_shape(theirs) == shape == view.matrix:
            direct = planes_of(array, view)
            for order in self._row_orders(tensor):
                if order is None:
                    yield Original(direct, array.dtype, "", array)
                    continue
                load = costly(partial(_reordered, direct(0), order))
                how = "in llama.cpp's row order"
                yield Original(partial(_plane, array.dtype, load), array.dtype, how)
        swapped = array.swapped()
        if len(shape) > 1 and swapped.shape == shape and (theirs != shape or view.parts > 1):
            yield Original(planes_of(swapped, view), array.dtype, "transposed", array)

    def _row_orders(self, tensor: TensorInfo) -> list[NDArray[np.intp] | None]:
        in_gguf = [c for c in (self.checkpoint, self.reference) if c.container == "gguf"]
        if len(in_gguf) != 1:
            return [None]
        role = "".join(key_of(tensor.name)[-2:-1])
        orders = gguf_row_orders(in_gguf[0].metadata, role, tensor.view.matrix[0])
        return [o if o is None or in_gguf[0] is self.checkpoint else np.argsort(o) for o in orders]

    def _from_experts(self, tensor: TensorInfo) -> Iterator[Original]:
        """Finds an original whose experts are stacked or fused differently from the tensor's."""
        key, (parts, shape) = key_of(tensor.name), tensor.view
        if key[-2:-1] == ("experts",):
            stem, numbers = key[:-1], range(parts)
        elif key[-3:-2] == ("experts",) and key[-2].isdecimal() and parts == 1:
            stem, numbers = key[:-2], range(int(key[-2]), int(key[-2]) + 1)
        else:
            return
        for source in self._sources(stem, key[-1], numbers):
            for fitted in source.either_way():
                if fitted.shape == shape:
                    yield Original(
                        partial(_expert_plane, fitted, numbers), fitted.dtype, fitted.how
                    )

    def _sources(self, stem: Key, role: str, numbers: range) -> Iterator[_Experts]:
        if same := self._experts(stem, role, numbers):
            yield same
        elif role == "gate_up_proj":
            gate, up = (self._experts(stem, r, numbers) for r in ("gate_proj", "up_proj"))
            if gate and up and (gate.shape, gate.dtype) == (up.shape, up.dtype):
                fused = replace(gate, shape=(2 * gate.shape[0], gate.shape[1]))
                for axis, how in enumerate(("gate, then up", "gate and up interleaved")):
                    yield replace(fused, matrix=partial(_fused, gate, up, axis), how=how)
        elif role in ("gate_proj", "up_proj") and (
            both := self._experts(stem, "gate_up_proj", numbers)
        ):
            for source in both.either_way():
                outputs, inputs = source.shape
                for is_interleaved, how in ((False, "half"), (True, "alternate rows")):
                    pick = partial(_rows, gate_up_rows(outputs, is_interleaved)[role])
                    yield source.changed(pick, (outputs // 2, inputs), f"{how} of gate_up_proj")

    def _experts(self, stem: Key, role: str, numbers: range) -> _Experts | None:
        if stack := self.index.find((*stem, role)):
            array = self._array(stack)
            if len(array.shape) == 3 and numbers[-1] < array.shape[0]:
                return _Experts(
                    lambda e: array.load()[e], (array.shape[1], array.shape[2]), array.dtype
                )
            return None
        found = {e: self.index.find((*stem, str(e), role)) for e in numbers}
        arrays = {e: self._array(source) for e, source in found.items() if source}
        kinds = {(array.shape, array.dtype) for array in arrays.values()}
        if len(arrays) < len(numbers) or len(kinds) != 1:
            return None
        ((shape, dtype),) = kinds
        return (
            _Experts(lambda e: arrays[e].load(), (shape[0], shape[1]), dtype)
            if len(shape) == 2
            else None
        )


def _has_values(tensor: TensorInfo) -> bool:
    return tensor.kind == "quantized" or (tensor.kind == "plain" and tensor.dtype in HIGH_PRECISION)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _plane(dtype: str, load: Callable[[], Matrix], _part: int) -> Plane:
    return Plane(dtype, load)


def _reordered(plane: Plane, order: NDArray[np.intp]) -> Matrix:
    return plane.load()[order]


def _rows(rows: slice, matrix: Matrix) -> Matrix:
    return matrix[rows]


def _fused(gate: _Experts, up: _Experts, axis: int, expert: int) -> Matrix:
    return np.stack([gate.matrix(expert), up.matrix(expert)], axis).reshape(-1, gate.shape[1])


def _expert_plane(source: _Experts, numbers: range, part: int) -> Plane:
    return Plane(source.dtype, costly(partial(source.matrix, numbers[part])))

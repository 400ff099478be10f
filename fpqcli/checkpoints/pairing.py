"""Finds the original of a tensor in another checkpoint, arranged as that tensor is.

A model's layout allows one arrangement, and only that is offered where fpq knows it. Otherwise, as
for a square stack with no configuration, all are, and the caller tells them apart by their values.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import Pair, matrix_shape, round_up
from fpqcli.checkpoints.containers.archive import Array, Loader, costly, to_float32
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.folds import Fold, Folds
from fpqcli.checkpoints.names import Key, NameIndex, key_of
from fpqcli.checkpoints.row_orders import gate_up_rows, gguf_row_orders
from fpqcli.checkpoints.tensors import (
    Checkpoint,
    Plane,
    TensorInfo,
    View,
    conv1d_weights,
    planes_of,
    text_config,
)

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
    #: Whether they are [in, out], if that is known.
    input_first: bool | None = False

    def changed(self, change: Callable[[Matrix], Matrix], shape: Pair, how: str) -> "_Experts":
        steps = ", ".join(filter(None, (self.how, how)))
        return replace(self, matrix=lambda e: change(self.matrix(e)), shape=shape, how=steps)

    def lying(self, input_first: bool | None) -> list["_Experts"]:
        """The matrices as they are or transposed, whichever may lie that way."""
        turned = replace(
            self.changed(np.transpose, self.shape[::-1], "transposed"), input_first=input_first
        )
        if input_first is None or self.input_first is None:
            return [replace(self, input_first=input_first), turned]
        return [self if self.input_first == input_first else turned]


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
        self._read: list[TensorInfo] = []
        self._is_model = bool(text_config(reference.archive))
        self._conv1d = conv1d_weights(reference.tensors) | conv1d_weights(checkpoint.tensors)

    @cached_property
    def folds(self) -> Folds:
        """What a smoothing did to each tensor."""
        return Folds(
            self.checkpoint, lambda t: next((o.planes(0) for o in self.originals(t)), None)
        )

    def originals(self, tensor: TensorInfo) -> list[Original]:
        """Returns each arrangement of the original that fits the tensor. There may be none.

        If the original shows that the exporter padded the tensor, this corrects the tensor's shape.
        """
        source = self.index.named(tensor.name) or self.only or self._tied_original(tensor)
        self._read = []
        found = list(self._whole(tensor, source)) if source else []
        return found or list(self._from_experts(tensor))

    def sources_of(self, tensor: TensorInfo) -> list[TensorInfo]:
        """The reference's tensors from which a tensor's originals are made."""
        return self._read if self.originals(tensor) else []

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

    def is_lost(self, tensor: TensorInfo) -> bool:
        """Whether the exporter changed a weight in a way that cannot be done to its original."""
        if (change := tensor.rescaling) is None or any(change.rotations):
            return False
        is_stack = len(tensor.shape or ()) > 2 and change.factors is None
        return not change.is_by_channel or is_stack or self.folds.of(tensor) is None

    def column_factors(self, tensor: TensorInfo) -> Matrix | None:
        """The factors that undo a smoothing of a quantized weight's columns, if it had one."""
        cols = (self.folds.of(tensor) or Fold()).cols
        return (
            None if cols is None or not tensor.copies or tensor.copies[0].columnwise else 1 / cols
        )

    def as_exported(self, tensor: TensorInfo, original: Original) -> Original:
        """The original with the exporter's changes, but for those that `column_factors` undoes."""
        rows, cols = self.folds.of(tensor) or Fold()
        fold = Fold(rows, cols if self.column_factors(tensor) is None else None)
        return changed(
            original, fold, tensor.rescaling.rotations if tensor.rescaling else (None, None)
        )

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
        self._read.append(source)
        return source.values or Array(
            "float32", source.shape or (), costly(partial(self.decode, source))
        )

    def _whole(self, tensor: TensorInfo, source: TensorInfo) -> Iterator[Original]:
        array = self._array(source)
        shape, theirs = tensor.shape or (), array.shape
        ways = {
            self._is_input_first(t, side)
            for t, side in ((tensor, self.checkpoint), (source, self.reference))
        }
        is_flipped = None if None in ways else len(ways) > 1
        if len(theirs) == 2 and tuple(round_up(n, tensor.padded_to) for n in theirs) == shape:
            tensor.shape = shape = theirs
            tensor.view = View(1, (theirs[0], theirs[1]))
        view = tensor.view
        swapped = array.swapped()
        fits_turned = len(shape) > 1 and swapped.shape == shape and is_flipped is not False
        fits = _squeezed(theirs) == _squeezed(shape) or matrix_shape(theirs) == shape == view.matrix
        if fits and not (fits_turned and is_flipped):
            direct = planes_of(array, view)
            for order in self._row_orders(tensor):
                if order is None:
                    yield Original(direct, array.dtype, "", array)
                    continue
                load = costly(partial(_reordered, direct(0), order))
                how = "in llama.cpp's row order"
                yield Original(partial(_plane, array.dtype, load), array.dtype, how)
        if fits_turned and (theirs != shape or view.parts > 1):
            yield Original(planes_of(swapped, view), array.dtype, "transposed", array)

    def _is_input_first(self, tensor: TensorInfo, side: Checkpoint) -> bool | None:
        """Whether a weight's matrices are [in, out], or None if nothing says."""
        if not self._is_model or tensor in self._conv1d or tensor.producer == "torchao":
            return None
        if len(tensor.shape or ()) < 3:
            return False
        if tensor.copies:  # Blocks run along the inputs, but a tile has no direction.
            return tensor.copies[0].columnwise if tensor.copies[0].format.block_rows == 1 else None
        return tensor.input_first if side.family.stacks else None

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
            for fitted in source.lying(self._is_input_first(tensor, self.checkpoint)):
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
                for axis in self._interleavings(self.checkpoint):
                    how = "gate and up interleaved" if axis else "gate, then up"
                    yield replace(fused, matrix=partial(_fused, gate, up, int(axis)), how=how)
        elif role in ("gate_proj", "up_proj") and (
            both := self._experts(stem, "gate_up_proj", numbers)
        ):
            for source in both.lying(False):
                outputs, inputs = source.shape
                for is_interleaved in self._interleavings(self.reference):
                    how = "alternate rows" if is_interleaved else "half"
                    pick = partial(_rows, gate_up_rows(outputs, is_interleaved)[role])
                    yield source.changed(pick, (outputs // 2, inputs), f"{how} of gate_up_proj")

    def _interleavings(self, side: Checkpoint) -> tuple[bool, ...]:
        """Whether the rows of gate and up alternate in one side's stacks. It may be either."""
        stacks = side.family.stacks
        return (stacks.is_interleaved,) if stacks and side.container != "gguf" else (False, True)

    def _experts(self, stem: Key, role: str, numbers: range) -> _Experts | None:
        if stack := self.index.find((*stem, role)):
            array = self._array(stack)
            if len(array.shape) == 3 and numbers[-1] < array.shape[0]:
                shape, way = (
                    (array.shape[1], array.shape[2]),
                    self._is_input_first(stack, self.reference),
                )
                return _Experts(lambda e: array.load()[e], shape, array.dtype, "", way)
            return None
        found = {e: self.index.find((*stem, str(e), role)) for e in numbers}
        arrays = {e: self._array(source) for e, source in found.items() if source}
        kinds = {(array.shape, array.dtype) for array in arrays.values()}
        if len(arrays) < len(numbers) or len(kinds) != 1:
            return None
        ((sizes, dtype),) = kinds
        return (
            _Experts(lambda e: arrays[e].load(), (sizes[0], sizes[1]), dtype)
            if len(sizes) == 2
            else None
        )


def changed(
    original: Original, fold: Fold, rotations: Sequence[Loader | None] = (None, None)
) -> Original:
    """An original times a fold, and times the inverses of a layer's rotations."""
    if fold.rows is None and fold.cols is None and not any(rotations):
        return original

    def matrix(part: int) -> Matrix:
        plane = original.planes(part)
        values = to_float32(plane.load(), plane.dtype) * (1 if fold.cols is None else fold.cols)
        values *= 1 if fold.rows is None else fold.rows[:, None]
        for is_output, rotation in enumerate(rotations):
            if rotation:
                # Inputs x V meet W V^-T, and outputs that are to become y U come from W^T U^-1.
                inverse = _inverse(rotation())
                runs = values.reshape(-1, len(inverse)) @ (inverse if is_output else inverse.T)
                values = runs.reshape(values.shape)
            values = values.T
        return np.ascontiguousarray(values, np.float32)

    return Original(
        lambda part: Plane("float32", costly(partial(matrix, part))), "float32", original.how
    )


def _inverse(matrix: Matrix) -> Matrix:
    """A singular or damaged matrix gives zeros, to which no weight comes close."""
    try:
        return np.nan_to_num(np.linalg.inv(matrix))
    except np.linalg.LinAlgError:
        return np.zeros_like(matrix)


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

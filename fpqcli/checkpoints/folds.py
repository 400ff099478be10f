"""Works out from the tensors alone what a smoothing, such as AWQ's, did to a transformer block.

A smoothing multiplies a layer's input columns by factors, and divides what feeds the layer by them:
a norm, or the rows of the layer before. The model computes the same only if the two cancel. So the
factors are read off what feeds the layer, and the layer is then held to its original times those.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import Recipe, select_backend
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.names import Key, key_of
from fpqcli.checkpoints.tensors import Checkpoint, Plane, TensorInfo, planes_of, text_config

Values = NDArray[Any]

_ATTENTION, _MLP = ("self_attn", "linear_attn"), ("mlp",)
_NORMS = ("input_layernorm", "pre_feedforward_layernorm", "post_attention_layernorm")
#: The parts of attention and of an MLP whose input is no norm's output.
_NOT_FED = re.compile(r"o_proj|out_proj|dense$|down_proj|fc2|_b_proj|wq_b|norm|conv|bias")
_NEXT = {"v_proj": "o_proj", "up_proj": "down_proj"}
_NEXT |= {"qkv_proj": "o_proj", "gate_up_proj": "down_proj"}
_SAMPLE_ROWS, _GROUP = 256, 32
#: A norm was changed if a value moved by more than a cast does. Rows were, if their gains are
#: this far from 1, as a root mean square.
_CAST, _LEAST_GAIN = 2.0**-7, 0.04


class Fold(NamedTuple):
    """What a tensor's original must be multiplied by, along each axis of its matrix."""

    rows: Values | None = None
    cols: Values | None = None


@dataclass
class _Block:
    folds: dict[TensorInfo, Fold] = field(default_factory=dict)
    #: The norms whose change the layers after them show.
    norms: set[TensorInfo] = field(default_factory=set)
    #: For what feeds a layer: that layer, and the channels in which the two do not cancel.
    misfits: dict[TensorInfo, tuple[TensorInfo, list[int]]] = field(default_factory=dict)


class Folds:
    """The folds of a quantized checkpoint. Each block's are found when they are first asked for."""

    def __init__(
        self, checkpoint: Checkpoint, original_of: Callable[[TensorInfo], Plane | None]
    ) -> None:
        self.checkpoint, self.original_of = checkpoint, original_of
        self._tensors: dict[Key, dict[Key, TensorInfo]] = defaultdict(dict)
        self._places: dict[TensorInfo, Key] = {}
        self._found: dict[Key, _Block] = {}
        for tensor in checkpoint.tensors if any(t.copies for t in checkpoint.tensors) else ():
            key, has_floats = key_of(tensor.name), tensor.values and tensor.dtype in HIGH_PRECISION
            at = next((n + 1 for n, word in enumerate(key) if word.isdecimal()), 0)
            if at and tensor.numel and (tensor.copies or has_floats):
                self._places[tensor] = key[:at]
                self._tensors[key[:at]][key[at:]] = tensor

    def of(self, tensor: TensorInfo) -> Fold | None:
        """A tensor's fold, or None if fpq would not find one that it had."""
        found = self._block(tensor).folds.get(tensor)
        return found or (_stored(tensor) if _stored(tensor).cols is not None else None)

    def is_smoothed_norm(self, tensor: TensorInfo) -> bool:
        """Whether this norm differs from its original by what the layers after it make up for."""
        return tensor in self._block(tensor).norms

    def misfit(self, tensor: TensorInfo) -> tuple[TensorInfo, list[int]] | None:
        """The layer that this tensor feeds, and the channels whose change that does not undo."""
        return self._block(tensor).misfits.get(tensor)

    def _block(self, tensor: TensorInfo) -> _Block:
        if (place := self._places.get(tensor, ())) not in self._found:
            self._found[place], tensors = (block := _Block()), self._tensors[place]
            with np.errstate(all="ignore"):
                for name, fed in _norms_and_layers(tensors):
                    self._fold_norm(
                        block, tensors[name, "weight"], tensors.get((name, "bias")), fed
                    )
                for key in tensors:
                    self._fold_rows(block, key, tensors)
        return self._found[place]

    def _fold_norm(
        self, block: _Block, norm: TensorInfo, bias: TensorInfo | None, fed: list[TensorInfo]
    ) -> None:
        offset = self.checkpoint.family.norm_offset
        if (
            not fed
            or (offset and self.checkpoint.container == "gguf")
            or not (pair := self._sample(norm))
        ):
            return
        block.folds |= {t: _stored(t) for t in (norm, *filter(None, [bias]), *fed)}
        new, old = (offset + values.ravel() for values in pair)
        factors = np.where(new == old, 1, old / new).astype(np.float32)
        flat = (t for t in fed if not t.input_first and not _NEXT.keys() & {*key_of(t.name)})
        witness = max(flat, key=lambda t: t.view.matrix[0], default=fed[0])
        is_changed = np.isfinite(factors).all() and (abs(factors - 1) > _CAST).any()
        if (
            not is_changed
            or witness.input_first
            or not (pair := self._sample(witness, _stored(witness)))
        ):
            return
        # Rows that were folded as well would hide how the columns fit.
        ours, plain = pair
        errors = [
            np.square(ours - x * _gains(ours.T, x.T)[:, None]).sum()
            for x in (plain * factors, plain)
        ]
        if not errors[0] < errors[1]:
            return
        block.norms.add(norm)
        block.folds |= {bias: Fold(None, 1 / factors)} if bias and bias.numel == norm.numel else {}
        for tensor in fed:
            block.folds[tensor] = _times(_stored(tensor), factors, tensor.input_first)
        folded = plain * factors
        if channels := _misfits(ours, folded * _gains(ours.T, folded.T)[:, None]):
            block.misfits[norm] = witness, channels

    def _fold_rows(self, block: _Block, key: Key, tensors: dict[Key, TensorInfo]) -> None:
        """The values feed the output projection, and the up projection the down one."""
        first = tensors[key]
        second = tensors.get(tuple(_NEXT.get(word, word) for word in key), first)
        if second is first or first not in block.folds or len(first.shape or ()) != 2:
            return
        bias = tensors.get((*key[:-1], "bias")) if key[-1] == "weight" else None
        block.folds |= {t: _stored(t) for t in (second, *filter(None, [bias]))}
        # Only the last part of a fused layer feeds the next one. Before it come the gate, which has
        # `width` rows, or q, which has as many, and k, which has half of the rest.
        height, width = first.view.matrix[0], second.view.matrix[1]
        start = (height + width) // 2 * ("qkv_proj" in key) + width * ("gate_up_proj" in key)
        if start >= height or not (few := self._sample(first, block.folds[first], start + _GROUP)):
            return
        if not np.sqrt(np.square(_gains(few[0].T, few[1].T)[start:] - 1).mean()) > _LEAST_GAIN:
            return
        whole, after = (
            self._sample(first, block.folds[first], first.numel),
            self._sample(second, _stored(second)),
        )
        if not (whole and after):
            return
        gains = np.where((gains := _gains(whole[0].T, whole[1].T)) > 0, gains, 1)
        gains[:start] = 1
        if (undone := self._by_input(1 / gains[start:], second)) is None:
            return
        left = np.log(_gains(after[0], after[1] * undone).clip(1e-9))
        if np.median(abs(left)) < np.median(abs(np.log(gains[start:]))) / 2:
            block.folds[first] = block.folds[first]._replace(rows=gains)
            block.folds[second] = _times(_stored(second), undone, False)
            block.folds |= {bias: Fold(None, gains)} if bias and bias.numel == len(gains) else {}
            if channels := _misfits(after[0], after[1] * undone):
                block.misfits[first] = second, channels

    def _by_input(self, factors: Values, layer: TensorInfo) -> Values | None:
        """Several heads of attention may share each head of values."""
        repeats, rest = divmod(layer.view.matrix[1], len(factors))
        heads = (
            1 if repeats == 1 else text_config(self.checkpoint.archive).get("num_key_value_heads")
        )
        kind = self.checkpoint.metadata.get("general.architecture")
        heads = heads or self.checkpoint.metadata.get(f"{kind}.attention.head_count_kv")
        if rest or type(heads) is not int or heads < 1 or len(factors) % heads:
            return None
        return factors.reshape(heads, -1).repeat(repeats, 0).ravel()

    def _sample(
        self, tensor: TensorInfo, fold: Fold | None = None, rows: int = _SAMPLE_ROWS
    ) -> tuple[Values, Values] | None:
        """The first rows of a tensor, and of its original times a fold's columns."""
        if (original := self.original_of(tensor)) is None:
            return None
        window = slice(0, min(rows, tensor.view.matrix[0])), slice(0, tensor.view.matrix[1])
        if tensor.copies:
            copy, backend = tensor.copies[0], select_backend(None)
            ours = backend.to_host(
                backend.decode(Recipe(copy.format, copy.columnwise, stored=copy.read(0, window)))
            )
        else:
            assert tensor.values is not None
            ours = planes_of(tensor.values, tensor.view)(0).read(window)
        theirs = original.read(window).to_float32()
        return (
            ours.to_float32(),
            theirs if fold is None or fold.cols is None else theirs * fold.cols,
        )


def _norms_and_layers(tensors: dict[Key, TensorInfo]) -> Iterator[tuple[str, list[TensorInfo]]]:
    """A block with no first norm normalizes after it multiplies. One with only that is parallel."""
    first, *later = [name for name in _NORMS if (name, "weight") in tensors] or [""]
    feeds = {first: _ATTENTION, later[0]: _MLP} if later else {first: _ATTENTION + _MLP}
    for name, parts in feeds.items() if first == _NORMS[0] else ():
        width = tensors[name, "weight"].numel
        matrices = (
            t
            for key, t in tensors.items()
            if key[:1] and key[0] in parts and not any(map(_NOT_FED.search, key))
        )
        yield (
            name,
            [t for t in matrices if not t.is_vector and t.view.matrix[not t.input_first] == width],
        )


def _stored(tensor: TensorInfo) -> Fold:
    """What the factors that a layer applies to its inputs must have done to its columns."""
    factors = tensor.rescaling and tensor.rescaling.factors
    if not (factors and factors.dtype in HIGH_PRECISION and factors.numel == tensor.view.matrix[1]):
        return Fold()
    with np.errstate(all="ignore"):
        cols = 1 / factors.floats().ravel()
    return Fold(None, cols) if np.isfinite(cols).all() and cols.all() else Fold()


def _times(fold: Fold, factors: Values, input_first: bool) -> Fold:
    if input_first:
        return fold._replace(rows=factors)
    return fold._replace(cols=factors if fold.cols is None else fold.cols * factors)


def _gains(ours: Values, theirs: Values) -> Values:
    """By least squares, how many times each column of `theirs` that of `ours` is."""
    gains: Values = np.nan_to_num(
        (ours * theirs).sum(0) / np.square(theirs).sum(0), nan=1, posinf=1, neginf=1
    )
    return gains


def _misfits(ours: Values, expected: Values) -> list[int]:
    """The columns that are off by over a factor of two, beyond what rounding can do to them.

    A small column may be flushed to zero, or take up much error from its larger neighbours.
    """
    gains, energy = _gains(ours, expected), np.square(expected).sum(0)
    noise = np.square(ours - expected * gains).mean(0)
    around = np.convolve(np.square(ours).sum(0), np.ones(_GROUP) / _GROUP)[_GROUP // 2 :][
        : len(gains)
    ]
    is_clear = np.square(gains - 1) * energy > np.maximum(36 * noise, 0.1 * around)
    return np.flatnonzero(is_clear & ((gains < 0.5) | (gains > 2))).tolist()

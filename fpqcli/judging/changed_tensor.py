"""A tensor that was not quantized differs from its original by more than a cast explains."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product

import numpy as np

from fpq_kernels.internal import patches
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.names import NameIndex
from fpqcli.checkpoints.pairing import Original, Reference
from fpqcli.checkpoints.tensors import TensorInfo, planes_of
from fpqcli.engines.roles import DERIVED, is_head, module_of
from fpqcli.families import plain_gguf_family
from fpqcli.findings import Finding
from fpqcli.judging.bad_reference import bad_reference
from fpqcli.judging.review import Review

_WINDOW_ITEMS = 1 << 20
_PADDED = "with fewer rows"
#: What a cast to bf16 or fp16 may change a value by: in proportion, and near zero.
_CAST_RELATIVE, _CAST_ABSOLUTE = 2.0**-8, 2.0**-24
_FOLD_RELATIVE = 2.0**-4
#: Training after quantization moves a row by less than this share of its energy.
_TRAINED = 0.01


class PlainTensors:
    """Holds a checkpoint's unquantized tensors to their originals."""

    def __init__(self, reference: Reference) -> None:
        self.reference, checkpoint = reference, reference.checkpoint
        self.rescaled = _rescaled(reference)
        kind, sides = (
            checkpoint.metadata.get("general.architecture"),
            (checkpoint, reference.reference),
        )
        in_gguf = [side.container == "gguf" for side in sides]
        #: GGUF and MLX change some vectors for their kernels, and GGUF renames some models' norms.
        self.is_converted = in_gguf[0] != in_gguf[1] or any(
            t.producer in ("mlx", "ollama") for t in checkpoint.tensors
        )
        self.knows_norms = not any(in_gguf) or bool(plain_gguf_family(kind))

    def is_comparable(self, tensor: TensorInfo) -> bool:
        """Whether a tensor is a plain one whose original can show a change."""
        return tensor not in self.rescaled and bool(self._originals(tensor))

    def changes(self, tensor: TensorInfo) -> Iterator[Finding]:
        """Reports a tensor that differs by more than a cast or a smoothing explains."""
        if tensor.kind == "plain" and tensor.dtype not in HIGH_PRECISION:
            yield from self._changed_integers(tensor)
        if not (originals := self._originals(tensor)):
            return
        is_derived = self.is_converted and (tensor.is_vector or tensor.view.matrix[1] < 16)
        # They add the 1 that Gemma's norms add at run time.
        offsets = (0.0, 1.0) if is_derived else (0.0,)
        exported = [(self.reference.as_exported(tensor, o), o) for o in originals]
        # A fold rounds twice, and its factors are worked out from other rounded values.
        worst, row, changed = min(
            _worst(tensor, o, offset, _CAST_RELATIVE if o is plain else _FOLD_RELATIVE)
            for o, plain in exported
            for offset in offsets
        )
        if np.isnan(worst):
            yield bad_reference(tensor, "holds NaN or Inf")
        elif changed and not _has_sound_values(tensor):
            message = (
                "it is all zeros, or holds NaN or Inf, and its original does not. Export it again."
            )
            yield Finding("changed-tensor", "error", tensor.name, message)
        elif changed and not (
            self.reference.folds.is_smoothed_norm(tensor) or tensor in self.rescaled
        ):
            where = "" if tensor.is_vector else f" Row {row:,} differs most."
            message = (
                f"it is not quantized, yet {changed:,} of its {tensor.numel:,} values differ from "
                f"the original's by more than a cast would.{where} Check that the export started "
                "from it."
            )
            if not _worst(tensor, originals[0], 0.0, _CAST_RELATIVE)[2]:
                message = (
                    "it is as in the original, though the layers around it were smoothed. The "
                    "export must rescale it too."
                )
            is_sure = not is_derived or (self.knows_norms and "norm" in tensor.name)
            is_error = worst > _TRAINED and is_sure
            yield Finding(
                "changed-tensor", "error" if is_error else "warning", tensor.name, message
            )

    def gaps(self, tensors: Sequence[TensorInfo]) -> Review:
        """Lists those of the tensors for which `changes` can say little or nothing."""
        review = Review()
        floats = [t for t in tensors if _is_plain_float(t) and not DERIVED.search(t.name)]
        review.leave_out(
            [t.name for t in floats if not self._originals(t)], "absent from the reference"
        )
        review.leave_out(
            [t.name for t in floats if t in self.rescaled], "which the exporter may have rescaled"
        )
        return review

    def _originals(self, tensor: TensorInfo) -> list[Original]:
        if not _is_plain_float(tensor):
            return []
        return self.reference.originals(tensor) or self._unpadded(tensor)

    def _unpadded(self, tensor: TensorInfo) -> list[Original]:
        """An export may add rows to the vocabulary, and the others must still be the original's."""
        source, (rows, cols) = self.reference.index.named(tensor.name), tensor.view.matrix
        if not (source and source.values and source.view.matrix < (rows, cols)):
            return []
        fits = source.shape == (source.view.matrix[0], cols) and tensor.view.parts == 1
        planes = planes_of(source.values, source.view)
        return [Original(planes, source.dtype, _PADDED, source.values)] * fits

    def _changed_integers(self, tensor: TensorInfo) -> Iterator[Finding]:
        """Such as a table that routes tokens to experts. An exporter may narrow its dtype."""
        source = self._integers.named(tensor.name) or self.reference.index.named(tensor.name)
        if not (source and source.values and tensor.values) or DERIVED.search(tensor.name):
            return
        expected = source.values.floats() if _is_plain_float(source) else source.values.load()
        if not np.array_equal(tensor.values.load(), expected):
            message = "its values are not the original's. Check that the export started from it."
            yield Finding("changed-tensor", "error", tensor.name, message)

    @cached_property
    def _integers(self) -> NameIndex:
        tensors = self.reference.reference.tensors
        return NameIndex((t for t in tensors if t.dtype.startswith(("int", "uint", "bool"))), ())


def _is_plain_float(tensor: TensorInfo) -> bool:
    return tensor.kind == "plain" and tensor.dtype in HIGH_PRECISION and tensor.numel > 0


def misfit_folds(reference: Reference, tensors: Sequence[TensorInfo]) -> Iterator[Finding]:
    """Reports a smoothing that the next layer undoes in most channels, but not in all."""
    for tensor in tensors:
        if misfit := reference.folds.misfit(tensor):
            message = (
                f"it was smoothed, but {misfit[0].name} does not make up for that in "
                f"{len(misfit[1]):,} of its "
                f"inputs, such as {misfit[1][0]:,}. Export it again."
            )
            yield Finding("changed-tensor", "error", tensor.name, message)


def _rescaled(reference: Reference) -> set[TensorInfo]:
    """The plain tensors that the exporter may have changed in a way that fpq cannot follow."""
    tensors = reference.checkpoint.tensors
    changes = {t: t.rescaling for t in tensors if t.rescaling}
    lost = {change.what for tensor, change in changes.items() if reference.is_lost(tensor)}
    plain = {tensor for tensor in tensors if tensor.values and changes}
    if "a rotation" in lost:  # It passes through everything.
        return plain
    rotated = {f"{module_of(t.name)}.bias" for t, change in changes.items() if change.rotations[1]}
    # A factor reaches norms, biases and routers.
    unknown = (t for t in plain if lost and reference.folds.of(t) is None)
    return {t for t in plain if t.name in rotated} | {
        t for t in unknown if not ("embed" in t.name or is_head(t.name))
    }


def _has_sound_values(tensor: TensorInfo) -> bool:
    assert tensor.values is not None
    planes, (parts, matrix), has_any = planes_of(tensor.values, tensor.view), tensor.view, False
    for part, window in product(range(parts), patches(matrix, _WINDOW_ITEMS)):
        if not np.isfinite(values := planes(part).read(window).to_float32()).all():
            return False
        has_any = has_any or bool(values.any())
    return has_any


def _worst(
    tensor: TensorInfo, original: Original, offset: float, relative: float
) -> tuple[float, int, int]:
    """The largest relative error of a row, that row, and how many values differ in all."""
    assert tensor.values is not None
    planes, (parts, matrix) = planes_of(tensor.values, tensor.view), tensor.view
    worst, changed = (0.0, 0), 0
    if original.how == _PADDED and original.array:
        matrix = original.array.shape[0], matrix[1]
    for part in range(parts):
        for window in patches(matrix, _WINDOW_ITEMS):
            ours, theirs = planes(part).read(window), original.planes(part).read(window)
            a, b = (m.array.view(f"u{m.array.itemsize}") for m in (ours, theirs))
            if ours.dtype == theirs.dtype and not offset and np.array_equal(a, b):
                continue
            x, y = theirs.to_float32().astype(np.float64) + offset, ours.to_float32()
            if (np.isfinite(y) & ~np.isfinite(x)).any():
                return np.nan, 0, 0
            with np.errstate(all="ignore"):
                error = np.nan_to_num(
                    np.where(np.isfinite(x), y - x, 0), nan=np.inf, posinf=np.inf, neginf=np.inf
                )
                error[abs(error) <= relative * abs(x) + _CAST_ABSOLUTE] = 0
                shares = np.nan_to_num((error * error).sum(1) / (x * x).sum(1), nan=0)
            changed += int(np.count_nonzero(error))
            first = part * matrix[0] + window[0].start
            worst = max(worst, (float(shares.max()), first + int(shares.argmax())))
    return *worst, changed

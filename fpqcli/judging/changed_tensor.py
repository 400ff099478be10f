"""A tensor that was not quantized differs from its original by more than a cast explains."""

from collections.abc import Iterator, Sequence

import numpy as np

from fpq_kernels.internal import patches
from fpqcli.checkpoints.pairing import Original
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo, planes_of
from fpqcli.findings import Finding
from fpqcli.judging.bad_reference import bad_reference

_WINDOW_ITEMS = 1 << 20
#: What a cast to bf16 or fp16 may change a value by: in proportion, and near zero.
_CAST_RELATIVE, _CAST_ABSOLUTE = 2.0**-8, 2.0**-24
#: Training after quantization moves a row by less than this share of its energy.
_TRAINED = 0.01


def may_be_rescaled(checkpoint: Checkpoint) -> set[TensorInfo]:
    """The plain tensors into which the exporter may have folded a smoothing that it records."""
    rescalings = [tensor.rescaling for tensor in checkpoint.tensors if tensor.rescaling]
    changes, norms = {own.what for own in rescalings}, {own.norm for own in rescalings}
    plain = (tensor for tensor in checkpoint.tensors if tensor.values and changes)
    if None not in norms:
        return {tensor for tensor in plain if tensor.name in norms}
    # A rotation passes through everything. A factor reaches norms, biases and routers.
    return {t for t in plain if "a rotation" in changes or "embed" not in t.name}


def changed_tensor(
    tensor: TensorInfo, originals: Sequence[Original], converted: bool
) -> Iterator[Finding]:
    """`converted` means that GGUF or MLX hold it, which change some vectors for their kernels."""
    is_vector = tensor.is_vector or tensor.view.matrix[1] < 16
    # They add the 1 that Gemma's norms add at run time.
    offsets = (0.0, 1.0) if converted and is_vector else (0.0,)
    worst, row, changed = min(_worst(tensor, o, offset) for o in originals for offset in offsets)
    if np.isnan(worst):
        yield bad_reference(tensor, "holds NaN or Inf")
    elif changed:
        where = "" if tensor.is_vector else f" Row {row:,} differs most."
        message = (
            f"it is not quantized, yet {changed:,} of its {tensor.numel:,} values differ from the "
            f"original's by more than a cast would.{where} Check that the export started from it."
        )
        is_error = worst > _TRAINED and not (converted and is_vector)
        yield Finding("changed-tensor", "error" if is_error else "warning", tensor.name, message)


def _worst(tensor: TensorInfo, original: Original, offset: float) -> tuple[float, int, int]:
    """The largest relative error of a row, that row, and how many values differ in all."""
    assert tensor.values is not None
    planes, (parts, matrix) = planes_of(tensor.values, tensor.view), tensor.view
    worst, changed = (0.0, 0), 0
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
                error = np.nan_to_num(y - x, nan=0, posinf=0, neginf=0)
                error[abs(error) <= _CAST_RELATIVE * abs(x) + _CAST_ABSOLUTE] = 0
                shares = np.nan_to_num((error * error).sum(1) / (x * x).sum(1), nan=0)
            changed += int(np.count_nonzero(error))
            first = part * matrix[0] + window[0].start
            worst = max(worst, (float(shares.max()), first + int(shares.argmax())))
    return *worst, changed

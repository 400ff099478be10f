"""Shows a quantized checkpoint as the high-precision one that it decodes to, for `--requantize`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import patches, select_backend
from fpqcli.checkpoints.containers.archive import Array, Items, to_float32
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION, item_type
from fpqcli.checkpoints.input_scales import input_scales
from fpqcli.checkpoints.layouts.rescalings import SMOOTHED_NORMS
from fpqcli.checkpoints.tensors import ByParts, Checkpoint, TensorInfo, model_config, plain_tensor
from fpqcli.engines.declarations import Declaration, declarations
from fpqcli.errors import FileError
from fpqcli.findings import Finding
from fpqcli.measuring.cases import BAND_ITEMS, decode
from fpqcli.settings.rules import Selection

#: The key of config.json that says how fpq made an export.
PROVENANCE = "fpq_export"
#: The keys of config.json, and the files beside it, that describe an earlier quantization.
_OLD_KEYS = (
    "quantization_config",
    "compression_config",
    "quantization",
    SMOOTHED_NORMS,
    PROVENANCE,
)
OLD_FILES = ("hf_quant_config.json", "quantize_config.json", "recipe.yaml")
#: Below this, float16's subnormals have fewer steps than the FP8 codes that they would stand for.
_LEAST_FLOAT16_AMAX = 2.0**-17


def decoded_checkpoint(checkpoint: Checkpoint, selection: Selection) -> Checkpoint:
    """Replaces each quantized tensor with its values, and drops its scales and configuration.

    A matrix is decoded when it is read, to the plain dtype that a rule gives it or else to the
    model's own.
    """
    config = model_config(checkpoint)
    declared = config.get("dtype") or config.get("torch_dtype")
    usual = declared if isinstance(declared, str) and declared in HIGH_PRECISION else "bfloat16"
    tensors = []
    for tensor in checkpoint.tensors:
        if tensor.copies:
            named = (selection.settings(tensor.name).formats or ("",))[0]
            dtype = named if named in HIGH_PRECISION else usual
            tensors.append(_decoded(tensor, dtype, checkpoint))
        elif tensor.kind != "auxiliary":
            tensors.append(tensor)
    (prefix, archive), *others = checkpoint.archives
    configs = {"config.json": _without_quantization(config)} if config else {}
    archives = [(prefix, replace(archive, configs=configs)), *others]
    return replace(checkpoint, tensors=tensors, archives=archives)


def is_decoded(tensor: TensorInfo) -> bool:
    """Whether a tensor's values are worked out from a quantized one's."""
    return tensor.values is not None and isinstance(tensor.values.load, ByParts)


def no_longer_quantized(source: Checkpoint, has_inputs: bool, has_cache: bool) -> Iterator[Finding]:
    """Warns if the source quantized its inputs or its KV cache, and the result does not."""
    if not any(tensor.copies for tensor in source.tensors):
        return
    declared = [d for d in declarations(source.archive) if isinstance(d, Declaration)]
    schemes = [
        scheme for d in declared for scheme in (d.default, *(s for _, s in d.named)) if scheme
    ]
    had_inputs = bool(input_scales(source)) or any(scheme.inputs for scheme in schemes)
    had_cache = any(declaration.has_kv_scales for declaration in declared)
    dropped = ["inputs"] * (had_inputs > has_inputs) + ["KV cache"] * (had_cache > has_cache)
    if dropped:
        message = (
            f"the source quantized its {' and its '.join(dropped)}, which the result leaves in "
            "high precision. So the result does not compute what the source does in an engine."
        )
        yield Finding("no-longer-quantized", "warning", None, message)


def _without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_quantization(v) if key.endswith("_config") and isinstance(v, dict) else v
        for key, v in config.items()
        if key not in _OLD_KEYS
    }


def _decoded(tensor: TensorInfo, dtype: str, checkpoint: Checkpoint) -> TensorInfo:
    """An input factor that is stored goes into the columns. One in an earlier layer stays there."""
    source, advice = checkpoint.label, "Start from the high-precision original."
    factors = change.factors if (change := tensor.rescaling) else None
    fits = factors is None or (
        factors.dtype in HIGH_PRECISION and factors.numel == tensor.view.matrix[1]
    )
    if change and not (fits and change.is_by_channel):
        raise FileError(source, f"{tensor.name} has {change.what}, which fpq cannot undo. {advice}")
    if tensor.padded_to > 1:
        raise FileError(source, f"{tensor.name} is padded, and its shape is not stored. {advice}")
    shape = tensor.shape or ()
    load = ByParts(shape, tensor.view.parts, partial(_matrix, source, tensor, dtype, factors))
    plain = plain_tensor(tensor.name, Array(dtype, shape, load))
    return replace(plain, view=tensor.view)


def _matrix(source: str, tensor: TensorInfo, dtype: str, factors: Array | None, part: int) -> Items:
    backend, out = select_backend("cpu"), np.empty(tensor.view.matrix, item_type(dtype))
    for window in patches(tensor.view.matrix, BAND_ITEMS):
        values = decode(backend, tensor.copies[0], part, window).array
        with np.errstate(all="ignore"):
            if factors:
                values *= factors.floats().ravel()[window[1]]
            out[window] = _bfloat16_bits(values).view(out.dtype) if dtype == "bfloat16" else values
            if problem := _lost_in_cast(values, to_float32(out[window], dtype), dtype):
                raise FileError(source, f"{tensor.name} {problem}.")
    return out


def _lost_in_cast(values: NDArray[np.float32], cast: NDArray[np.float32], dtype: str) -> str | None:
    """Says why a cast does not stand for the decoded values, or returns None if it does."""
    wider = "Decode it with --format bfloat16 or float32" if dtype == "float16" else "Use float32"
    if not np.isfinite(cast).all():
        if not np.isfinite(values).all():
            return "decodes to NaN or Inf. `fpq lint` says where"
        return f"reaches {abs(values).max():.3g}, which overflows {dtype}. {wider}"
    if dtype == "float16" and 0 < (largest := abs(values).max()) < _LEAST_FLOAT16_AMAX:
        return f"reaches only {largest:.3g}, so float16 would round it towards zero. {wider}"
    return None


def _bfloat16_bits(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """Rounds to nearest, with ties to even."""
    bits = values.view(np.uint32)
    rounded = ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)
    rounded[np.isnan(values)] = 0x7FC0
    return rounded

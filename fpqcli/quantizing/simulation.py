"""Builds a model that computes what the checkpoint of an assignment would."""

from functools import partial
from typing import Any

import numpy as np

from fpq_kernels.internal import E2M1, Format, select_backend
from fpqcli.checkpoints.layouts.rescalings import sole_norm
from fpqcli.checkpoints.names import Key, key_of
from fpqcli.checkpoints.tensors import model_config
from fpqcli.engines import input_formats
from fpqcli.errors import FileError
from fpqcli.models.sources import Source, whole_tensor
from fpqcli.models.streaming import rounding
from fpqcli.models.streaming.model import StreamedModel
from fpqcli.models.streaming.variants import PLAIN, KvCache, Scheme, Variant
from fpqcli.quantizing.assignment import Assignment, ScaleGroup
from fpqcli.quantizing.encoded import Provider
from fpqcli.quantizing.file_sizes import FileSizes
from fpqcli.quantizing.layers import weight_range


def simulated_model(
    name: str, assignment: Assignment, original: StreamedModel, cache_format: str | None = None
) -> StreamedModel:
    """With no dump and no calibration, inputs are scaled by each sequence's own range."""
    checkpoint = assignment.with_norms(assignment.layers.stacked)
    schemes: dict[Key, Scheme] = {}
    unused = {key_of(t.name): t.name for group in assignment.groups for t in group.tensors}
    for group in assignment.groups:
        schemes |= _schemes(assignment, group)

    def scheme_of(source: Source) -> Scheme:
        unused.pop(key := key_of(source.name), None)
        return schemes.get(key, PLAIN)

    # A calibration gives the scales of FP8, and NVFP4 reaches further under the same scale.
    reach = E2M1.max if cache_format == "nvfp4" else 1.0
    scales = {c.block: (c.key / reach, c.value / reach) for c in assignment.cache_scales}
    cache = KvCache(cache_format, scales) if cache_format else None
    method = assignment.method.name if assignment.groups else None
    model = original.with_variant(
        Variant(
            name, checkpoint, model_config(checkpoint), scheme_of, cache, method, _bytes(assignment)
        )
    )
    for weight in unused.values():
        problem = f"{weight} is no linear layer of its text model, so fpq cannot simulate it"
        raise FileError(checkpoint.label, f"{problem}. Leave it out with --exclude.")
    return model


def _schemes(assignment: Assignment, group: ScaleGroup) -> dict[Key, Scheme]:
    (fmt, is_calibrated), source = group.scheme, assignment.source
    amax = weight_range(group.tensors, select_backend(None), source.label)
    is_dynamic = not (assignment.weight_only or assignment.inputs.are_known)
    inputs = input_formats.beside(fmt) if is_calibrated or is_dynamic else None
    input_amax = group.input_amax if is_calibrated and fmt.has_tensor_scale else None
    norm = sole_norm([tensor.name for tensor in group.tensors], model_config(source))
    smoothing = partial(_smoothing, assignment, norm) if norm in assignment.norms else None
    found = {}
    for tensor in group.tensors:
        rounded = partial(
            rounding.by_format, fmt, amax, assignment.column_importance(tensor, group)
        )
        rounded = partial(_provided, assignment.provider, tensor.name, fmt, rounded)
        found[key_of(tensor.name)] = Scheme(fmt, rounded, 1.0, inputs, input_amax, None, smoothing)
    return found


def _smoothing(assignment: Assignment, norm: str) -> tuple[Any, Any]:
    old = next(tensor for tensor in assignment.source.tensors if tensor.name == norm)
    before, after = (whole_tensor(tensor).numpy() for tensor in (old, assignment.norms[norm]))
    return 1.0, np.divide(before, after, out=np.ones_like(after), where=after != 0)


def _provided(
    provider: Provider, name: str, fmt: Format, otherwise: Any, band: slice, x: Any
) -> Any:
    if (encoded := provider(name)) is None:
        return otherwise(band, x)
    return rounding.from_bytes(
        fmt, encoded.codes[band], encoded.scales[band], encoded.amax, x.device
    )


def _bytes(assignment: Assignment) -> int:
    layers, formats = (
        assignment.layers,
        {t: g.named.name for g in assignment.groups for t in g.tensors},
    )
    files = FileSizes(layers.checkpoint, layers.target, assignment.weight_only)
    return files.besides(formats) + sum(files.of(tensor, name) for tensor, name in formats.items())

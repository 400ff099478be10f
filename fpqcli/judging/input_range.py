"""A stored input scale clips a layer's inputs, or flushes them to zero."""

import re
from collections.abc import Iterator, Mapping
from statistics import median
from typing import Any

import numpy as np

from fpq_kernels.internal import Backend, HostMatrix, Recipe, derived
from fpqcli.checkpoints.containers.archive import to_float32
from fpqcli.checkpoints.dumps import Recording
from fpqcli.checkpoints.input_scales import InputScale
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.findings import Finding
from fpqcli.judging.modules import Modules

Scales = Mapping[TensorInfo, InputScale]

#: Other text reaches somewhat further than the calibration's did, but not this many times.
_CLIPS_WARNING, _CLIPS_ERROR = 2.0, 4.0
_FLUSH_DB = 3.0
_SAMPLE_ITEMS = 1 << 20
#: Layers that a norm feeds directly, in a block that normalizes before it multiplies.
_FED = re.compile(
    r"(.*\.[0-9]+\.)(?:(self_attn\.(?:q|k|v|qkv)_proj)|mlp\.(?:gate|up|gate_up)_proj)\.weight"
)
#: An input range over the median weight of its norm. A vector whose RMS is 1 has an element of at
#: least 1, though a few huge channels that have small weights can make a single layer's less.
_USUAL_OVER_NORM, _ANY_OVER_NORM = 1.0, 0.1
#: E4M3's smallest value is 2^-17.8 of its largest, so past this a typical scale or input is zero.
_MOST_OVER_NORM = 2.0**19
_CALIBRATE = "Calibrate it again."


def against_dump(
    scales: Scales, recordings: Mapping[TensorInfo, Recording], backend: Backend[Any]
) -> Iterator[Finding]:
    """Holds each input scale to the inputs that a dump recorded."""
    if not scales:
        message = "no layer has a stored input scale, so there was nothing to hold to the dump."
        yield Finding("unchecked", "warning", None, message)
    for tensor, scale in scales.items():
        if (recording := recordings.get(tensor)) is None:
            yield Finding("unchecked", "warning", scale.name, "its layer is not in the dump.")
            continue
        if tensor.rescaling:
            message = "its inputs are rescaled, so the dump's do not apply. `fpq eval` checks it."
            yield Finding("unchecked", "warning", scale.name, message)
            continue
        seen = f"it allows inputs up to {scale.amax:.3g}, and the dump's reach {recording.amax:.3g}"
        if (excess := recording.amax / scale.amax) > _CLIPS_WARNING:
            message = f"{seen}, so it clips them. {_CALIBRATE}"
            is_error = excess > _CLIPS_ERROR
            yield Finding("input-range", "error" if is_error else "warning", scale.name, message)
        elif excess < 1 and (loss := _flush_loss_db(scale, recording, backend)) > _FLUSH_DB:
            message = f"{seen}, so it flushes them and loses {loss:.1f} dB. {_CALIBRATE}"
            yield Finding("input-range", "error", scale.name, message)


def against_norms(scales: Scales, modules: Modules) -> Iterator[Finding]:
    """Reports input scales that are too narrow or too wide for the norm before their layer."""
    ratios, sizes = {}, dict[str, float]()
    for tensor in (tensor for tensor in modules.quantized if tensor in scales):
        is_fed = not (change := tensor.rescaling) or (change.is_by_channel and not change.factors)
        if is_fed and (norm := _norm_before(tensor, modules)) and norm.values:
            if norm.name not in sizes:
                # Gemma's norms, and some others, multiply by one plus their weight.
                weights = norm.values.floats()
                sizes[norm.name] = min(float(np.median(abs(w))) for w in (weights, 1 + weights))
            if sizes[norm.name] > 0:
                ratios[scales[tensor]] = scales[tensor].amax / sizes[norm.name]
    most = bool(ratios) and median(ratios.values()) < _USUAL_OVER_NORM
    for scale, ratio in ratios.items():
        if ratio < (_USUAL_OVER_NORM if most else _ANY_OVER_NORM):
            message = (
                f"it allows inputs up to {scale.amax:.3g}, but the norm before its layer gives a "
                f"typical channel about {scale.amax / ratio:.3g}, so it clips them. {_CALIBRATE}"
            )
            yield Finding("input-range", "error", scale.name, message)
        elif ratio > _MOST_OVER_NORM:
            message = (
                f"it is for inputs up to {scale.amax:.3g}, but the norm before its layer gives a "
                f"typical channel about {scale.amax / ratio:.3g}, so it flushes them. {_CALIBRATE}"
            )
            yield Finding("input-range", "error", scale.name, message)


def _norm_before(tensor: TensorInfo, modules: Modules) -> TensorInfo | None:
    if not (found := _FED.fullmatch(tensor.name)):
        return None
    names = ("input_layernorm", "pre_feedforward_layernorm", "post_attention_layernorm")
    first, *later = (modules.weights.get(found[1] + name) for name in names)
    # A block with no first norm normalizes after it multiplies, as OLMo 2 does.
    return first if found[2] or first is None else next(filter(None, later), None)


def _flush_loss_db(scale: InputScale, recording: Recording, backend: Backend[Any]) -> float:
    """How much worse the blocks of a sample of inputs are than under the range that they have."""
    inputs = recording.samples[0].inputs
    rows = inputs.load()[: max(1, _SAMPLE_ITEMS // recording.in_features)]
    x = backend.from_host(HostMatrix(to_float32(rows, inputs.dtype), "float32"))
    recipes = (
        Recipe(scale.format, amax=np.array([a], np.float32)) for a in (recording.amax, scale.amax)
    )
    best, stored = (derived(backend.measure(x, recipe))["block_sqnr_db"] for recipe in recipes)
    return 0.0 if best is None or stored is None else float(best - stored)

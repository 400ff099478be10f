"""A scale of the KV cache is absent, or clips or flushes the keys or values that it is for.

With no text to run, their size is estimated from the weights: a norm gives each channel about the
size of its weight, and the projection sums those channels. On SmolLM2-135M and 360M, the largest
key or value of a block was 2.8 to 41 times that estimate.
"""

from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import E4M3, Backend
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.scale_names import kv_scale_of
from fpqcli.checkpoints.tensors import TensorInfo, planes_of
from fpqcli.engines import roles
from fpqcli.engines.declarations import Declaration
from fpqcli.findings import Finding
from fpqcli.judging.modules import Modules
from fpqcli.judging.review import Review
from fpqcli.measuring.cases import decode

#: The least range of a scale, in estimates: for the median block, and for any one.
_USUAL_RANGE, _ANY_RANGE = 1.5, 0.1
#: E4M3's smallest step. A scale flushes most values once that step is half as large as they are.
_STEP = 2.0**-9
_SAMPLE_ROWS = 256
_NOUNS = {"k": "keys", "v": "values"}
_FUSED = ("qkv_proj", "query_key_value", "wqkv", "c_attn")
_NORMS = ("input_layernorm", "attention_norm", "ln_1", "norm")


class _Scale(NamedTuple):
    name: str
    noun: str
    #: Of a scale for each head, the median.
    value: float
    #: The RMS that the keys or values should have. The first is the least that it may be.
    sizes: tuple[float, float]


def kv_scale_faults(modules: Modules, backend: Backend[Any]) -> Review:
    """Holds each attention's two scales to its weights, and to those of the other blocks."""
    review, found = Review(), dict[str, dict[str, TensorInfo]]()
    for tensor in modules.loose:
        if (place := kv_scale_of(tensor.name)) and tensor.dtype in HIGH_PRECISION and tensor.numel:
            found.setdefault(place[0], {}).update(dict.fromkeys(place[1], tensor))
    if not found:
        return review
    review.findings += _absent(modules, found)
    scales = []
    for attention, by_role in found.items():
        for role, tensor in by_role.items():
            value = float(np.median(tensor.arrays[0].floats()))
            sizes = _expected_rms(modules, attention, role, backend)
            # `bad-global-scale` reports the others. NVFP4's scales cover another range.
            if sizes and 0 < value < np.inf and not _is_fp4(modules):
                scales.append(_Scale(tensor.name, _NOUNS[role], value, sizes))
    for noun in _NOUNS.values():
        review.findings += _out_of_range([scale for scale in scales if scale.noun == noun])
    return review


def _out_of_range(scales: list[_Scale]) -> Iterator[Finding]:
    ranges = [E4M3.max * scale.value / scale.sizes[0] for scale in scales]
    least = _USUAL_RANGE if ranges and median(ranges) < _USUAL_RANGE else _ANY_RANGE
    for (name, noun, value, (low, high)), ratio in zip(scales, ranges, strict=True):
        if ratio < least:
            does, harm = f"allows {noun} up to {E4M3.max * value:.3g}", f"{low:.3g}, so it clips"
        elif (step := _STEP * value) > high / 2:
            does, harm = f"rounds {noun} to steps of {step:.3g}", f"{high:.3g}, so it flushes"
        else:
            continue
        message = f"it {does}, but a typical one is about {harm} them. Calibrate it again."
        yield Finding("kv-range", "error", name, message)


def _absent(modules: Modules, found: dict[str, dict[str, TensorInfo]]) -> Iterator[Finding]:
    """Each layout spells a scale in its own way, so an absent one is named as vLLM names it."""
    projections = (m for m in modules.weights if m.rpartition(".")[2] in ("k_proj", *_FUSED))
    attentions = (
        m.rpartition(".")[0]
        for m in projections
        if not (roles.is_tower(m) or roles.is_draft(m, {}))
    )
    has_values = any("v" in by_role for by_role in found.values())
    for attention in dict.fromkeys([*found, *attentions]):
        by_role = found.get(attention, {})
        if len(by_role) == 2 or f"{attention}.k_proj" in modules.out_of_reach:
            continue
        name = f"{attention}.{'v' if 'k' in by_role else 'k'}_scale"
        if by_role and has_values:
            message = "the cache has a scale for only one of its keys and values. Calibrate both."
            yield Finding("missing-scale", "error", name, message)
        elif by_role and f"{attention}.v_proj" in modules.weights:
            message = (
                "it is absent, so engines scale the values as the keys, or by 1. Calibrate it."
            )
            yield Finding("missing-scale", "warning", name, message)
        elif not by_role:
            message = (
                "other blocks have scales for their KV cache, and engines take this one's as 1."
            )
            yield Finding("missing-scale", "warning", name, message)


def _is_fp4(modules: Modules) -> bool:
    return any("fp4" in d.kv_cache for d in modules.declarations if isinstance(d, Declaration))


def _expected_rms(
    modules: Modules, attention: str, role: str, backend: Backend[Any]
) -> tuple[float, float] | None:
    """The least and the most that it may be, since a norm may multiply by one plus its weight."""

    def first(parent: str, names: tuple[str, ...]) -> TensorInfo | None:
        return next(filter(None, (modules.weights.get(f"{parent}.{n}") for n in names)), None)

    if norm := first(attention, (f"{role}_norm", f"{role}_layernorm", "kv_a_layernorm")):
        shares = None
    else:
        norm, weight = (
            first(attention.rpartition(".")[0], _NORMS),
            first(attention, (f"{role}_proj", *_FUSED)),
        )
        # Some models normalize keys or values with no weight, which leaves no tensor to show it.
        if (
            not (norm and weight and norm.numel == weight.view.matrix[1])
            or modules.family.has_weightless_kv_norm
        ):
            return None
        shares = _column_mean_squares(weight, backend)
    if norm.values is None:
        return None
    with np.errstate(all="ignore"):
        gains = [np.square(offset + norm.values.floats().ravel()) for offset in (0, 1)]
        low, high = sorted(
            float(np.sqrt(g.mean() if shares is None else g @ shares)) for g in gains
        )
    return (low, high) if 0 < low <= high < np.inf else None


def _column_mean_squares(weight: TensorInfo, backend: Backend[Any]) -> NDArray[np.float32]:
    """Over its last rows, which in a fused layer are those of the keys and values."""
    rows, cols = weight.view.matrix
    window = slice(max(0, rows - _SAMPLE_ROWS) // 128 * 128, rows), slice(0, cols)
    if weight.values is None:
        values = (
            backend.to_host(decode(backend, weight.copies[0], 0, window)).array
            if weight.copies
            else np.zeros((1, cols))
        )
    else:
        values = planes_of(weight.values, weight.view)(0).read(window).to_float32()
    with np.errstate(all="ignore"):
        squares: NDArray[np.float32] = np.square(values).mean(0)
    return squares

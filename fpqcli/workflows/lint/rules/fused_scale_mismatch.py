"""Layers that an engine fuses have different tensor or input scales, of which it keeps one."""

from collections.abc import Callable, Iterator, Mapping
from statistics import median

from fpqcli.checkpoints.input_scales import InputScale
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.engines.fusion import NEVER_FUSED, SELDOM_FUSED
from fpqcli.engines.roles import expert_block, module_of
from fpqcli.findings import Finding, Severity
from fpqcli.judging.modules import Modules, roles_text
from fpqcli.results.rows import grouped

Scales = Mapping[TensorInfo, tuple[float, ...]]
IsChosen = Callable[[TensorInfo], bool]

#: More than rounding can explain: to fp32 for a weight's scale, and to bf16 for an input's.
_SAME_WEIGHT, _SAME_INPUT = 1 + 1e-5, 1.02
#: Experts see different tokens, but their first layers all see the output of one norm.
_LIKE_OTHER_EXPERTS = 40.0
_FIRST_LAYERS = ("gate_proj", "up_proj", "gate_up_proj", "w1", "w3")


def fused_scale_mismatches(
    modules: Modules,
    scales_of: Callable[[TensorInfo], tuple[float, ...]],
    inputs: Mapping[TensorInfo, InputScale],
    is_chosen: IsChosen,
) -> Iterator[Finding]:
    """Reports each such group. `scales_of` gives a stored tensor scale's values, if it is sound."""
    for whole in modules.fused_groups:
        group = [t for t in whole if t.copies and t.producer not in NEVER_FUSED]
        two_level = (t for t in group if t.copies[0].format.rule == "two_level")
        weights = {t: stored for t in two_level if (stored := scales_of(t))}
        yield from _differing(weights, "tensor", _SAME_WEIGHT, is_chosen)
        ranges = {tensor: inputs[tensor].ranges for tensor in group if tensor in inputs}
        yield from _differing(ranges, "input", _SAME_INPUT, is_chosen)
    for tensor in modules.quantized:
        if tensor.fused_rows and is_chosen(tensor) and tensor.copies[0].format.rule == "two_level":
            values = scales_of(tensor) or (1.0,)
            if (ratio := max(values) / min(values)) > _SAME_WEIGHT:
                yield _finding(tensor, "tensor", "its parts", ratio)
    yield from _odd_experts(modules, inputs, is_chosen)


def _differing(scales: Scales, kind: str, same: float, is_chosen: IsChosen) -> Iterator[Finding]:
    """Stacks are compared expert by expert."""
    if len(scales) < 2 or not any(map(is_chosen, scales)):
        return
    count = max(map(len, scales.values()))
    by_expert = ({t: stored[n % len(stored)] for t, stored in scales.items()} for n in range(count))
    worst = max(by_expert, key=lambda values: max(values.values()) / min(values.values()))
    if (ratio := max(worst.values()) / min(worst.values())) > same:
        middle = median(worst.values())
        odd = max(filter(is_chosen, worst), key=lambda t: _apart(worst[t], middle))
        yield _finding(odd, kind, roles_text(list(scales)), ratio)


def _finding(odd: TensorInfo, kind: str, layers: str, ratio: float) -> Finding:
    message = (
        f"the {kind} scales of {layers} differ by {ratio:.6g}x. An engine that fuses them keeps "
        "only one. Export them again with a shared scale."
    )
    severity: Severity = "warning" if odd.producer in SELDOM_FUSED else "error"
    return Finding("fused-scale-mismatch", severity, odd.name, message)


def _odd_experts(
    modules: Modules, inputs: Mapping[TensorInfo, InputScale], is_chosen: IsChosen
) -> Iterator[Finding]:
    first = (t for t in modules.quantized if t in inputs)
    first = (t for t in first if module_of(t.name).endswith(_FIRST_LAYERS))
    for block, experts in grouped(first, lambda tensor: expert_block(tensor.name)).items():
        ranges = [(tensor, amax) for tensor in experts for amax in inputs[tensor].ranges]
        middle = median(amax for _, amax in ranges)
        low, high = (pick(ranges, key=lambda pair: pair[1]) for pick in (min, max))
        odd, amax = max(low, high, key=lambda pair: _apart(pair[1], middle))
        # Of two experts, the median lies between them.
        ratio = _apart(amax, middle) if len(ranges) > 4 else high[1] / low[1]
        if block and ratio > _LIKE_OTHER_EXPERTS and is_chosen(odd):
            message = (
                f"an expert's input scale allows inputs up to {amax:.3g}, {ratio:.3g}x from those "
                "of the others, though all follow one norm. Calibrate every expert again."
            )
            yield Finding("fused-scale-mismatch", "error", odd.name, message)


def _apart(a: float, b: float) -> float:
    return max(a / b, b / a)

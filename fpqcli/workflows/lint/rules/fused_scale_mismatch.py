"""Layers that an engine fuses have different tensor scales, of which it keeps only one."""

from collections.abc import Callable, Iterator
from statistics import median

from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.engines.fusion import CROSS_QUERY, NEVER_FUSED, SELDOM_FUSED, fused_set
from fpqcli.engines.roles import module_of
from fpqcli.findings import Finding
from fpqcli.results.rows import grouped
from fpqcli.workflows.lint.modules import Modules

#: More than rounding to fp32 can explain.
_SAME = 1 + 1e-5


def fused_mismatches(
    modules: Modules,
    scale_of: Callable[[TensorInfo], float],
    is_chosen: Callable[[TensorInfo], bool],
) -> Iterator[Finding]:
    """Reports each such group. `scale_of` gives a stored tensor scale, or 0 if it is bad."""
    fusable = (
        tensor
        for tensor in modules.quantized
        if tensor.copies[0].format.rule == "two_level"
        and tensor.producer not in NEVER_FUSED
        and tensor.view.parts == 1
    )
    for key, group in grouped(fusable, lambda t: (fused_set(t.name), t.view.matrix[1])).items():
        scales = {t: scale for t in group if key[0] and (scale := scale_of(t))}
        if len(scales) < 2 or max(scales.values()) <= min(scales.values()) * _SAME:
            continue
        scales = {t: scale for t, scale in scales.items() if not CROSS_QUERY.search(t.name)}
        ratio = max(scales.values()) / min(scales.values())
        if ratio <= _SAME or not any(map(is_chosen, scales)):
            continue
        middle = median(scales.values())
        odd = max(
            filter(is_chosen, scales), key=lambda t: max(scales[t] / middle, middle / scales[t])
        )
        *first, last = (module_of(tensor.name).rpartition(".")[2] for tensor in scales)
        message = (
            f"the tensor scales of {', '.join(first)} and {last} differ by {ratio:.6g}x. An engine "
            "that fuses them keeps only one. Export them again with a shared scale."
        )
        seldom = odd.producer in SELDOM_FUSED
        yield Finding("fused-scale-mismatch", "warning" if seldom else "error", odd.name, message)

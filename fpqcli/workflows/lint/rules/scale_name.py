"""A scale has a name that the configuration's loader does not look for, so it is never set."""

from collections.abc import Iterator

from fpqcli.engines.roles import module_of
from fpqcli.findings import Finding
from fpqcli.judging.modules import Modules


def misnamed_scales(modules: Modules) -> Iterator[Finding]:
    """Reports each quantized layer that has such a scale."""
    if not (declared := modules.served_as):
        return
    method, entries = declared.method, modules.archive.entries
    tiled = method == "fp8" and declared.default is not None and declared.default.tile is not None
    for tensor in modules.quantized:
        fmt, module = tensor.copies[0].format, module_of(tensor.name).removeprefix(modules.prefix)
        # Each pair is a name that is skipped, and the one that is looked for.
        pairs = []
        if tiled and fmt.element.bits == 8:
            pairs.append(("weight_scale", "weight_scale_inv"))
        if method in ("compressed-tensors", "quark"):
            pairs.append(("weight_scale_inv", "weight_scale"))
        if method == "compressed-tensors" and fmt.rule == "two_level":
            pairs.append(("input_scale", "input_global_scale"))
        elif method != "mxfp4":
            pairs.append(("input_global_scale", "input_scale"))
        for wrong, right in pairs:
            if f"{module}.{wrong}" in entries and f"{module}.{right}" not in entries:
                message = (
                    f"it has `{wrong}`, but the loader for quant_method {method} looks for "
                    f"`{right}`. Use the configuration of the exporter that wrote it."
                )
                yield Finding("scale-name", "error", tensor.name, message)

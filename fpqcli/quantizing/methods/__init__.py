"""The ways to choose a weight's codes and scales. Each writes standard NVFP4 or MX."""

from collections.abc import Collection
from dataclasses import replace

from fpq_kernels.internal import Format, parse_format
from fpqcli.quantizing.methods import gptq, nearest, search
from fpqcli.quantizing.methods.method import Method

#: By the name that `--method` takes.
METHODS = {method.name: method for method in (nearest.METHOD, search.METHOD, gptq.METHOD)}
NEAREST = nearest.METHOD


def best_method(has_text: bool) -> Method:
    """The method to use where none is asked for."""
    return replace(gptq.METHOD if has_text else search.METHOD, is_default=True)


def methods_for(method: Method, formats: Collection[Format]) -> dict[Format, Method]:
    """The method for each of a model's formats. Those that it does not suit round to nearest.

    One that was asked for must take every format, but for plain FP8 beside another.
    """
    has_blocks = any(fmt.family != "fp8" for fmt in formats)

    def suits(fmt: Format) -> bool:
        if not method.is_default:
            return method.takes(fmt) or not (has_blocks and fmt.family == "fp8")
        chooses_scales = (
            fmt.search or fmt.four_over_six or fmt.rule != parse_format(fmt.family).rule
        )
        has_effect = method.takes(fmt) and (method.needs_moments or method.adapt(fmt) != fmt)
        return has_effect and not chooses_scales

    return {fmt: method if suits(fmt) else NEAREST for fmt in formats}

"""The ways to choose a weight's codes and scales. Each writes standard NVFP4 or MX."""

from fpq_kernels.internal import Format, FormatError, with_search
from fpqcli.errors import FpqError

METHODS = ("nearest", "search", "gptq")
DEFAULT_METHOD = "nearest"


def format_under(method: str, fmt: Format) -> Format:
    """The format whose scales a method writes. Every method but `nearest` searches FP4's."""
    try:
        return fmt if method == DEFAULT_METHOD else with_search(fmt)
    except FormatError:
        problem = f"the method {method} chooses the scales itself, so it cannot go with {fmt}"
        raise FpqError(f"{problem}. Use {fmt.family}, or --method nearest.") from None

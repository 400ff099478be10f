"""Stateless MXFP8, NVFP4 and FP8 kernels: plain tensors in; data, scale_inv and amax out.

The names in `__all__` are the public interface. The submodules serve the `fpq` command and may
change. Importing this package does not import torch; using one of the functions does.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fpq_kernels.api import Blocks, dequantize, measure, measure_blocks, quantize
    from fpq_kernels.measurement import Measurement

__all__ = ["Blocks", "Measurement", "dequantize", "measure", "measure_blocks", "quantize"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "measurement" if name == "Measurement" else "api"
    value = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

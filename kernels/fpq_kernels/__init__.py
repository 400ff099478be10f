"""Stateless MXFP8, NVFP4 and FP8 kernels: plain tensors in; data, scale_inv and amax out.

The names in `__all__` are the public interface. The `fpq` command also uses `internal`, which may
change. Importing this package does not import torch; using one of the functions does.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fpq_kernels.api import dequantize, fake_quantize, quantize, quantize_both
    from fpq_kernels.measurement import Measurement
    from fpq_kernels.measuring import Blocks, measure, measure_blocks, measure_many

__all__ = [
    "Blocks",
    "Measurement",
    "dequantize",
    "fake_quantize",
    "measure",
    "measure_blocks",
    "measure_many",
    "quantize",
    "quantize_both",
]

#: Where the names that are not in `api` come from.
_MODULES = {
    "Measurement": "measurement",
    **dict.fromkeys(("Blocks", "measure", "measure_blocks", "measure_many"), "measuring"),
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _MODULES.get(name, "api")
    try:
        value = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
    except ModuleNotFoundError as error:
        if error.name == "torch":
            error.add_note(f"{__name__}.{name} needs torch. Run: pip install torch")
        raise
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

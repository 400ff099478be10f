"""The `fpq` command, and its Python API. Nothing is imported until it is used."""

from importlib import import_module
from typing import TYPE_CHECKING

from fpqcli.runtime.packages import explaining_missing_torch

if TYPE_CHECKING:
    from fpqcli.api import (
        Report,
        check,
        compare_recipes,
        diff,
        emulate,
        evaluate,
        inspect,
        lint,
        plan,
        quantize,
        size,
        stats,
        watch,
    )
    from fpqcli.errors import FpqError
    from fpqcli.findings import Finding
    from fpqcli.lightning import LightningWatch as LightningWatch
    from fpqcli.models.recorder import capture
    from fpqcli.results.verdict import Failure
    from fpqcli.settings.recipes import Recipe
    from fpqcli.trainer import WatchCallback as WatchCallback

__all__ = ["Failure", "Finding", "FpqError", "Report", "capture", "check", "inspect", "lint"]
__all__ += ["diff", "evaluate", "plan", "quantize", "size", "stats", "watch"]
__all__ += ["Recipe", "compare_recipes", "emulate"]

_MODULES = {
    **dict.fromkeys(__all__, "api"),
    "Failure": "results.verdict",
    "Finding": "findings",
    "FpqError": "errors",
    "Recipe": "settings.recipes",
    "capture": "models.recorder",
    # These need other packages, so `import *` leaves them out.
    "WatchCallback": "trainer",
    "LightningWatch": "lightning",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'fpqcli' has no attribute {name!r}")
        with explaining_missing_torch(f"fpqcli.{name}"):
            return getattr(import_module(f"fpqcli.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]

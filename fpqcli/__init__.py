"""The `fpq` command, and its Python API. Nothing is imported until it is used."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fpqcli.recording import capture

__all__ = ["capture"]

_MODULES = {"capture": "recording"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'fpqcli' has no attribute {name!r}")
        return getattr(import_module(f"fpqcli.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]

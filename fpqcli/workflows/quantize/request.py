"""The options that `fpq plan` and `fpq quantize` share."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fpqcli.engines import ENGINES
from fpqcli.settings.methods import DEFAULT_METHOD, METHODS
from fpqcli.settings.parsing import each_of, one_of
from fpqcli.workflows.request import Request, Texts


@dataclass(frozen=True, kw_only=True)
class WritingRequest(Request):
    """How a checkpoint is to be written. A flag goes before the configuration's key."""

    dump: Path | None = None
    method: str | None = None
    weight_only: bool = False
    engines: Texts = ()

    @cached_property
    def chosen_method(self) -> str:
        """How the codes and scales are chosen."""
        if self.method is None:
            return self.configuration.method or DEFAULT_METHOD
        return one_of(self.method, METHODS, "--method")

    @cached_property
    def is_weight_only(self) -> bool:
        """Whether the inputs stay in high precision, even if their ranges are known."""
        return self.weight_only or bool(self.configuration.weight_only)

    @cached_property
    def chosen_engines(self) -> list[str]:
        """The engines that must load the result."""
        return list(each_of(self.engines, ENGINES, "--engine"))

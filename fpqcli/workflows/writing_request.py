"""The options that `fpq plan` and `fpq quantize` share."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fpqcli.engines import ENGINES
from fpqcli.errors import FpqError
from fpqcli.runtime.paths import expanded
from fpqcli.settings.methods import DEFAULT_METHOD, METHODS
from fpqcli.settings.parsing import each_of, one_of
from fpqcli.workflows.capture import read_texts
from fpqcli.workflows.request import Request, Texts


@dataclass(frozen=True, kw_only=True)
class WritingRequest(Request):
    """How a checkpoint is to be written. A flag goes before the configuration's key."""

    dump: Path | None = None
    method: str | None = None
    weight_only: bool = False
    engines: Texts = ()
    #: A file of text, or "self".
    calibrate: str | None = None
    kv_cache: str | None = None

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

    @property
    def calibration_shape(self) -> tuple[int | None, int | None]:
        """The most sequences to calibrate on, and their length. None is the default."""
        return None, None

    @cached_property
    def calibration_text(self) -> str | None:
        """The text that `--calibrate` names, unless the model is to write its own."""
        if self.calibrate is not None and self.dump is not None:
            raise FpqError("pass --dump or --calibrate, not both.")
        if self.kv_cache is not None:
            one_of(self.kv_cache, ["fp8"], "--kv-cache")
            if self.calibrate is None:
                raise FpqError(
                    "--kv-cache needs --calibrate FILE, since a dump holds no keys or values."
                )
        for flag, value, least in zip(
            ("--steps", "--length"), self.calibration_shape, (1, 2), strict=True
        ):
            if value is not None and value < least:
                raise FpqError(f"{flag} must be {least} or more, not {value}.")
        if self.calibrate == "":
            raise FpqError("--calibrate is empty. Is a shell variable unset?")
        if self.calibrate in (None, "self"):
            return None
        self.protect([path := expanded(self.calibrate or "")])
        return read_texts([path])

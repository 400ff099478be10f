"""The options that `fpq eval`, `fpq plan` and `fpq quantize` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fpqcli.checkpoints.dumps import open_dump
from fpqcli.engines import ENGINES
from fpqcli.errors import FpqError
from fpqcli.models.text.corpus import Corpus, open_corpus
from fpqcli.quantizing.assignment import Assignment
from fpqcli.quantizing.inputs import Inputs
from fpqcli.quantizing.methods import DEFAULT_METHOD, METHODS
from fpqcli.quantizing.methods.method import Method
from fpqcli.runtime.devices import require_gpu
from fpqcli.runtime.paths import expanded
from fpqcli.runtime.progress import Stages
from fpqcli.settings.parsing import each_of, one_of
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
    column: str | None = None
    kv_cache: str | None = None

    @cached_property
    def chosen_method(self) -> Method:
        """How the codes and scales are chosen."""
        if self.method is not None:
            return METHODS[one_of(self.method, list(METHODS), "--method")]
        name, where = self.configuration.method, f"{self.configuration.path}: method"
        return DEFAULT_METHOD if name is None else METHODS[one_of(name, list(METHODS), where)]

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
    def inputs(self) -> Inputs:
        """The dump or the text from which the layers' inputs are learnt."""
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
        dump, text = None if self.dump is None else open_dump(self.dump), None
        self.protect(dump.paths if dump else ())
        if self.calibrate not in (None, "self"):
            text = self.open_text([self.calibrate])
        steps, length = self.calibration_shape
        return Inputs(
            dump=dump,
            origin=self.calibrate,
            text=text,
            steps=steps,
            length=length,
            kv_cache=self.kv_cache is not None,
        )

    def open_text(self, locations: Sequence[object]) -> Corpus:
        """Opens the files of `--text` or `--calibrate`, which no output may replace."""
        self.protect(expanded(str(location)) for location in locations)
        return open_corpus(locations, self.column)

    def run_calibration(self, assignment: Assignment, folder: Path | None, stage: Stages) -> None:
        """Calibrates an assignment if it needs that. Only then is torch imported."""
        if assignment.needs_calibration:
            if self.compute.required_gpu:
                require_gpu(self.compute.required_gpu)
            from fpqcli.quantizing.calibration import calibrate

            calibrate(assignment, folder, self.compute, stage)

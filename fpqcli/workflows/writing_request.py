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
from fpqcli.quantizing.methods import METHODS, best_method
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
    steps: int | None = None
    length: int | None = None
    device: str = "auto"

    @cached_property
    def asked_methods(self) -> list[Method]:
        """Those of `--method`, or else of the configuration. There may be none."""
        if self.method is not None:
            return [METHODS[name] for name in each_of([self.method], METHODS, "--method")]
        name, where = self.configuration.method, f"{self.configuration.path}: method"
        return [] if name is None else [METHODS[one_of(name, METHODS, where)]]

    @property
    def usual_method(self) -> Method:
        """The method where none is asked for."""
        return best_method(self.calibrate is not None)

    @property
    def chosen_method(self) -> Method:
        """How the codes and scales are chosen, for a command that takes one method."""
        if len(self.asked_methods) > 1:
            raise FpqError("--method names several, which only `fpq eval` compares. Give one.")
        return next(iter(self.asked_methods), self.usual_method)

    @cached_property
    def is_weight_only(self) -> bool:
        """Whether the inputs stay in high precision, even if their ranges are known."""
        return self.weight_only or bool(self.configuration.weight_only)

    @cached_property
    def chosen_engines(self) -> list[str]:
        """The engines that must load the result."""
        return list(each_of(self.engines, ENGINES, "--engine"))

    @cached_property
    def cache_format(self) -> str | None:
        """The format of the KV cache, if it is to be quantized."""
        return (
            None if self.kv_cache is None else one_of(self.kv_cache, ["fp8", "nvfp4"], "--kv-cache")
        )

    @property
    def calibration_shape(self) -> tuple[int | None, int | None]:
        """The most sequences to calibrate on, and their length. None is the default."""
        return None, None

    @cached_property
    def inputs(self) -> Inputs:
        """The dump or the text from which the layers' inputs are learnt."""
        if self.calibrate is not None and self.dump is not None:
            raise FpqError("pass --dump or --calibrate, not both.")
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
            kv_cache=None not in (self.cache_format, self.calibrate),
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


@dataclass(frozen=True, kw_only=True)
class CalibratingRequest(WritingRequest):
    """The options of a command whose `--steps` and `--length` are those of its calibration."""

    @property
    def calibration_shape(self) -> tuple[int | None, int | None]:
        if (self.steps, self.length) != (None, None) and self.calibrate is None:
            raise FpqError(
                "--steps and --length say how much text to calibrate on. Pass --calibrate."
            )
        return self.steps, self.length

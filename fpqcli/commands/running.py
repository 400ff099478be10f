"""What every command does before and after its own work."""

import functools
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import ParamSpec

import typer

from fpq_kernels.internal import BACKENDS, FLOAT32_MAX, SCALE_LAYOUTS, BackendError, default_threads
from fpqcli.checkpoints.discovery import default_checkpoint
from fpqcli.checkpoints.opening import open_checkpoint
from fpqcli.checkpoints.tensors import Checkpoint
from fpqcli.errors import FpqError
from fpqcli.measuring.case_finder import Subject
from fpqcli.render.files import json_report
from fpqcli.render.files.writers import Outputs
from fpqcli.render.notes import finding_lines
from fpqcli.render.terminal.screen import Screen, in_github_actions
from fpqcli.results.report import CommandReport
from fpqcli.runtime import launch, process
from fpqcli.runtime.devices import Compute
from fpqcli.runtime.ranks import ShareDoneError
from fpqcli.settings.config import Config, load_config
from fpqcli.settings.parsing import one_of, parse_formats, parse_orientations, parse_rule
from fpqcli.settings.rules import LimitKey, Rule, Selection

GATE_FAILED, COULD_NOT_RUN = 1, 2

P = ParamSpec("P")
Texts = Sequence[str] | None


def guarded(command: Callable[P, None]) -> Callable[P, None]:
    """Any failure exits with status 2, so that a crash is never taken for a failed gate."""

    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        status = 0
        try:
            if launch.takes_part(command.__name__):
                command(*args, **kwargs)
        except typer.Exit as verdict:
            status = verdict.exit_code
        except ShareDoneError as done:
            raise typer.Exit(done.status) from None
        except KeyboardInterrupt as stop:
            raise typer.Exit(process.stopped(stop)) from None
        except Exception as error:
            if kwargs.get("debug"):
                traceback.print_exc()
            if message := launch.ranks().fail(_explained(error)):
                _print_error(f"fpq {command.__name__}", message)
            raise typer.Exit(COULD_NOT_RUN) from None
        launch.ranks().leave(status)
        if status:
            raise typer.Exit(status)

    return run


def _explained(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory."
    if isinstance(error, FpqError | BackendError):
        return str(error)
    return f"{type(error).__name__}: {error}. Run with --debug, and report it."


def _print_error(title: str, message: str) -> None:
    Screen(sys.stderr).spans([("error: ", "bold red"), (message, "")])
    if in_github_actions():
        from fpqcli.render.terminal import github

        github.annotate(sys.stderr, "error", title, message)


@dataclass(frozen=True)
class Setup:
    config: Config
    selection: Selection
    outputs: Outputs
    #: The configuration, if --config named it.
    config_flag: Path | None = None
    opened: list[Checkpoint] = field(default_factory=list)

    def open(
        self, location: str | None, scale_layout: str | None = None, trust_index: bool = True
    ) -> Checkpoint:
        layout = scale_layout and one_of(scale_layout, SCALE_LAYOUTS, "--stored-scale-layout")
        if location == "":
            raise FpqError("the path is empty. Is a shell variable unset?")
        location = location or self.config.checkpoint or default_checkpoint()
        with process.long_lived():
            checkpoint = open_checkpoint(location, layout, trust_index)
        self.outputs.check(checkpoint.inputs)
        self.opened.append(checkpoint)
        return checkpoint

    def confirm_unchanged(self) -> None:
        for checkpoint in self.opened:
            checkpoint.confirm_unchanged()

    def request(
        self,
        location: str | None,
        reference: str | None,
        scale_layout: str | None,
        requantize: bool = False,
        amax: float | None = None,
        seed: int = 0,
        trust_index: bool = True,
    ) -> Subject:
        if amax is not None and not (math.isfinite(amax) and 0 < amax <= FLOAT32_MAX):
            raise FpqError(f"--amax must be above zero and finite in fp32, not {amax}.")
        if not isinstance(seed, Integral):
            raise FpqError(f"the seed must be an integer, not {seed!r}.")
        checkpoint = self.open(location, scale_layout, trust_index)
        original = None if reference is None else self.open(reference)
        return Subject(checkpoint, self.selection, original, requantize, amax, int(seed))

    def finish(
        self,
        report: CommandReport,
        as_json: bool,
        everything: bool,
        view: Callable[[Screen, int], None],
    ) -> None:
        """`view` is told how many lines the warnings will take. Exits if a verdict is bad."""
        self.outputs.write(report, sys.stderr, self.confirm_unchanged)
        errors = Screen(sys.stderr)
        # A gate's view lists its errors, and a lint's all of its findings.
        notes = [
            finding
            for finding in report.findings
            if as_json or (finding.severity != "error" and report.command != "lint")
        ]
        lines = finding_lines(errors, notes, everything)
        with standard_output() as screen:
            if as_json:
                json_report.write_report(screen.stream, report)
            else:
                view(screen, len(lines))
        if report.blocks:
            self.confirm_unchanged()  # they were read as they were printed
        for text, style in lines:
            errors.line(text, style)
        if "passed" in report.extra:
            if in_github_actions():
                from fpqcli.render.terminal import github

                github.announce(sys.stderr, report)
            if not report.extra["passed"]:
                raise typer.Exit(GATE_FAILED)


def set_up(
    config_file: Path | None,
    include: Texts,
    exclude: Texts,
    outputs: Outputs,
    formats: Texts = None,
    rules: Texts = None,
    orientation: str | None = None,
    limits: Iterable[tuple[LimitKey, float]] = (),
) -> Setup:
    flags = Rule(
        formats=parse_formats(formats or (), "--format"),
        orientations=None
        if orientation is None
        else parse_orientations(orientation, "--orientation"),
        limits=dict(limits),
    )
    config = load_config(config_file)
    if launch.ranks().rank:
        outputs = Outputs()  # its machine need not have rank 0's folders
    selection = Selection(
        [*map(parse_rule, rules or ()), flags, *config.rules], include or (), exclude or ()
    )
    outputs.check([config.path] if config.path else [])
    return Setup(config, selection, outputs, config_file)


@contextmanager
def standard_output() -> Iterator[Screen]:
    """A reader that stops early, as `head` does, changes nothing about the exit status."""
    try:
        yield Screen(sys.stdout)
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise FpqError(f"cannot write to standard output ({error.strerror}).") from error


def compute(device: str, backend: str | None, threads: int | None) -> Compute:
    ranks = launch.ranks()
    if ranks.local_size > 1 and threads is None and not os.environ.get("FPQ_NUM_THREADS"):
        threads = max(1, default_threads() // ranks.local_size)
    return Compute(
        device.lower(), backend and one_of(backend, BACKENDS, "--backend"), threads, ranks
    )

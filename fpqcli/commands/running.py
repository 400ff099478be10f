"""What every command does around its workflow: exit statuses, output files and the screen."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

import typer

from fpq_kernels.internal import BackendError
from fpqcli.commands.options import DISPLAY, Flag, signature_of
from fpqcli.errors import FpqError
from fpqcli.render.files import json_report
from fpqcli.render.files.writers import require_writers, void_verdicts, write_outputs
from fpqcli.render.notes import finding_lines
from fpqcli.render.progress import ProgressBar
from fpqcli.render.screen import Screen, in_github_actions
from fpqcli.render.verdicts import not_checked_text
from fpqcli.results.report import CommandReport
from fpqcli.results.verdict import COULD_NOT_RUN
from fpqcli.runtime import launch, process
from fpqcli.runtime.packages import NEEDS_TORCH, lacks_torch
from fpqcli.runtime.paths import with_expanded_paths
from fpqcli.runtime.progress import Stages
from fpqcli.runtime.ranks import ShareDoneError
from fpqcli.workflows.request import Request


class Display(NamedTuple):
    """`--all`, `--json`, `--debug` and `--quiet`."""

    everything: bool
    as_json: bool
    debug: bool
    quiet: bool

    @property
    def log(self) -> TextIO | None:
        """Where progress is shown, if anywhere."""
        return None if self.quiet else sys.stderr


Q = TypeVar("Q")
R = TypeVar("R", bound=CommandReport)
Body = Callable[[Q, Display], None]


def command(
    request: Callable[..., Q], display_options: str = "everything as_json quiet", **flags: Flag
) -> Callable[[Body[Q]], Callable[..., None]]:
    """Makes a Typer command from a function that takes a request and the display options.

    `flags` declares those of its options that are not shared. Any failure exits with
    status 2, so that a crash is never taken for a failed gate.
    """

    def decorate(body: Body[Q]) -> Callable[..., None]:
        def run(**options: Any) -> None:
            display = Display(*(options.pop(name, False) for name in DISPLAY))
            given = {name: value for name, value in options.items() if value is not None}
            given = with_expanded_paths(given)
            with _exit_status(body.__name__, display.debug, given.get("output", ())):
                if launch.takes_part(body.__name__):
                    body(request(**given), display)

        signature = signature_of(request, display_options, flags)
        run.__name__, run.__doc__, vars(run)["__signature__"] = (
            body.__name__,
            body.__doc__,
            signature,
        )
        run.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
        return run

    return decorate


@contextmanager
def _exit_status(name: str, debug: bool, outputs: Sequence[Path]) -> Iterator[None]:
    status = 0
    try:
        yield
    except typer.Exit as verdict:
        status = verdict.exit_code
    except ShareDoneError as done:
        raise typer.Exit(done.status) from None
    except KeyboardInterrupt as stop:
        raise typer.Exit(process.stopped(stop)) from None
    except Exception as error:
        if debug:
            traceback.print_exc()
        if message := launch.ranks().fail(_explained(error)):
            _print_error(f"fpq {name}", message)
            void_verdicts(outputs, name, message)
        raise typer.Exit(COULD_NOT_RUN) from None
    launch.ranks().leave(status)
    if status:
        raise typer.Exit(status)


def run_and_show(
    workflow: Callable[[Any, Stages], R],
    request: Request,
    view: Callable[[Screen, R, bool, int], None],
    display: Display,
) -> None:
    """Runs a workflow, writes its outputs and shows its report. Exits with 1 if that did not pass.

    `view` is told whether to list everything, and how many lines the warnings will take.
    """
    everything, as_json, _, quiet = display
    require_writers(request)
    report = workflow(request, partial(ProgressBar, display.log))
    write_outputs(report, request, display.log)

    errors = Screen(sys.stderr)
    # A gate's view lists its errors, and a lint's all of its findings.
    notes = [
        f
        for f in report.findings
        if as_json or quiet or (f.severity != "error" and report.command != "lint")
    ]
    if quiet:  # What fpq could not look at is said even so.
        notes = [f for f in notes if f.severity != "info" or f.code == "unchecked"]
    lines = finding_lines(errors, notes, everything)
    with standard_output() as screen:
        if as_json:
            json_report.write_report(screen.stream, report)
        elif not quiet:
            view(screen, report, everything, len(lines))
    if report.blocks:
        report.confirm_unchanged()  # They were read as they were printed.
    for text, style in lines:
        errors.line(text, style)
    if verdict := report.verdict:
        if quiet:
            errors.paragraph(not_checked_text(report), indent="  ")
        if in_github_actions():
            from fpqcli.render.terminal import github

            github.announce(sys.stderr, report)
        raise typer.Exit(verdict.exit_status)


def _explained(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory."
    if lacks_torch(error):
        return NEEDS_TORCH
    if isinstance(error, FpqError | BackendError):
        return str(error)
    return f"{type(error).__name__}: {error}. Run with --debug, and report it."


def _print_error(title: str, message: str) -> None:
    Screen(sys.stderr).spans([("error: ", "bold red"), (message, "")])
    if in_github_actions():
        from fpqcli.render.terminal import github

        github.annotate(sys.stderr, "error", title, message)


@contextmanager
def standard_output() -> Iterator[Screen]:
    """Yields a screen on standard output. A reader that stops early, like `head`, is no error."""
    try:
        yield Screen(sys.stdout)
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise FpqError(f"cannot write to standard output ({error.strerror}).") from error

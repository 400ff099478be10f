"""Writes a report to its output files, choosing each file's writer by its extension."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

from fpqcli.render.progress import ProgressBar
from fpqcli.results.blocks import BlockBatch
from fpqcli.results.report import CommandReport
from fpqcli.runtime.drafts import drafted, new_text_file
from fpqcli.workflows.request import Request

#: For each extension, the module whose `write_report` writes it. It is imported when it is used.
_MODULES = {
    ".json": "files.json_report",
    ".csv": "files.csv_report",
    ".xml": "files.junit_report",
    ".md": "files.markdown_report",
    ".toml": "files.plan_rules",
    ".safetensors": "files.safetensors_blocks",
    ".html": "html",
}
_UNFINISHED = "the run ended without a verdict. Its log has the cause."


def require_writers(request: Request) -> None:
    """Raises before any work is done if an output needs a package that is not installed."""
    if request.compute.ranks.rank == 0 and ".html" in (f.suffix.lower() for f in request.output):
        _writer(".html").require()


def void_verdicts(outputs: Iterable[Path], command: str, why: str = _UNFINISHED) -> None:
    """Makes sure that no JUnit file among the outputs holds an earlier run's verdict.

    A gate calls this first, so that it holds however the run ends.
    """
    junit = [path for path in outputs if path.suffix.lower() == ".xml"]
    if junit and os.environ.get("RANK", "0") == "0":
        _writer(".xml").void_earlier_verdicts(junit, command, why)


def write_outputs(report: CommandReport, request: Request, log: TextIO | None) -> None:
    """Drafts every output, and replaces none until all are drafted. Progress goes to `log`."""
    if report.blocks:
        report = replace(report, blocks=partial(_with_progress, report, log))
    with ExitStack() as drafts:
        # Two runs that took each other's files in another order could wait for each other forever.
        for path in sorted((*request.output, *request.dump_blocks), key=os.path.realpath):
            suffix = path.suffix.lower()
            with new_text_file(drafts.enter_context(drafted(path)), path) as stream:
                if path in request.dump_blocks:
                    _writer(suffix).write_blocks(stream, report)
                elif suffix == ".html":
                    _writer(suffix).write_report(stream, report, request, log)
                else:
                    _writer(suffix).write_report(stream, report)
        report.confirm_unchanged()


def _writer(suffix: str) -> Any:
    return import_module(f"fpqcli.render.{_MODULES[suffix]}")


def _with_progress(report: CommandReport, log: TextIO | None) -> Iterator[BlockBatch]:
    with ProgressBar(log, "wrote", "blocks") as progress:
        for batch in report.blocks() if report.blocks else ():
            yield batch
            progress(len(batch.index), report.block_count)

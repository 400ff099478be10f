"""`stats`, `check` and `lint` for a test or a notebook. They run the commands' own code."""

import io
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

from fpqcli.commands.check import check_report, gate_of
from fpqcli.commands.lint import ignored_codes
from fpqcli.commands.measured import DumpChoice, measured_report
from fpqcli.commands.running import Setup, compute, set_up
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.case_finder import Subject
from fpqcli.measuring.report import Wanted
from fpqcli.render.files import json_report
from fpqcli.render.files.writers import TABLES_AND_PAGE, VERDICTS, Outputs, Writer
from fpqcli.render.text import counted, printable
from fpqcli.render.verdicts import verdict_text
from fpqcli.results import report as reports
from fpqcli.results.failures import Failure, failures_of
from fpqcli.runtime.devices import Compute
from fpqcli.settings.parsing import chosen_metrics, parse_limit
from fpqcli.settings.rules import LimitKey
from fpqcli.workflows.lint.report import Lint, lint_report

StrPath = str | os.PathLike[str]
Texts = str | Sequence[str]

_SHOWN_FAILURES = 10


class _Opening(TypedDict, total=False):
    tensors: Texts
    exclude: Texts
    reference: StrPath | None
    stored_scale_layout: str | None
    config: StrPath | None
    output: StrPath | Sequence[StrPath]
    threads: int | None


class _Measuring(_Opening, total=False):
    formats: Texts
    rules: Mapping[str, str]
    orientation: str | None
    metrics: Texts
    amax: float | None
    seed: int
    requantize: bool
    dump: StrPath | None
    weight_only: bool
    device: str


@dataclass(frozen=True, repr=False)
class Report:
    """What a command found. It is true if it passed, so `assert check(...)` can fail."""

    #: Always true for `stats`.
    passed: bool
    #: Rows, with the keys that they have in JSON.
    tensors: list[dict[str, Any]]
    totals: list[dict[str, Any]]
    findings: list[Finding]
    failures: list[Failure]
    #: All that `--json` prints.
    document: dict[str, Any]
    _summary: str = field(default="", compare=False)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<{self._summary}>"

    def __str__(self) -> str:
        shown = self.failures[:_SHOWN_FAILURES]
        lines = [line for f in shown for line in (str(f), f.command and f"  {f.command}") if line]
        if more := len(self.failures) - len(shown):
            lines.append(f"... and {more:,} more")
        return "\n".join(map(printable, [self._summary, *lines]))


def stats(path: StrPath | None = None, **options: Unpack[_Measuring]) -> Report:
    """`fpq stats`. Raises FpqError where the command would exit with 2."""
    setup = _set_up("stats", options, _Measuring, TABLES_AND_PAGE)
    dump, wanted = _asked(options)
    wanted = replace(wanted, hotspots=True)
    request = _request(setup, path, options)
    return _finished(setup, measured_report(setup, request, _where(options), wanted, dump, None))


def check(
    path: StrPath | None = None,
    *,
    min: Mapping[str, float] | None = None,
    max: Mapping[str, float] | None = None,
    baseline: StrPath | None = None,
    tolerance_db: float | None = None,
    update_baseline: bool = False,
    **options: Unpack[_Measuring],
) -> Report:
    """`fpq check`. Raises FpqError where the command would exit with 2, and with no limit."""
    limits = [
        parse_limit(side, metric, bound, side)
        for side, bounds in (("min", min), ("max", max))
        for metric, bound in (bounds or {}).items()
    ]
    setup = _set_up("check", options, _Measuring, VERDICTS, limits)
    gate = gate_of(setup, _text(baseline), tolerance_db, update_baseline)
    dump, wanted = _asked(options)
    request = _request(setup, path, options)
    return _finished(setup, check_report(setup, request, gate, _where(options), wanted, dump, None))


def lint(
    path: StrPath | None = None, *, tp: int = 1, ignore: Texts = (), **options: Unpack[_Opening]
) -> Report:
    """`fpq lint`. Raises FpqError where the command would exit with 2."""
    if tp < 1:
        raise FpqError(f"tp must be 1 or more, not {tp}.")
    wanted = Lint(tp, ignored_codes(_texts(ignore)))
    setup = _set_up("lint", options, _Opening, VERDICTS)
    request = _request(setup, path, options, trust_index=False)
    where = _where({**options, "device": "cpu"})
    return _finished(setup, lint_report(request, wanted, where, lambda *_: None))


def _set_up(
    function: str,
    options: Mapping[str, Any],
    known: type,
    writers: Mapping[str, Writer],
    limits: Sequence[tuple[LimitKey, float]] = (),
) -> Setup:
    for key in options.keys() - known.__annotations__.keys():
        raise TypeError(f"{function}() got an unexpected keyword argument {key!r}")
    config, output = options.get("config"), options.get("output", ())
    files = [output] if isinstance(output, str | os.PathLike) else output
    return set_up(
        None if config is None else Path(config),
        _texts(options.get("tensors", ())),
        _texts(options.get("exclude", ())),
        Outputs([Path(file) for file in files], writers=writers),
        _texts(options.get("formats", ())),
        [f"{glob}={formats}" for glob, formats in options.get("rules", {}).items()],
        options.get("orientation"),
        limits,
    )


def _asked(options: Mapping[str, Any]) -> tuple[DumpChoice, Wanted]:
    folder = options.get("dump")
    dump = DumpChoice(None if folder is None else Path(folder), options.get("weight_only", False))
    return dump, Wanted(chosen_metrics(_texts(options.get("metrics", ())), folder is not None))


def _request(
    setup: Setup, path: StrPath | None, options: Mapping[str, Any], trust_index: bool = True
) -> Subject:
    return setup.request(
        _text(path),
        _text(options.get("reference")),
        options.get("stored_scale_layout"),
        options.get("requantize", False),
        options.get("amax"),
        options.get("seed", 0),
        trust_index,
    )


def _where(options: Mapping[str, Any]) -> Compute:
    if (threads := options.get("threads")) is not None and not 1 <= threads <= 4096:
        raise FpqError(f"threads must be from 1 to 4096, not {threads}.")
    return compute(options.get("device", "auto"), None, threads)


def _finished(setup: Setup, report: reports.CommandReport) -> Report:
    setup.outputs.write(report, io.StringIO(), setup.confirm_unchanged)
    json_report.write_report(text := io.StringIO(), report)
    document = json.loads(text.getvalue())
    judged = "passed" in document
    outcome = verdict_text(report) if judged else counted(len(report.rows), "row")
    return Report(
        document.get("passed", True),
        document["tensors"],
        document["totals"],
        list(report.findings),
        failures_of(report),
        document,
        printable(f"fpq {report.command} {report.source}: {outcome}"),
    )


def _text(path: StrPath | None) -> str | None:
    return None if path is None else os.fspath(path)


def _texts(value: Texts) -> list[str]:
    return [value] if isinstance(value, str) else list(value)

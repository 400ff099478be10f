"""`fpq init` writes a configuration and a baseline, so that a bare `fpq check` is a real gate."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import tomli_w

from fpqcli.errors import FileError, FpqError
from fpqcli.measuring.report import StatsReport
from fpqcli.runtime.drafts import drafted, new_text_file
from fpqcli.runtime.progress import Stages, silently
from fpqcli.settings.config import DEFAULT_TOLERANCE_DB, Config, configures_fpq
from fpqcli.settings.parsing import parse_formats
from fpqcli.settings.plan_file import rule_text
from fpqcli.settings.rules import Rule, Selection
from fpqcli.workflows.check.workflow import CheckRequest, run_check
from fpqcli.workflows.training_log import log_files

CONFIG, BASELINE = Path("fpq.toml"), Path("fpq-baseline.json")

_SETTINGS = """\
# The settings of fpq. Paths are relative to this file.

# What a command opens when it is given no path.
{checkpoint}
# The original that a quantized checkpoint is compared with.
{reference}
# `fpq check` fails a tensor that is gone, or whose SQNR has fallen from this baseline by more than
# the tolerance. After a change that you meant, run `fpq check --update-baseline`.
baseline = "{baseline}"
tolerance_db = {tolerance_db}

# A rule applies to the tensors whose whole name it matches, and * crosses dots. Each setting comes
# from the first rule that has it. This one would add a limit that holds whatever the baseline says:
#
# [[rule]]
# match = "*"
# min = {{ sqnr_db = 18.0 }}
"""


@dataclass(frozen=True, kw_only=True)
class InitRequest(CheckRequest):
    """The options of `fpq init`. It runs the check that the new configuration describes."""

    options = "path reference formats exclude threads"

    baseline: str | None = str(BASELINE)
    update_baseline: bool = True

    def __post_init__(self) -> None:
        _require_fresh_folder()
        if log_files(self):
            problem = "this is the log of a training run, which needs no baseline"
            raise FileError(self.path, f"{problem}. `fpq check` gates it as it is.")
        super().__post_init__()

    @cached_property
    def configuration(self) -> Config:
        """The rules to write. A configuration in a folder above this one has no say."""
        rules = [Rule(pattern, skip=True, source="--exclude") for pattern in self.exclude]
        if formats := parse_formats(self.formats, "--format"):
            rules.append(Rule(formats=formats, source="--format"))
        return Config(rules=tuple(rules))

    @cached_property
    def selection(self) -> Selection:
        """The tensors and their settings, as a later `fpq check` will find them."""
        return Selection(self.configuration.rules)


def run_init(request: InitRequest, stage: Stages = silently) -> StatsReport:
    """Measures the checkpoint, and writes both files or, if it holds NaN or Inf, neither."""
    report = run_check(request, stage)
    assert isinstance(report, StatsReport)
    findings = [finding for finding in report.findings if finding.code != "baseline-update"]
    written = [str(CONFIG), str(BASELINE)] * (not report.failures)
    try:
        if written:
            _require_absent(CONFIG)
            with drafted(CONFIG) as draft, new_text_file(draft, CONFIG) as stream:
                stream.writelines(_configuration_text(request, report))
    except BaseException as error:
        BASELINE.unlink(missing_ok=True)
        if isinstance(error, UnicodeEncodeError):
            problem = "a path or a pattern is not valid UTF-8, so fpq.toml cannot hold it"
            raise FpqError(f"{problem}. Rename it.") from None
        raise
    return replace(
        report, command="init", findings=findings, extra=report.extra | {"written": written}
    )


def _require_fresh_folder() -> None:
    _require_absent(CONFIG)
    _require_absent(BASELINE)
    if (project := Path("pyproject.toml")).is_file() and configures_fpq(project):
        problem = "it has a [tool.fpq] table, which a new fpq.toml would hide."
        advice = "Set `baseline` there, and run `fpq check --update-baseline`."
        raise FileError(project, f"{problem} {advice}")


def _require_absent(file: Path) -> None:
    if os.path.lexists(file):
        advice = "Move it away, or renew a baseline with `fpq check --update-baseline`."
        raise FileError(file, f"this exists, and `fpq init` replaces nothing. {advice}")


def _configuration_text(request: InitRequest, report: StatsReport) -> Iterator[str]:
    paths = [_portable(opened.label) for opened in report.inputs]
    checkpoint, *reference = (
        tomli_w.dumps({key: path})
        for key, path in zip(("checkpoint", "reference"), paths, strict=False)
    )
    yield _SETTINGS.format(
        checkpoint=checkpoint,
        reference=reference[0] if reference else '# reference = "path/to/model"\n',
        baseline=BASELINE,
        tolerance_db=DEFAULT_TOLERANCE_DB,
    )
    for rule in request.configuration.rules:
        setting = {"skip": True} if rule.skip else {"format": rule.formats}
        yield rule_text(match=rule.match, **setting)


def _portable(location: str) -> str:
    """Spells a path from this folder or from the home folder, so that it suits other machines."""
    for folder, start in ((Path.cwd(), ""), (Path.home(), "~/")):
        if Path(location).is_relative_to(folder):
            return f"{start}{Path(location).relative_to(folder)}"
    return location

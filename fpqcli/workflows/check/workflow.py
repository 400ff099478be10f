"""`fpq check` measures a checkpoint as `stats` does, and holds it to limits and a baseline."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fpqcli.errors import FpqError
from fpqcli.judging.whole_model import require_other_reference
from fpqcli.measuring.case_finder import Subject
from fpqcli.measuring.report import StatsReport, Wanted
from fpqcli.runtime.progress import Stages, silently
from fpqcli.settings.config import DEFAULT_TOLERANCE_DB
from fpqcli.settings.parsing import limit_flags, parse_limits
from fpqcli.settings.rules import LimitKey
from fpqcli.workflows.check.baseline import load_baseline
from fpqcli.workflows.check.limits import limited_metrics
from fpqcli.workflows.check.row_failures import Rerun
from fpqcli.workflows.check.training_run import check_log
from fpqcli.workflows.check.verdict import HOW_TO_LIMIT, Gate, apply_gate
from fpqcli.workflows.measured import measured_report
from fpqcli.workflows.request import CHOOSING, MEASURING, VERDICT_SUFFIXES, MeasureRequest, Texts
from fpqcli.workflows.training_log import LogReport, log_files


@dataclass(frozen=True, kw_only=True)
class CheckRequest(MeasureRequest):
    """The options of `fpq check`."""

    options = f"path min max baseline tolerance_db update_baseline {CHOOSING} {MEASURING}"
    suffixes = VERDICT_SUFFIXES
    is_gate = True

    min: Texts = ()
    max: Texts = ()
    baseline: str | None = None
    tolerance_db: float | None = None
    update_baseline: bool = False
    #: The command warns of a run with no limit. The function, which prints nothing, refuses it.
    needs_limit: bool = False

    def limits(self) -> dict[LimitKey, float]:
        return parse_limits(limit_flags(self.min, self.max))

    @cached_property
    def gate(self) -> Gate:
        """The limits and the baseline. Only rank 0 judges, so only it reads the baseline."""
        tolerance_db, updating = self.tolerance_db, self.update_baseline
        if self.compute.ranks.rank or log_files(self):
            return Gate(self.selection)
        if self.baseline == "":
            raise FpqError("--baseline is empty. Is a shell variable unset?")
        if (name := self.baseline or self.configuration.baseline) is None:
            if updating or tolerance_db is not None:
                flag = "--update-baseline" if updating else "--tolerance-db"
                raise FpqError(f"{flag} needs --baseline FILE, or `baseline` in the configuration.")
            if self.needs_limit and not limited_metrics(self.selection):
                raise FpqError(f"no limit was given, so the gate could not fail. {HOW_TO_LIMIT}")
            return Gate(self.selection)
        if tolerance_db is not None and not 0 <= tolerance_db < math.inf:
            raise FpqError(f"--tolerance-db must be zero or more, and finite, not {tolerance_db}.")
        path = Path(name)
        old = load_baseline(path, updating)
        self.protect([path])
        self.protect([], *[path] * updating)
        given = (tolerance_db, self.configuration.tolerance_db, DEFAULT_TOLERANCE_DB)
        tolerance_db = next(value for value in given if value is not None)
        return Gate(self.selection, path, old, tolerance_db, updating)


def run_check(request: CheckRequest, stage: Stages = silently) -> StatsReport | LogReport:
    """Measures the checkpoint, judges each row, and writes the baseline if that was asked for."""
    if log_files(request):
        return check_log(request, stage)
    subject, limited = request.open_subject(), limited_metrics(request.selection)
    require_other_reference(subject.checkpoint, subject.reference)
    wanted = Wanted(request.columns, limited, request.sort_key, skipped_nonfinite=True)
    report = measured_report(request, subject, wanted, stage)
    apply_gate(report, request.gate, _rerun(request, subject))
    return report


def _rerun(request: CheckRequest, subject: Subject) -> Rerun:
    def words(flags: Mapping[str, object]) -> list[str]:
        return [word for flag, value in flags.items() if value for word in (flag, str(value))]

    checkpoint = subject.checkpoint
    opening = {"--config": request.config, "--stored-scale-layout": checkpoint.scale_layout}
    measuring = {
        "--reference": subject.reference and subject.reference.label,
        "--seed": request.seed,
    }
    oriented = any(rule.orientations for rule in request.selection.rules)
    return Rerun(checkpoint.label, words(opening), words(measuring), oriented)

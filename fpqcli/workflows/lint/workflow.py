"""`fpq lint` opens a checkpoint, runs every rule on it, and lists what they find."""

from dataclasses import dataclass
from functools import cached_property

from fpqcli.errors import FpqError
from fpqcli.measuring.case_finder import Subject
from fpqcli.measuring.report import StatsReport
from fpqcli.runtime.progress import Stages, silently
from fpqcli.settings.parsing import one_of
from fpqcli.workflows.lint.codes import CODES
from fpqcli.workflows.lint.report import Lint, lint_report
from fpqcli.workflows.request import VERDICT_SUFFIXES, Request, Texts


@dataclass(frozen=True, kw_only=True)
class LintRequest(Request):
    """The options of `fpq lint`."""

    suffixes = VERDICT_SUFFIXES

    reference: str | None = None
    tp: int = 1
    ignore: Texts = ()

    @cached_property
    def lint(self) -> Lint:
        """The settings of the rules."""
        if self.tp < 1:
            raise FpqError(f"tp must be 1 or more, not {self.tp}.")
        words = (word for text in self.ignore for word in text.split(","))
        return Lint(self.tp, [one_of(word, CODES, "--ignore") for word in words])


def run_lint(request: LintRequest, stage: Stages = silently) -> StatsReport:
    """Lints the checkpoint. A missing shard is a finding here, where other commands refuse it."""
    checkpoint = request.open(request.path, request.stored_scale_layout, whole=False)
    original = None if request.reference is None else request.open(request.reference)
    with stage("read", "elements") as progress:
        subject = Subject(checkpoint, request.selection, original)
        return lint_report(subject, request.lint, request.compute, progress)

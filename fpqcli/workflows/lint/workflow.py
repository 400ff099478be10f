"""`fpq lint` opens a checkpoint, runs every rule on it, and lists what they find."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fpqcli.checkpoints.dumps import open_dump
from fpqcli.engines import ENGINES
from fpqcli.errors import FpqError
from fpqcli.judging.whole_model import require_other_reference
from fpqcli.measuring.case_finder import Subject
from fpqcli.measuring.report import StatsReport
from fpqcli.runtime.progress import Stages, silently
from fpqcli.settings.parsing import each_of
from fpqcli.workflows.lint.across_tensors import Lint
from fpqcli.workflows.lint.codes import CODES
from fpqcli.workflows.lint.report import lint_report
from fpqcli.workflows.request import VERDICT_SUFFIXES, Request, Texts


@dataclass(frozen=True, kw_only=True)
class LintRequest(Request):
    """The options of `fpq lint`."""

    options = (
        "path reference dump tp engines ignore tensors exclude stored_scale_layout "
        "output config threads"
    )
    suffixes = VERDICT_SUFFIXES

    reference: str | None = None
    dump: Path | None = None
    tp: int = 1
    ignore: Texts = ()
    engines: Texts = ()

    @cached_property
    def lint(self) -> Lint:
        """The settings of the rules. A flag replaces the configuration's key of its name."""
        configured = self.configuration.lint
        if (tp := configured.tp if self.tp == 1 else self.tp) < 1:
            raise FpqError(f"tp must be 1 or more, not {tp}.")
        ignore = each_of(self.ignore, CODES, "--ignore")
        ignore = ignore or each_of(
            configured.ignore, CODES, f"{self.configuration.path}: lint.ignore"
        )
        engines = each_of(self.engines, ENGINES, "--engine")
        engines = engines or each_of(
            configured.engine, ENGINES, f"{self.configuration.path}: lint.engine"
        )
        dump = None if (folder := self.dump or configured.dump) is None else open_dump(Path(folder))
        self.protect(dump.paths if dump else ())
        return Lint(tp, ignore, engines, dump)


def run_lint(request: LintRequest, stage: Stages = silently) -> StatsReport:
    """Lints the checkpoint. A missing shard is a finding here, where other commands refuse it."""
    checkpoint = request.open(request.path, request.stored_scale_layout, whole=False)
    original = request.open_reference(request.reference, checkpoint)
    require_other_reference(checkpoint, original)
    with stage("read", "elements") as progress:
        subject = Subject(checkpoint, request.selection, original)
        return lint_report(subject, request.lint, request.compute, progress)

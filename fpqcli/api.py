"""The commands as Python functions. Each builds the command's request and runs its workflow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Unpack

from fpq_kernels.internal import BackendError
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.keywords import (
    Choosing,
    Evaluating,
    Formatting,
    Linting,
    Listing,
    Measuring,
    OneOrMore,
    StrPath,
    Watching,
    converted,
)
from fpqcli.render.files.json_report import document_of
from fpqcli.render.files.writers import require_writers, void_verdicts, write_outputs
from fpqcli.render.text import counted, printable
from fpqcli.render.verdicts import not_checked_text, verdict_text
from fpqcli.results.json_text import as_plain
from fpqcli.results.report import SCHEMA_VERSION, CommandReport
from fpqcli.results.verdict import Failure
from fpqcli.runtime.packages import NEEDS_TORCH, lacks_torch
from fpqcli.workflows.check.workflow import CheckRequest, run_check
from fpqcli.workflows.diff.workflow import DiffRequest, run_diff
from fpqcli.workflows.evaluate.request import EvalRequest
from fpqcli.workflows.evaluate.workflow import run_eval
from fpqcli.workflows.inspect import run_inspect
from fpqcli.workflows.lint.workflow import LintRequest, run_lint
from fpqcli.workflows.plan.workflow import PlanRequest, run_plan
from fpqcli.workflows.quantize import QuantizeRequest, run_quantize
from fpqcli.workflows.request import Request
from fpqcli.workflows.size.workflow import SizeRequest, run_size
from fpqcli.workflows.stats import StatsRequest, run_stats

if TYPE_CHECKING:
    from fpqcli.models.watching.watcher import Watcher

_SHOWN_FAILURES = 10


@dataclass(frozen=True, repr=False)
class Report:
    """What a command found. It is true if it passed, so `assert check(...)` can fail."""

    #: Always true for a command that has no verdict.
    passed: bool
    #: Rows, with the keys that they have in JSON.
    tensors: list[dict[str, Any]]
    totals: list[dict[str, Any]]
    findings: list[Finding]
    failures: list[Failure]
    #: All that `--json` prints.
    document: dict[str, Any]
    _summary: str = field(default="", compare=False)

    @property
    def models(self) -> list[dict[str, Any]]:
        """The rows of `evaluate`, one for each variant. Other functions have none."""
        return list(self.document.get("models", ()))

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<{self._summary}>"

    def __str__(self) -> str:
        shown = self.failures[:_SHOWN_FAILURES]
        lines = [line for f in shown for line in (str(f), f.command and f"  {f.command}") if line]
        if more := len(self.failures) - len(shown):
            lines.append(f"... and {more:,} more")
        lines += filter(None, [not_checked_text(self.document.get("not_checked", ()))])
        return "\n".join(map(printable, [self._summary, *lines]))


def inspect(path: StrPath | None = None, **options: Unpack[Listing]) -> Report:
    """Lists a checkpoint's tensors, formats and bytes from its headers, as `fpq inspect` does."""
    return _run(run_inspect, Request, converted("inspect", Listing, locals()))


def stats(path: StrPath | None = None, **options: Unpack[Measuring]) -> Report:
    """Measures scales and errors, as `fpq stats` does."""
    return _run(run_stats, StatsRequest, converted("stats", Measuring, locals()))


def size(
    path: StrPath | None = None,
    *,
    shapes: OneOrMore = (),
    tp: int = 1,
    tp_axis: str | None = None,
    collective: str | None = None,
    world_size: int | None = None,
    time: str | float | None = None,
    **options: Unpack[Listing],
) -> Report:
    """Gives the padding-aware sizes of a checkpoint or of bare shapes, as `fpq size` does."""
    return _run(run_size, SizeRequest, converted("size", Listing, locals()))


def check(
    path: StrPath | None = None,
    *,
    min: Mapping[str, float] | None = None,
    max: Mapping[str, float] | None = None,
    baseline: StrPath | None = None,
    tolerance_db: float | None = None,
    update_baseline: bool = False,
    **options: Unpack[Measuring],
) -> Report:
    """Holds a checkpoint to limits and a baseline, as `fpq check` does. It needs one of them."""
    return _run(run_check, CheckRequest, converted("check", Measuring, locals()))


def lint(
    path: StrPath | None = None,
    *,
    tp: int = 1,
    ignore: OneOrMore = (),
    engines: OneOrMore = (),
    dump: StrPath | None = None,
    **options: Unpack[Linting],
) -> Report:
    """Names the faults in a quantized checkpoint, as `fpq lint` does."""
    return _run(run_lint, LintRequest, converted("lint", Linting, locals()))


def diff(
    a: StrPath,
    b: StrPath,
    *,
    formats: OneOrMore = (),
    seed: int = 0,
    stored_scale_layout: str | None = None,
    output: StrPath | Sequence[StrPath] = (),
    threads: int | None = None,
    **options: Unpack[Choosing],
) -> Report:
    """Compares two checkpoints or dumps tensor by tensor, as `fpq diff` does."""
    return _run(run_diff, DiffRequest, converted("diff", Choosing, locals()))


def plan(
    path: StrPath | None = None,
    *,
    dump: StrPath | None = None,
    bits: float | None = None,
    size: str | int | None = None,
    weight_only: bool = False,
    method: str | None = None,
    engines: OneOrMore = (),
    output: StrPath | Sequence[StrPath] = (),
    threads: int | None = None,
    **options: Unpack[Formatting],
) -> Report:
    """Chooses each layer's format within a budget of `bits` or `size`, as `fpq plan` does."""
    return _run(run_plan, PlanRequest, converted("plan", Formatting, locals()))


def quantize(
    path: StrPath | None = None,
    *,
    output: StrPath,
    dump: StrPath | None = None,
    method: str | None = None,
    weight_only: bool = False,
    engines: OneOrMore = (),
    calibrate: StrPath | None = None,
    steps: int | None = None,
    length: int | None = None,
    kv_cache: str | None = None,
    device: str | None = None,
    requantize: bool = False,
    force: bool = False,
    threads: int | None = None,
    **options: Unpack[Formatting],
) -> Report:
    """Writes a compressed-tensors checkpoint to the folder `output`, as `fpq quantize` does."""
    fields = converted("quantize", Formatting, locals())
    if len(folders := fields.pop("output", ())) != 1:
        raise FpqError(f"quantize: output must be one folder, not {output!r}.")
    return _run(run_quantize, QuantizeRequest, fields | {"folder": folders[0]})


def evaluate(
    path: StrPath | None = None,
    *,
    text: StrPath | Sequence[StrPath] = (),
    tokens: StrPath | None = None,
    reference: StrPath | None = None,
    min: Mapping[str, float] | None = None,
    max: Mapping[str, float] | None = None,
    **options: Unpack[Evaluating],
) -> Report:
    """Says how much worse a language model's quantized variants are, as `fpq eval` does."""
    fields = converted("evaluate", Evaluating, locals())
    texts = fields.pop("text", ())
    return _run(run_eval, EvalRequest, fields | {"texts": texts})


def watch(
    model: Any,
    path: StrPath,
    *,
    optimizer: Any = None,
    start_step: int = 0,
    **options: Unpack[Watching],
) -> "Watcher":
    """Measures a model's linear layers while it trains inside a `with` block, and logs to `path`.

    A step is one of `optimizer`, or without it a call of `model`. One step in `every` is watched.
    docs/watch.md describes the other keywords, and `fpq stats PATH` reads the log.
    """
    from fpqcli.workflows.watch import WatchRequest, make_watcher

    given = {"path": path, "start_step": start_step, "options": options}
    return make_watcher(WatchRequest(**converted("watch", Watching, given)), model, optimizer)


def _run(
    workflow: Callable[[Any], CommandReport], kind: type[Request], fields: dict[str, Any]
) -> Report:
    """Raises FpqError wherever the command would exit with 2 and name the cause."""
    void_verdicts(fields.get("output", ()), workflow.__name__.removeprefix("run_"))
    require_writers(request := kind(**fields))
    try:
        report = workflow(request)
    except BackendError as error:
        raise FpqError(str(error)) from error
    except ImportError as error:
        if lacks_torch(error):
            raise FpqError(NEEDS_TORCH) from error
        raise
    write_outputs(report, request, None)
    head = {"schema_version": SCHEMA_VERSION, "command": report.command}
    document = as_plain(head | document_of(report))
    outcome = verdict_text(report) if report.verdict else counted(len(report.rows), "row")
    return Report(
        document.get("passed", True),
        document["tensors"],
        document["totals"],
        list(report.findings),
        list(report.failures),
        document,
        printable(f"fpq {report.command} {report.source}: {outcome}"),
    )

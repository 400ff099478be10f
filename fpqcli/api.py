"""The commands as Python functions. Each builds the command's request and runs its workflow."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from fpq_kernels.internal import BackendError
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.render.files.json_report import document_of
from fpqcli.render.files.writers import require_writers, void_verdicts, write_outputs
from fpqcli.render.text import counted, printable
from fpqcli.render.verdicts import not_checked_text, verdict_text
from fpqcli.results.json_text import as_plain
from fpqcli.results.report import SCHEMA_VERSION, CommandReport
from fpqcli.results.verdict import Failure
from fpqcli.runtime.packages import NEEDS_TORCH, lacks_torch
from fpqcli.runtime.paths import expanded
from fpqcli.settings.recipes import Recipe
from fpqcli.workflows.check.workflow import CheckRequest, run_check
from fpqcli.workflows.diff.workflow import DiffRequest, run_diff
from fpqcli.workflows.evaluate.request import EvalRequest
from fpqcli.workflows.evaluate.workflow import run_eval
from fpqcli.workflows.from_python import request_from, with_keywords
from fpqcli.workflows.inspect import run_inspect
from fpqcli.workflows.lint.workflow import LintRequest, run_lint
from fpqcli.workflows.plan.workflow import PlanRequest, run_plan
from fpqcli.workflows.quantize import QuantizeRequest, run_quantize
from fpqcli.workflows.recipes.request import CompareRequest, EmulateRequest
from fpqcli.workflows.request import Request
from fpqcli.workflows.size.workflow import SizeRequest, run_size
from fpqcli.workflows.stats import StatsRequest, run_stats
from fpqcli.workflows.watch.request import WatchRequest

if TYPE_CHECKING:
    from fpqcli.models.emulating.emulation import Emulation
    from fpqcli.models.watching.watcher import Watcher

StrPath = str | os.PathLike[str]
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
    _not_checked: str = field(default="", compare=False)

    @property
    def models(self) -> list[dict[str, Any]]:
        """The rows of `evaluate`, one for each variant. Other functions have none."""
        return list(self.document.get("models", ()))

    @property
    def recipes(self) -> list[dict[str, Any]]:
        """The rows of `compare_recipes`, one for each recipe."""
        return list(self.document.get("recipes", ()))

    @property
    def layers(self) -> list[dict[str, Any]]:
        """The rows of `evaluate` or `compare_recipes` for each layer."""
        return list(self.document.get("layers", ()))

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<{self._summary}>"

    def __str__(self) -> str:
        shown = self.failures[:_SHOWN_FAILURES]
        lines = [line for f in shown for line in (str(f), f.command and f"  {f.command}") if line]
        if more := len(self.failures) - len(shown):
            lines.append(f"... and {more:,} more")
        return "\n".join(map(printable, filter(None, [self._summary, *lines, self._not_checked])))


@with_keywords(Request)
def inspect(path: StrPath | None = None, **options: Any) -> Report:
    """Lists a checkpoint's tensors, formats and bytes from its headers, as `fpq inspect` does."""
    return _run("inspect", run_inspect, Request, dict(options, path=path))


@with_keywords(StatsRequest)
def stats(path: StrPath | None = None, **options: Any) -> Report:
    """Measures scales and errors, as `fpq stats` does."""
    return _run("stats", run_stats, StatsRequest, dict(options, path=path))


@with_keywords(SizeRequest)
def size(path: StrPath | None = None, **options: Any) -> Report:
    """Gives the padding-aware sizes of a checkpoint or of bare shapes, as `fpq size` does."""
    return _run("size", run_size, SizeRequest, dict(options, path=path))


@with_keywords(CheckRequest)
def check(path: StrPath | None = None, **options: Any) -> Report:
    """Holds a checkpoint to limits and a baseline, as `fpq check` does. It needs one of them."""
    return _run("check", run_check, CheckRequest, dict(options, path=path), needs_limit=True)


@with_keywords(LintRequest)
def lint(path: StrPath | None = None, **options: Any) -> Report:
    """Names the faults in a quantized checkpoint, as `fpq lint` does."""
    return _run("lint", run_lint, LintRequest, dict(options, path=path))


@with_keywords(DiffRequest)
def diff(a: StrPath, b: StrPath, **options: Any) -> Report:
    """Compares two checkpoints or dumps tensor by tensor, as `fpq diff` does."""
    return _run("diff", run_diff, DiffRequest, dict(options, a=a, b=b))


@with_keywords(PlanRequest)
def plan(path: StrPath | None = None, **options: Any) -> Report:
    """Chooses each layer's format within a budget of `bits` or `size`, as `fpq plan` does."""
    return _run("plan", run_plan, PlanRequest, dict(options, path=path))


@with_keywords(QuantizeRequest)
def quantize(path: StrPath | None = None, *, output: StrPath, **options: Any) -> Report:
    """Writes a compressed-tensors checkpoint to the folder `output`, as `fpq quantize` does."""
    return _run("quantize", run_quantize, QuantizeRequest, dict(options, path=path, output=output))


@with_keywords(EvalRequest)
def evaluate(path: StrPath | Sequence[StrPath] | None = None, **options: Any) -> Report:
    """Says how much worse a language model's quantized variants are, as `fpq eval` does.

    `path` may be a list of several checkpoints of one original.
    """
    if isinstance(path, list | tuple) and path:
        path, *options["others"] = path
    return _run("evaluate", run_eval, EvalRequest, dict(options, path=path))


@with_keywords(WatchRequest)
def watch(model: Any, path: StrPath, *, optimizer: Any = None, **options: Any) -> "Watcher":
    """Measures a model's linear layers while it trains inside a `with` block, and logs to `path`.

    `model` may be a list of pipeline stages. A step is one of `optimizer`, or what `Watcher.step`
    ends, or else a call of `model`. One step in `every` is watched.
    docs/watch.md describes the other keywords, and `fpq stats PATH` reads the log.
    """
    from fpqcli.workflows.watch.workflow import make_watcher  # It imports torch.

    request = request_from(WatchRequest, "watch", dict(options, path=path))
    return make_watcher(request, model, optimizer)


@with_keywords(EmulateRequest)
def emulate(model: Any, format: str | Recipe | None = None, **options: Any) -> "Emulation":
    """Makes a model's linear layers multiply quantized operands inside a `with` block.

    `format` is a format, a `Recipe` or the name of one. docs/emulate.md describes the keywords.
    """
    from fpqcli.workflows.recipes.workflow import make_emulation  # It imports torch.

    if format is not None:
        options["formats"] = format
    return make_emulation(request_from(EmulateRequest, "emulate", options), model)


@with_keywords(CompareRequest)
def compare_recipes(
    model: Any, loss_of: Callable[[Any], Any], batches: Iterable[Any], **options: Any
) -> Report:
    """Runs each batch exactly and under each of `formats`, and compares losses and gradients.

    `loss_of(batch)` returns a scalar. No weight, gradient or random state is changed.
    """
    from fpqcli.workflows.recipes.workflow import run_comparison  # It imports torch.

    workflow = partial(run_comparison, model=model, loss_of=loss_of, batches=batches)
    return _run("compare_recipes", workflow, CompareRequest, options)


def _run(
    function: str,
    workflow: Callable[[Any], CommandReport],
    kind: type[Request],
    keywords: dict[str, Any],
    **given: Any,
) -> Report:
    """Raises FpqError wherever the command would exit with 2 and name the cause."""
    outputs = keywords.get("output")
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    void_verdicts([expanded(p) for p in outputs if isinstance(p, str | os.PathLike)], function)
    require_writers(request := request_from(kind, function, keywords, **given))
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
        not_checked_text(report),
    )

"""Holds each variant's figures to limits and to a baseline, as `fpq check` holds a tensor's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, TypedDict

from msgspec import Meta

from fpqcli.errors import FileError
from fpqcli.findings import Finding
from fpqcli.judging.baseline_file import read_rows, replacing_rows
from fpqcli.judging.model_limits import broken_limits, require_limits_apply
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import ON_BLACKWELL, SERVED, Row
from fpqcli.results.verdict import Failure
from fpqcli.settings.rules import LimitKey

DEFAULT_TOLERANCE_PCT = 5.0
#: A KL divergence this small is the rounding of fp32, which differs between machines.
_ROUNDING_KL = 1e-6


class _BaselineRow(TypedDict):
    variant: str
    weight_only: bool
    tokens: int
    tokens_sha256: str
    kl_mean: Annotated[float, Meta(ge=0, lt=1e30)]


#: By a variant's name, and whether it is weight-only.
QualityBaseline = dict[tuple[str, bool], Row]


@dataclass(frozen=True)
class QualityGate:
    """What the variants are judged by."""

    limits: Mapping[LimitKey, float]
    path: Path | None = None
    baseline: QualityBaseline = field(default_factory=dict)
    tolerance_pct: float = DEFAULT_TOLERANCE_PCT
    updating: bool = False

    def require_fit(self, variants: Sequence[str], digest: str) -> None:
        """Raises, before any model runs, if a limit or the baseline could not be applied."""
        require_limits_apply(self.limits, variants)
        for row in () if self.updating else self.baseline.values():
            if row["tokens_sha256"] != digest:
                problem = f"it was made on other tokens ({row['tokens']:,} of them)"
                advice = "Pass the same text, --steps and --length, or run with --update-baseline."
                raise FileError(self.path, f"{problem}. {advice}")


def load_quality_baseline(path: Path, updating: bool) -> QualityBaseline:
    """Reads the baseline of `fpq eval`."""
    return {_key(row): row for row in map(dict, read_rows(path, "eval", _BaselineRow, updating))}


def apply_gate(report: CommandReport, gate: QualityGate, not_checked: Sequence[str]) -> None:
    """Adds a verdict if there is a limit or a baseline, or a finding is an error."""
    is_gate, digest = bool(gate.limits or gate.path), report.extra["text"]["sha256"]
    fatal = ("input-range", "engine-differs", "checkpoint-differs") if is_gate else ()
    # Most users of a GGUF file never run it so, and it is held only to limits that name it.
    asides = [row["variant"] for row in report.rows if row["variant"].endswith(ON_BLACKWELL)]
    named = {key: bound for key, bound in gate.limits.items() if key.format in asides}
    unlimited = (name for name in asides if all(key.format != name for key in named))
    not_checked = [*not_checked, *(f"{name}, which no limit names" for name in unlimited)]
    faults = [f for f in report.findings if f.severity == "error" or f.code in fatal]
    failures = [Failure(code=f.code, name=f.name, message=f.message) for f in faults]
    for row in report.rows:
        limits = named if row["variant"] in asides else gate.limits
        if row["variant"] == SERVED:  # It lacks what a server cannot tell.
            limits = {
                k: bound for k, bound in limits.items() if k.format or row[k.metric] is not None
            }
        failures += broken_limits(row, limits, "kl_mean")
    if gate.path and not gate.updating:
        failures += _drift(report, gate)
    elif gate.path:
        if not failures:
            _update(gate.path, _on_the_text(report), digest)
        outcome = "was not written, since the gate failed" if failures else "was written"
        note = Finding(
            "baseline-update", "warning" if failures else "info", None, f"{gate.path} {outcome}."
        )
        report.findings.append(note)
    if is_gate or failures:
        for row in report.rows:
            row["passed"] = all(failure.name != row["variant"] for failure in failures)
        report.findings = [finding for finding in report.findings if finding not in faults]
        report.conclude(failures, not_checked)


def _on_the_text(report: CommandReport) -> list[Row]:
    """The rows that a baseline holds. A server writes other tokens each time."""
    return [row for row in report.rows if row["variant"] != SERVED]


def _key(row: Row) -> tuple[str, bool]:
    return row["variant"], row["weight_only"]


def _drift(report: CommandReport, gate: QualityGate) -> Iterator[Failure]:
    rows = {_key(row): row for row in _on_the_text(report)}
    for name, weight_only in (key for key in gate.baseline if key not in rows):
        how = "weight-only" if weight_only else "with quantized inputs"
        yield Failure(
            code="baseline-missing",
            name=name,
            message=f"the baseline has it {how}, but that was not run.",
        )
    for key, row in rows.items():
        was, now = gate.baseline.get(key, {}).get("kl_mean"), row["kl_mean"]
        row["baseline_kl_mean"] = was
        if was is None:
            message = "it is not in the baseline. --update-baseline adds it."
            report.findings.append(Finding("baseline-new", "warning", key[0], message))
        elif now is not None and now > (
            most := was * (1 + gate.tolerance_pct / 100) + _ROUNDING_KL
        ):
            message = (
                f"kl_mean rose from {was:.5g} to {now:.5g}, by more than {gate.tolerance_pct:g}%."
            )
            figures = {"limit": most, "baseline": was, "value": now}
            yield Failure(
                code="baseline-fell", name=key[0], metric="kl_mean", message=message, **figures
            )


def _update(path: Path, rows: Sequence[Row], digest: str) -> None:
    """The new baseline has just the variants that were run, since it fails any that is missing."""
    kept = (
        {key: row[key] for key in ("variant", "weight_only", "tokens")}
        | {"tokens_sha256": digest, "kl_mean": float(f"{row['kl_mean']:.7g}")}
        for row in rows
    )
    with replacing_rows(path, "eval") as new:
        load_quality_baseline(path, True)  # Nothing but a baseline is ever replaced.
        new += kept

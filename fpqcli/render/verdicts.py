"""What the terminal, Markdown and JUnit views of a gate or a lint share."""

from fpqcli.measuring.report import StatsReport
from fpqcli.render.text import counted
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import tensor_name


def verdict_text(report: CommandReport) -> str:
    """The last line of `check` or `lint`, such as "FAILED: 2 of 28 tensors."."""
    names = set(map(tensor_name, report.rows))
    errors = [finding for finding in report.findings if finding.severity == "error"]
    if report.command == "diff" and not errors:
        recipes = " or ".join(report.extra["recipes"])
        return (
            f"PASSED: the bytes are those of {recipes}."
            if recipes
            else "PASSED: they are the same."
        )
    noun = "variant" if report.command == "eval" else "tensor"
    if not errors:
        unlimited = any(finding.code == "no-limits" for finding in report.findings)
        return f"PASSED: {counted(len(names), noun)}.{' NaN and Inf only.' * unlimited}"
    if report.command == "lint":
        return f"FAILED: {counted(len(errors), 'error')}."
    failing = {finding.name for finding in errors}
    return f"FAILED: {len(failing):,} of {counted(len(names | failing), noun)}."


def baseline_advice(report: CommandReport) -> str:
    """How to accept a change, if the baseline is why the gate failed, or else ""."""
    drifted = any(f.severity == "error" and f.code.startswith("baseline") for f in report.findings)
    return "If the change is intended, run with --update-baseline." * drifted


def gate_metrics(report: StatsReport) -> list[str]:
    """The columns that were asked for, or else those that are limited and two more."""
    usual = ["sqnr_db" if report.totals[0]["mse"] is not None else "amax", "nonfinite"]
    return list(report.wanted.metrics or dict.fromkeys([*report.wanted.also, *usual]))

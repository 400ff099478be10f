"""What the terminal, Markdown and JUnit views of a gate or a lint share."""

from fpqcli.measuring.report import StatsReport
from fpqcli.render.screen import Screen
from fpqcli.render.text import counted
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import tensor_name
from fpqcli.settings.rules import SETTING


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
    noun = row_noun(report)
    if not errors:
        unlimited = any(finding.code == "no-limits" for finding in report.findings)
        return f"PASSED: {counted(len(names), noun)}.{' NaN and Inf only.' * unlimited}"
    if report.command == "lint":
        return f"FAILED: {counted(len(errors), 'error')}."
    failing = {finding.name for finding in errors}
    settings = {name for name in failing if name and name.startswith(SETTING)}
    failing -= settings
    parts = [f"{len(failing):,} of {counted(len(names | failing), noun)}"] * bool(failing)
    return f"FAILED: {', and '.join(parts + [counted(len(settings), 'setting')] * bool(settings))}."


def not_checked_text(report: CommandReport) -> str:
    """One sentence that lists what a verdict does not cover, or "" if it covers everything."""
    phrases = report.verdict.not_checked if report.verdict else ()
    return f"Not checked: {'; '.join(phrases)}." if phrases else ""


def show_verdict(screen: Screen, report: CommandReport) -> None:
    """Ends a gate's screen with what it did not check, and then its verdict."""
    assert report.verdict is not None
    screen.paragraph(not_checked_text(report), indent="  ")
    screen.paragraph(baseline_advice(report))
    screen.line(verdict_text(report), "bold green" if report.verdict.passed else "bold red")


def show_failures(screen: Screen, report: CommandReport) -> None:
    """Ends the screen of `fpq eval` with every failure and the verdict, if it has one."""
    if report.verdict:
        screen.line()
        for failure in report.failures:
            screen.paragraph(str(failure), "red", "  ")
        show_verdict(screen, report)


def row_noun(report: CommandReport) -> str:
    """What each of a report's rows is about."""
    return {"models": "variant", "recipes": "recipe"}.get(report.rows_key, "tensor")


def verdict_height(screen: Screen, report: CommandReport) -> int:
    """The lines that `show_verdict` takes to say what was not checked."""
    text = not_checked_text(report)
    return len(screen.wrapped(text, "  ")) if text else 0


def baseline_advice(report: CommandReport) -> str:
    """How to accept a change, if the baseline is why the gate failed, or else ""."""
    drifted = any(f.severity == "error" and f.code.startswith("baseline") for f in report.findings)
    return "If the change is intended, run with --update-baseline." * drifted


def gate_metrics(report: StatsReport) -> list[str]:
    """The columns that were asked for, or else those that are limited and two more."""
    usual = ["sqnr_db" if report.totals[0]["mse"] is not None else "amax", "nonfinite"]
    return list(report.wanted.metrics or dict.fromkeys([*report.wanted.also, *usual]))

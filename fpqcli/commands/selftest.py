"""`fpq selftest`."""

from dataclasses import asdict

import typer

from fpqcli.commands import options as o
from fpqcli.commands.running import GATE_FAILED, compute, guarded, standard_output
from fpqcli.render.files.json_report import write_document
from fpqcli.render.terminal.selftest import show_environment, show_outcome
from fpqcli.workflows.selftest import environment, run_checks


@guarded
def selftest(device: o.Device = "auto", as_json: o.Json = False, debug: o.Debug = False) -> None:
    """Check this machine's kernels, for a bug report."""
    checks = run_checks(compute(device, None, None))
    facts, outcomes = environment(), []
    with standard_output() as screen:
        if not as_json:
            show_environment(screen, facts)
        for outcome in checks:
            outcomes.append(outcome)
            if not as_json:
                show_outcome(screen, outcome)
        passed = not any(outcome.problems for outcome in outcomes)
        if as_json:
            document = {"environment": facts, "checks": map(asdict, outcomes), "passed": passed}
            write_document(screen.stream, "selftest", document)
        else:
            screen.line("PASSED" if passed else "FAILED", "bold green" if passed else "bold red")
    if any(outcome.problems for outcome in outcomes):
        raise typer.Exit(GATE_FAILED)

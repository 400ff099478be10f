"""`fpq selftest`."""

from dataclasses import asdict

import typer

from fpqcli.commands.running import Display, command, standard_output
from fpqcli.render.terminal.selftest import show_environment, show_outcome
from fpqcli.results.json_text import write_document
from fpqcli.results.verdict import GATE_FAILED
from fpqcli.workflows.request import parse_compute
from fpqcli.workflows.selftest import SelftestRequest, environment, run_checks


@command(SelftestRequest, "as_json")
def selftest(request: SelftestRequest, display: Display) -> None:
    """Check this machine's kernels, for a bug report."""
    checks, as_json = run_checks(parse_compute(request.device)), display.as_json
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

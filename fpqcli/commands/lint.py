"""`fpq lint`."""

import sys
from collections.abc import Sequence
from typing import Annotated

from fpqcli.commands import options as o
from fpqcli.commands.running import compute, guarded, set_up
from fpqcli.render.files.writers import VERDICTS, Outputs
from fpqcli.render.terminal.lint import show_lint
from fpqcli.render.terminal.progress import ProgressBar
from fpqcli.settings.parsing import one_of
from fpqcli.workflows.lint.codes import CODES
from fpqcli.workflows.lint.report import Lint, lint_report

Degree = Annotated[
    int, o.option("--tp", metavar="N", min=1, help="Check N tensor-parallel shards too.")
]
Ignore = Annotated[
    list[str] | None,
    o.option("--ignore", metavar="CODE", help="Findings to drop. Repeated or comma-separated."),
]


@guarded
def lint(
    path: o.Location = None,
    reference: o.Reference = None,
    degree: Degree = 1,
    ignore: Ignore = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    scale_layout: o.StoredScaleLayout = None,
    everything: o.Everything = False,
    as_json: o.Json = False,
    output: o.VerdictOutput = None,
    config: o.ConfigFile = None,
    threads: o.Threads = None,
    debug: o.Debug = False,
) -> None:
    """Name the faults in a quantized checkpoint: exit 1 on an error."""
    wanted = Lint(degree, ignored_codes(ignore or ()))
    where = compute("cpu", None, threads)
    setup = set_up(config, include, exclude, Outputs(output or (), writers=VERDICTS))
    request = setup.request(path, reference, scale_layout, trust_index=False)
    with ProgressBar(sys.stderr, "read") as progress:
        report = lint_report(request, wanted, where, progress)
    setup.finish(report, as_json, everything, lambda s, _: show_lint(s, report, everything))


def ignored_codes(texts: Sequence[str]) -> list[str]:
    return [one_of(word, CODES, "--ignore") for text in texts for word in text.split(",")]

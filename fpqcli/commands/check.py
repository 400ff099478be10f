"""`fpq check`."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from fpqcli.analysis.gate import apply_limits, limited_metrics
from fpqcli.analysis.rules import LimitKey, parse_limit
from fpqcli.analysis.stats import Wanted, stats_report
from fpqcli.commands import options as o
from fpqcli.commands.running import GATE_FAILED, chosen_metrics, compute, guarded, set_up, sort_key
from fpqcli.errors import FileError, FpqError
from fpqcli.render.check_view import show_check
from fpqcli.render.files import Outputs
from fpqcli.render.progress import Progress

Minimums = Annotated[
    list[str] | None,
    o.option("--min", metavar="KEY=VALUE", help="Fail a row below this. Repeatable."),
]
Maximums = Annotated[
    list[str] | None,
    o.option("--max", metavar="KEY=VALUE", help="Fail a row above this. Repeatable."),
]


@guarded
def check(
    path: o.Location = None,
    minimums: Minimums = None,
    maximums: Maximums = None,
    formats: o.Formats = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    rules: o.Rules = None,
    orientation: o.Orientation = None,
    metrics: o.Metrics = None,
    sort: o.Sort = None,
    amax: o.Amax = None,
    seed: o.Seed = 0,
    reference: o.Reference = None,
    requantize: o.Requantize = False,
    scale_layout: o.StoredScaleLayout = None,
    everything: o.Everything = False,
    as_json: o.Json = False,
    output: o.Output = None,
    config: o.ConfigFile = None,
    device: o.Device = "auto",
    backend: o.BackendName = None,
    threads: o.Threads = None,
    debug: o.Debug = False,
) -> None:
    """Gate CI: exit 1 on a broken limit, NaN or Inf."""
    limits = [*_limits("min", minimums), *_limits("max", maximums)]
    where = compute(device, backend, threads)
    setup = set_up(
        config, include, exclude, Outputs(output or ()), formats, rules, orientation, limits
    )
    if setup.config.baseline:
        # Passing without the comparison that was asked for would be a wrong answer.
        raise FileError(setup.config.path, "this version checks limits only. Remove `baseline`.")
    limited = limited_metrics(setup.selection)
    wanted = Wanted(chosen_metrics(metrics), limited, sort_key(sort), skipped_nonfinite=True)
    request = setup.request(path, reference, scale_layout, requantize, amax, seed)
    with Progress(sys.stderr) as progress:
        report = stats_report(request, where, wanted, progress)
    apply_limits(report, setup.selection)
    setup.finish(
        report, as_json, everything, lambda s, n: show_check(s, report, limited, everything, n)
    )
    if not report.extra["passed"]:
        raise typer.Exit(GATE_FAILED)


def _limits(side: str, texts: list[str] | None) -> Iterator[tuple[LimitKey, float]]:
    for text in (part for listed in texts or () for part in listed.split(",")):
        metric, equals, bound = text.partition("=")
        if not equals:
            raise FpqError(f"--{side} {text!r}: write KEY=VALUE, as in sqnr_db=20.")
        yield parse_limit(side, metric, bound, f"--{side}")

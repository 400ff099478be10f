"""`fpq inspect`."""

from fpqcli.commands import options as o
from fpqcli.commands.running import guarded, set_up
from fpqcli.render.files.writers import Outputs
from fpqcli.render.terminal.size import show_inspect
from fpqcli.results.metrics import SIZES
from fpqcli.runtime.process import long_lived
from fpqcli.settings.parsing import sort_key
from fpqcli.workflows.inspect import inspect_report


@guarded
def inspect(
    path: o.Location = None,
    formats: o.Formats = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    rules: o.Rules = None,
    orientation: o.Orientation = None,
    sort: o.Sort = None,
    everything: o.Everything = False,
    as_json: o.Json = False,
    output: o.Output = None,
    config: o.ConfigFile = None,
    debug: o.Debug = False,
) -> None:
    """List a checkpoint's tensors, formats and bytes. Reads headers only."""
    key = sort_key(sort, [metric.name for metric in SIZES])
    setup = set_up(config, include, exclude, Outputs(output or ()), formats, rules, orientation)
    checkpoint = setup.open(path)
    with long_lived():
        report = inspect_report(checkpoint, setup.selection, key)
    setup.finish(report, as_json, everything, lambda s, n: show_inspect(s, report, everything, n))

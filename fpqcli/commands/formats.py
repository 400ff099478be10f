"""`fpq formats`."""

from fpqcli.commands import options as o
from fpqcli.commands.running import guarded, standard_output
from fpqcli.render.files.json_report import write_document
from fpqcli.render.terminal.formats import show_formats
from fpqcli.workflows.formats import format_catalogue


@guarded
def formats(as_json: o.Json = False, debug: o.Debug = False) -> None:
    """List the formats and their options, with bits per element."""
    rows = format_catalogue()
    with standard_output() as screen:
        if as_json:
            write_document(screen.stream, "formats", {"formats": iter(rows)})
        else:
            show_formats(screen, rows)

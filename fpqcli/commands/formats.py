"""`fpq formats`."""

from dataclasses import dataclass

from fpqcli.commands.running import Display, command, standard_output
from fpqcli.render.terminal.formats import show_formats
from fpqcli.results.format_rows import format_catalogue
from fpqcli.results.json_text import write_document


@dataclass(frozen=True)
class FormatsRequest:
    """`fpq formats` has no options but those about display."""

    options = ""


@command(FormatsRequest, "as_json")
def formats(request: FormatsRequest, display: Display) -> None:
    """List the formats and their options, with bits per element."""
    rows = format_catalogue()
    with standard_output() as screen:
        if display.as_json:
            write_document(screen.stream, "formats", {"formats": iter(rows)})
        else:
            show_formats(screen, rows)

"""Chosen blocks on the terminal: a line each, or element by element."""

from collections.abc import Iterable
from itertools import chain, islice

from fpqcli.render.screen import Screen
from fpqcli.render.text import case_label, number
from fpqcli.results.block_rows import block_rows
from fpqcli.results.blocks import BlockBatch
from fpqcli.results.rows import Row

_MAX_DETAILED = 32
_MAX_LISTED = 10
_MAX_ELEMENTS = 256
_PAGE = 1000


def show_blocks(
    screen: Screen, batches: Iterable[BlockBatch], count: int, one_tensor: bool, everything: bool
) -> None:
    """Shows a few blocks element by element, or else lists them and shows the first."""
    rows = (row for batch in batches for row in block_rows(batch))
    if count == 1 or (one_tensor and (everything or count <= _MAX_DETAILED)):
        for row in rows:
            _show_elements(screen, row, everything)
        return
    first = next(rows)
    listed = islice(chain([first], rows), None if everything else _MAX_LISTED)
    while page := [_summary(row) for row in islice(listed, _PAGE)]:
        screen.line()
        headings = ["tensor", "format", "block", "scale", "MSE", "amax", "rows", "cols"]
        screen.table([headings], page, left=2, whole_names=everything)
    if count > _MAX_LISTED and not everything:
        screen.line(f"... and {count - _MAX_LISTED:,} more: use --all or --dump-blocks FILE", "dim")
    _show_elements(screen, first, everything)


def _summary(row: Row) -> list[str]:
    figures = [number(row[key]) for key in ("scale_inv", "mse", "amax")]
    return [row["name"], case_label(row), str(row["index"]), *figures, *_spans(row)]


def _spans(row: Row) -> list[str]:
    return [f"{start}:{stop}" for start, stop in (row["rows"], row["cols"])]


def _show_elements(screen: Screen, row: Row, everything: bool) -> None:
    screen.line()
    screen.title(row["name"], f"{case_label(row)} block {row['index']} [{', '.join(_spans(row))}]")
    code = "" if row["scale_code"] is None else f" (byte 0x{row['scale_code']:02x})"
    error = "" if row["mse"] is None else f", MSE {number(row['mse'])}"
    screen.line(f"scale {number(row['scale_inv'], 6)}{code}, amax {number(row['amax'], 6)}{error}")

    (top, bottom), (left, right) = row["rows"], row["cols"]
    count = len(row["codes"]) if everything else min(len(row["codes"]), _MAX_ELEMENTS)
    digits = 1 if row["format"].startswith(("nvfp4", "mxfp4")) else 2
    axis = "col" if bottom - top == 1 else "row" if right - left == 1 else "row,col"
    lines = []
    for n in range(count):
        r, c = top + n // (right - left), left + n % (right - left)
        place = {"col": f"{c}", "row": f"{r}", "row,col": f"{r},{c}"}[axis]
        value = number(row["values"][n], 4) if row["values"] else "-"
        lines.append(
            [place, value, f"0x{row['codes'][n]:0{digits}x}", number(row["dequantized"][n], 4)]
        )
    headings = [axis, "value", "code", "decoded"]
    # Two columns of elements, where they fit.
    if (
        count > 8
        and 2 * sum(2 + max(map(len, c)) for c in zip(headings, *lines, strict=True))
        < screen.width - 1
    ):
        half = (count + 1) // 2
        lines += [[""] * 4] * (count % 2)
        lines = [[*a, "|", *b] for a, b in zip(lines[:half], lines[half:], strict=True)]
        headings = [*headings, "|", *headings]
    screen.table([headings], lines, left=0, drop=False)
    if count < len(row["codes"]):
        screen.line(
            f"... and {len(row['codes']) - count:,} more: use --all or --dump-blocks FILE", "dim"
        )

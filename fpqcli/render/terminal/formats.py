"""`fpq formats` on the terminal."""

from collections.abc import Sequence

from fpqcli.render.screen import Screen
from fpqcli.results.rows import Row


def show_formats(screen: Screen, rows: Sequence[Row]) -> None:
    """Lists each format, with its options indented below it."""
    labels = [f"{'  ' * (':' in row['format'])}{row['format']}" for row in rows]
    width = max(map(len, labels))
    screen.line(f"{'format':<{width}}  bits", "bold")
    for label, row in zip(labels, rows, strict=True):
        screen.line(f"{label:<{width}}  {row['bits_per_element']:.2f}  {row['meaning']}")
    screen.line()
    screen.paragraph(
        "Options combine, as in nvfp4:2d:sr. Bits include block scales but not padding. "
        "`fpq size` also takes plain dtypes, such as bfloat16, int4 and float4_e2m1fn.",
        "dim",
    )

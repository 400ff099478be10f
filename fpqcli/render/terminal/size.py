"""`fpq size` and `fpq inspect` on the terminal."""

from collections.abc import Sequence

from fpqcli.checkpoints.numbering import folded
from fpqcli.render.notes import show_skipped, skipped_summary
from fpqcli.render.screen import SCREEN_LINES, Screen
from fpqcli.render.text import (
    byte_size,
    case_label,
    counted,
    large_count,
    metric_text,
    number,
    shape_text,
)
from fpqcli.results.metrics import SIZES
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row, grouped, size_totals
from fpqcli.workflows.size.parallelism import MAX_LISTED_DEGREE

_PARTS = {
    "code_bytes": "codes",
    "scale_bytes": "scales",
    "padding_bytes": "padding",
    "unquantized_bytes": "unquantized",
    "unsupported_bytes": "unsupported",
    "auxiliary_bytes": "bookkeeping",
}


def show_inspect(screen: Screen, report: CommandReport, everything: bool, reserved: int) -> None:
    """Shows what the files hold, the bytes by format, and the largest kinds of tensor."""
    summary = report.extra["summary"]
    producer = f", by {summary['producer']}" if summary["producer"] else ""
    files = f"{counted(summary['file_count'], 'file')}, {byte_size(summary['file_bytes'])}"
    screen.title(report.source, f"{summary['container']}{producer}, {files}")
    unknown = " and more in unsupported layouts" * any(row["numel"] is None for row in report.rows)
    parameters = f"{summary['parameters']:,} parameters{unknown}"
    screen.paragraph(f"{counted(summary['tensor_count'], 'tensor')}, {parameters}")
    parts = [f"{label} {byte_size(summary[key])}" for key, label in _PARTS.items() if summary[key]]
    screen.paragraph(f"Bytes: {', '.join(parts) or 'none'}", indent="  ")
    screen.line()
    screen.table(
        [["stored as", "tensors", "elements", "size", "bits"]],
        [
            [
                case_label(row),
                f"{row['tensor_count']:,}",
                large_count(row["numel"]) if row["numel"] else "-",
                *(metric_text(key, row) for key in ("total_bytes", "bits_per_element")),
            ]
            for row in report.totals
        ],
    )
    overall, written = report.extra["overall"], _written_note(report)
    _show_tensors(screen, report.rows, everything, reserved + 1 + len(overall) + bool(written))
    screen.line()
    _show_overall(screen, overall)
    screen.paragraph(written, indent="  ")
    if everything:
        show_skipped(screen, report.skipped)


def show_size(screen: Screen, report: CommandReport, everything: bool, reserved: int) -> None:
    """Shows sizes by format, as exact byte counts if they are of bare shapes."""
    names, bare = {row["name"] for row in report.rows}, not report.inputs
    elements = sum(rows[0]["numel"] for rows in grouped(report.rows, lambda r: r["name"]).values())
    screen.title(report.source, f"{counted(len(names), 'tensor')}, {elements:,} elements")
    screen.line()
    rows = report.rows if bare else report.totals

    def label(row: Row) -> str:
        return f"{row['name']} {case_label(row)}" if bare and len(names) > 1 else case_label(row)

    def cell(key: str, row: Row) -> str:
        return f"{row[key]:,}" if bare and key.endswith("_bytes") else metric_text(key, row)

    if rows:
        screen.table(
            [["bytes" if bare else "total", *(metric.heading for metric in SIZES), "GEMM"]],
            [[label(row), *(cell(m.name, row) for m in SIZES), _gemm(row)] for row in rows],
            drop=False,
        )
    is_sharded = any("tp" in row for row in rows)
    notes = [
        *filter(None, [] if is_sharded else [_written_note(report)]),
        *_gemm_notes(report.rows),
        *_tp_notes(rows, report.rows),
        *_wire_notes(report.extra["overall"]),
    ]
    notes += filter(None, [skipped_summary(report.skipped)])
    if not bare and rows:
        below = sum(len(screen.wrapped(note, "  ")) for note in notes) + len(
            report.extra["overall"]
        )
        _show_tensors(screen, report.rows, everything, reserved + below + 1)
    screen.line()
    _show_overall(screen, report.extra["overall"], "bfloat16" if bare else "now")
    for note in notes:
        screen.paragraph(note, indent="  ")
    if everything:
        show_skipped(screen, report.skipped)


def _show_tensors(screen: Screen, rows: Sequence[Row], everything: bool, reserved: int) -> None:
    def key(row: Row) -> object:
        name = row["name"] if everything else folded(row["name"])
        return name, row["format"], row["orientation"], *(row["shape"] or ())

    lines = [
        group[0] | size_totals(group)[0] | {"shape": group[0]["shape"], "name": name}
        for group in grouped(rows, key).values()
        for name in [folded(group[0]["name"]) if len(group) > 1 else group[0]["name"]]
    ]
    room = max(3, SCREEN_LINES - screen.lines - reserved - 2)
    hidden = 0 if everything or len(lines) <= room else len(lines) - room + 1
    if hidden:
        largest = sorted(range(len(lines)), key=lambda n: -lines[n]["total_bytes"])[: room - 1]
        lines = [lines[n] for n in sorted(largest)]
    screen.line()
    counts = [] if everything else ["tensor_count"]
    screen.table(
        [["tensor", "format", *["n"] * len(counts), "shape", "size"]],
        [
            [
                line["name"],
                case_label(line),
                *(f"{line[key]:,}" for key in counts),
                shape_text(line["shape"]),
                byte_size(line["total_bytes"]),
            ]
            for line in lines
        ],
        left=2,
        drop=False,
        whole_names=everything,
        narrow=True,
    )
    if hidden:
        screen.line(f"... and {hidden:,} smaller: --all lists every tensor", "dim")


def _show_overall(screen: Screen, overall: Sequence[Row], baseline: str = "now") -> None:
    for row in overall:
        share = f"{100 * row['model_bytes'] / row['current_bytes']:.1f}%"
        rest = f" ({byte_size(row['other_bytes'])} unchanged)" * bool(row["other_bytes"])
        against = "its size now" if baseline == "now" else baseline
        screen.paragraph(
            f"As {row['format']}: {byte_size(row['model_bytes'])}, {share} of {against}{rest}",
            indent="  ",
        )


def _written_note(report: CommandReport) -> str:
    """Its sizes differ from the others, since `fpq quantize` keeps embeddings and the like."""
    rows = report.extra["written"]
    sizes = [f"{byte_size(row['model_bytes'])} as {row['format']}" for row in rows]
    return f"`fpq quantize` writes {' or '.join(sizes)}." if sizes else ""


def _gemm(row: Row) -> str:
    return {True: "yes", False: "no", None: "-"}[row["gemm_ready"]]


def _gemm_notes(rows: Sequence[Row]) -> list[str]:
    notes = []
    for label, group in grouped((r for r in rows if r["gemm_ready"] is False), case_label).items():
        first, (down, across) = group[0], group[0]["gemm_multiples"]
        what = f"shards of {first['name']}" if "tp" in first else first["name"]
        more = f" and {len(group) - 1:,} more" * (len(group) > 1)
        needs = f"rows in multiples of {down} and columns of {across}"
        notes.append(f"The {label} GEMM cannot take {what}{more}: it needs {needs}.")
    return notes


def _tp_notes(shown: Sequence[Row], rows: Sequence[Row]) -> list[str]:
    if not rows or "tp" not in rows[0]:
        return []
    first = rows[0]
    notes = []
    if len({row["name"] for row in rows}) == 1:
        shards = ", ".join(f"{case_label(row)} {row['shard_bytes']:,}" for row in rows)
        shape = shape_text(first["shard_shape"])
        cut = f"--tp {first['tp']} cuts the {first['tp_axis']} into {shape}"
        notes.append(f"{cut}. Bytes in a shard: {shards}.")
    for degrees, group in grouped(shown, lambda row: str(row["tp_degrees"])[1:-1]).items():
        labels = ", ".join(dict.fromkeys(map(case_label, group)))
        notes.append(
            f"Degrees up to {MAX_LISTED_DEGREE} that split no block of {labels}: {degrees}."
        )
    return notes


def _wire_notes(overall: Sequence[Row]) -> list[str]:
    notes = []
    for row in (row for row in overall if "wire_bytes" in row):
        sent = f"{row['wire_bytes']:,} bytes on the wire from each of {row['world_size']} ranks"
        note = f"{row['collective']} of {row['format']}: {sent}"
        if "bus_gb_per_s" in row:
            bus, algorithm = (number(row[f"{kind}_gb_per_s"], 4) for kind in ("bus", "algorithm"))
            note += f"; bus bandwidth {bus} GB/s, algorithm bandwidth {algorithm} GB/s"
        notes.append(f"{note}.")
    return notes

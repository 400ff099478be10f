"""`fpq quantize` on the terminal."""

import shlex

from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.engines import ENGINES
from fpqcli.quantizing.methods import DEFAULT_METHOD
from fpqcli.render.notes import show_skipped, skipped_summary
from fpqcli.render.screen import Screen
from fpqcli.render.text import byte_size, counted, large_count, metric_text
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import grouped, size_totals


def show_quantized(screen: Screen, report: CommandReport, everything: bool, reserved: int) -> None:
    """Shows what was written in each format, and the command that lints it."""
    output, size = report.extra["output"], byte_size(report.extra["model_bytes"])
    is_decoded, method = report.rows[0]["format"] in BITS, report.extra["method"]
    done = (
        "decoded" if is_decoded else "quantized" + f" by {method}" * (method != DEFAULT_METHOD.name)
    )
    screen.title(output, f"{size}, with {counted(len(report.rows), 'layer')} {done}")
    screen.line()
    groups = grouped(report.rows, lambda row: (row["format"], row["weight_only"]))
    screen.table(
        [["format", "inputs", "layers", "weights", "size", "bits"]],
        [
            [
                fmt,
                "as they are" if weight_only else "quantized",
                f"{total['tensor_count']:,}",
                large_count(total["numel"]),
                *(metric_text(key, total) for key in ("total_bytes", "bits_per_element")),
            ]
            for (fmt, weight_only), rows in groups.items()
            for total in size_totals(rows)
        ],
        left=2,
    )
    if everything:
        screen.line()
        listed = [[row["name"], row["format"]] for row in report.rows]
        screen.table([["layer", "format"]], listed, left=2, whole_names=True)
        show_skipped(screen, report.skipped)
    screen.line()
    screen.paragraph(skipped_summary(report.skipped), "dim")
    if is_decoded:
        return
    if all(weight_only for _, weight_only in groups):
        screen.line("It is weight-only. Quantizing its inputs too takes --dump.", "dim")
    verdicts = report.extra["engines"]
    loading = [ENGINES[verdict["engine"]] for verdict in verdicts if verdict["loads"]]
    screen.paragraph(f"Engines that load it: {', '.join(loading) or 'none'}.")
    for verdict in (verdict for verdict in verdicts if not verdict["loads"]):
        screen.paragraph(f"{verdict['reasons'][0]}.", "dim")
    screen.line(f"Next: {shlex.join(['fpq', 'lint', output, '--reference', report.source])}", "dim")

"""`fpq quantize` on the terminal."""

import shlex
from collections.abc import Sequence

from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.engines import ENGINES
from fpqcli.render.notes import show_skipped, skipped_summary
from fpqcli.render.screen import Screen
from fpqcli.render.text import byte_size, counted, large_count, metric_text
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row, grouped, size_totals


def show_quantized(screen: Screen, report: CommandReport, everything: bool, reserved: int) -> None:
    """Shows what was written in each format, and the commands that judge it."""
    output, size = report.extra["output"], byte_size(report.extra["model_bytes"])
    is_decoded, method = report.rows[0]["format"] in BITS, report.extra["method"]
    done = "decoded" if is_decoded else f"quantized by {method}"
    screen.title(output, f"{size}, with {counted(len(report.rows), 'layer')} {done}")
    screen.line()
    groups = grouped(report.rows, lambda row: (row["format"], row["method"], row["weight_only"]))
    screen.table(
        [["format", "method", "inputs", "layers", "weights", "size", "bits"]],
        [
            [
                fmt,
                rounding or "-",
                "as they are" if weight_only else "quantized",
                f"{total['tensor_count']:,}",
                large_count(total["numel"]),
                *(metric_text(key, total) for key in ("total_bytes", "bits_per_element")),
            ]
            for (fmt, rounding, weight_only), rows in groups.items()
            for total in size_totals(rows)
        ],
        left=3,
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
    _show_engines(screen, report.extra["engines"])
    if calibration := report.extra["calibration"]:
        screen.line(f"It was calibrated on {calibration['tokens']:,} tokens.", "dim")
    if method != "gptq" and any(row["format"].startswith(("nvfp4", "mx")) for row in report.rows):
        flags = "--calibrate FILE" + " --method gptq" * (method == "nearest")
        screen.paragraph(
            f"GPTQ loses less: pass {flags}, and --weight-only to leave the inputs as they are.",
            "dim",
        )
    both = shlex.join([output, "--reference", report.source])
    screen.line(f"Next: fpq eval {both} --text FILE", "dim")
    screen.line(f"      fpq lint {both}", "dim")


def _show_engines(screen: Screen, verdicts: Sequence[Row]) -> None:
    loading, unknown = (
        ", ".join(ENGINES[verdict["engine"]] for verdict in verdicts if verdict["loads"] is answer)
        for answer in (True, None)
    )
    screen.paragraph(
        f"Engines that load it: {loading or 'none that is known to'}."
        + f" Not known: {unknown}." * bool(unknown)
    )
    for verdict in (verdict for verdict in verdicts if verdict["loads"] is False):
        screen.paragraph(f"{verdict['reasons'][0]}.", "dim")

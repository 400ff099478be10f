"""`fpq stats` for a single tensor: its figures, its scales, and where its error lies."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from fpqcli.measuring.outliers.lines import OUTLIER_RATIO, Hotspots, Lines
from fpqcli.measuring.report import StatsReport
from fpqcli.render.screen import Screen
from fpqcli.render.text import case_label, heading, metric_text, number, shape_text

_VALUES = ("min", "max", "mean", "std", "kurtosis", "dynamic_range")
_MAX_BARS = 6
_MAX_OUTLIERS = 12
_SHADES = " .:-=+*#%@"
_BLOCKS = " ░░▒▒▓▓███"
_COLOURS = (240, 25, 62, 97, 133, 168, 203, 208, 214, 226)


def show_tensor(screen: Screen, report: StatsReport, metrics: Sequence[str]) -> None:
    """Shows one tensor's figures, histograms of its scales, its heat map and its outliers."""
    first = report.rows[0]
    screen.title(
        first["name"], f"{shape_text(first['shape'])} {first['dtype']}, {report.backend} kernels"
    )
    screen.paragraph(", ".join(f"{heading(key)} {metric_text(key, first)}" for key in _VALUES))
    screen.line()
    screen.table(
        [["format", *map(heading, metrics)]],
        [[case_label(row), *(metric_text(key, row) for key in metrics)] for row in report.rows],
        drop=not report.wanted.metrics,
    )
    for row in report.rows:
        if row["scale_histogram"]:
            zero = f", and {row['zero_blocks']:,} that decode to zero" * bool(row["zero_blocks"])
            live = row["block_count"] - row["zero_blocks"]
            screen.line()
            screen.paragraph(f"Scales of {live:,} {case_label(row)} blocks{zero}", "bold")
            _show_histogram(screen, row["scale_histogram"])
    if report.hotspots:
        worst = max(report.hotspots, key=lambda found: found.result.row["mse"] or 0)
        _show_heat(screen, worst)
        screen.line()
        for lines in worst.lines:
            _show_lines(screen, lines, case_label(worst.result.row))


def _show_histogram(screen: Screen, histogram: Mapping[float, int]) -> None:
    """In bins of whole octaves, or of halves or quarters where the scales are close together."""
    logs = {math.log2(max(scale, 2.0**-149)): count for scale, count in histogram.items()}
    step = 1.0 if all(log.is_integer() for log in logs) else 0.25
    while max(logs) // step - min(logs) // step >= _MAX_BARS:
        step *= 2
    bins: Counter[int] = Counter()
    for log, count in logs.items():
        bins[int(log // step)] += count
    exact = step == 1 and all(log.is_integer() for log in logs)
    spans = {
        n: f"2^{n} = {number(2.0**n)}"
        if exact
        else f"{number(2 ** (n * step))} to {number(2 ** ((n + 1) * step))}"
        for n in range(min(bins), max(bins) + 1)
    }
    label_width, tallest = max(map(len, spans.values())), max(bins.values())
    count_width = len(f"{tallest:,}")
    room = min(50, screen.width - label_width - count_width - 6)
    for n, span in spans.items():
        bar = ("█" if screen.draws else "#") * math.ceil(room * bins[n] / tallest)
        screen.spans([(f"  {span:>{label_width}}  {bins[n]:>{count_width},}  ", ""), (bar, "cyan")])


def _show_heat(screen: Screen, found: Hotspots) -> None:
    if found.heat is None or found.heat.size < 2:
        return
    heat, (height, width) = found.heat, found.patch
    high = heat.max()
    # Four decades at most, and one at least, so that noise does not look like structure.
    low = min(max(heat[heat > 0].min(), high / 1e4), high / 10)
    with np.errstate(divide="ignore"):
        levels = np.clip(
            1 + (len(_SHADES) - 1) * np.log(heat / low) / math.log(high / low), 1, len(_SHADES) - 1
        )
    levels = np.where(heat > 0, levels, 0).astype(int)
    repeat = max(1, min(8, (screen.width - 16) // heat.shape[1]))

    def cell(level: int, count: int) -> tuple[str, str]:
        return (
            (_BLOCKS[level] * count, f"color({_COLOURS[level]})")
            if screen.draws
            else (_SHADES[level] * count, "")
        )

    screen.line()
    screen.line(
        f"Block error of {case_label(found.result.row)}: MSE of each {height}x{width} patch", "bold"
    )
    margin = len(str(height * (len(heat) - 1))) + 2
    ticks = ""
    for n in range(heat.shape[1]):
        if n * repeat >= len(ticks):
            ticks = f"{ticks:<{n * repeat}}{n * width:<7} "
    screen.line(f"{'':{margin}}  {ticks}"[: screen.width], "dim")
    for n, row in enumerate(levels.tolist()):
        screen.spans(
            [(f"{n * height:>{margin}} |", "dim"), *(cell(v, repeat) for v in row), ("|", "dim")]
        )
    legend = [cell(level, 1) for level in range(1, len(_SHADES))]
    screen.spans([(f"{'':{margin}}  {number(low)} ", "dim"), *legend, (f" {number(high)}", "dim")])


def _show_lines(screen: Screen, lines: Lines, label: str) -> None:
    axis, outliers = f"{lines.axis}s", lines.outliers
    if lines.error_pct is not None and len(lines.error_pct) > 1:
        shares = ", ".join(f"{n} ({lines.error_pct[n]:.2g}%)" for n in lines.worst)
        screen.paragraph(f"{axis.capitalize()} with most {label} error: {shares}", indent="  ")
    if outliers:
        listed = ", ".join(f"{n} ({lines.rms_ratio[n]:,.0f}x)" for n in outliers[:_MAX_OUTLIERS])
        more = f", and {len(outliers) - _MAX_OUTLIERS:,} more" * (len(outliers) > _MAX_OUTLIERS)
        screen.paragraph(f"Outlier {axis}, by RMS over the median: {listed}{more}", "bold", "  ")
    else:
        screen.line(f"No outlier {axis}: none has {OUTLIER_RATIO:g}x the median RMS.", "dim")

"""Where the bytes go: by what they hold, and by projection."""

from fpqcli.measuring.report import StatsReport
from fpqcli.render.html.columns import column
from fpqcli.render.html.layers import LayerCharts
from fpqcli.render.html.summary import total_rows
from fpqcli.render.text import byte_size
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row

_PARTS = {"data_bytes": "data", "scale_bytes": "scales", "padding_bytes": "padding"}


def sizes_of(report: CommandReport, layers: LayerCharts) -> Row | None:
    """Returns the data of the size charts, or None if the report has no sizes."""
    rows = layers.listing.rows
    if "run" in report.extra or not any(row.get("total_bytes") for row in rows):
        return None
    bars = [
        _bar(column("format").text(total), {part: total[key] for key, part in _PARTS.items()})
        for total in total_rows(report)
        if all(total.get(key) is not None for key in _PARTS)
    ]
    if isinstance(report, StatsReport) and all(r["origin"] != "stored" for r in rows):
        tensors = {result.case.tensor for result in report.results}
        if now := sum(tensor.file_size.total_bytes for tensor in tensors):
            bars.insert(0, _bar("now", {"as the file has them": now}))
    by_projection = []
    for case, numbers in enumerate(layers.listing.by_case.values()):
        for projection, group in layers.by_projection(numbers).items():
            size = sum(rows[n].get("total_bytes") or 0 for n in group)
            mark = {"index": case, "projection": projection, "count": len(group)}
            by_projection.append(mark | {"size": size, "text": byte_size(size)})
    left = {item.tensor for item in report.skipped if item.name not in layers.listing.by_name}
    left_bytes = sum(tensor.file_size.total_bytes for tensor in left)
    return {
        "bars": bars,
        "byProjection": by_projection,
        "skipped": byte_size(left_bytes) if left_bytes else None,
    }


def _bar(label: str, parts: dict[str, int]) -> Row:
    return {
        "label": label,
        "total": byte_size(sum(parts.values())),
        "parts": {part: [size, byte_size(size)] for part, size in parts.items()},
    }

"""How each tensor of a dump changes from step to step, and which of its channels stay hot."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fpqcli.checkpoints.dumps import input_amaxes
from fpqcli.checkpoints.opening import name_without_place
from fpqcli.checkpoints.tensors import Checkpoint
from fpqcli.measuring.alarms import Alarms
from fpqcli.measuring.changes import SIGNALS, History, find_changes, signal_values
from fpqcli.measuring.figures import CaseResult
from fpqcli.measuring.outliers.hotspots import column_ratios
from fpqcli.measuring.outliers.lines import MAX_HOT_CHANNELS, MAX_OUTLIERS, OUTLIER_RATIO, stays_hot
from fpqcli.measuring.report import StatsReport
from fpqcli.measuring.watch_log.pooling import as_value, column_of
from fpqcli.results.rows import Row, format_and_orientation, grouped
from fpqcli.runtime.progress import Progress

TRENDED = ("amax", "sqnr_db", "block_sqnr_db", "underflow_pct")


def add_trends(
    report: StatsReport, checkpoint: Checkpoint, progress: Progress = lambda *_: None
) -> None:
    """Adds a trend for each tensor, rank, format and orientation that is in several steps."""
    stepped = [result for result in report.results if result.case.tensor.step is not None]
    series = {
        key: results
        for key, results in grouped(stepped, _identity_over_steps).items()
        if len({result.row["step"] for result in results}) > 1
    }
    total = sum(result.case.tensor.numel for results in series.values() for result in results)
    members = {result.case.tensor.member for results in series.values() for result in results}
    recorded = {member: input_amaxes(checkpoint.archives[member][1]) for member in members}

    def amax(result: CaseResult) -> float | None:
        """A spike is in few tokens, so those that were kept are likely to miss it."""
        tensor = result.case.tensor
        bare = tensor.name.removeprefix(checkpoint.archives[tensor.member][0])
        return (recorded[tensor.member] or {}).get(bare, result.row["amax"])

    trends: list[Row] = []
    for (name, rank), results in series.items():
        ratios: dict[int, NDArray[np.float64]] = {}
        for result in results:
            if result.row["step"] not in ratios:
                ratios[result.row["step"]] = column_ratios(result.case, report.host)
            progress(result.case.tensor.numel, total)
        hot = _hot_channels([ratios[step] for step in sorted(ratios)])
        for (fmt, way), line in grouped(results, lambda r: format_and_orientation(r.row)).items():
            line.sort(key=lambda result: result.row["step"])
            rows = [result.row | {"amax": amax(result)} for result in line]
            trends.append(
                {"name": name, "format": fmt, "orientation": way, "rank": rank}
                | {"steps": [row["step"] for row in rows]}
                | {key: listed(key, v) for key, v in signal_values(column_of(rows)).items()}
                | {"hot_channels": hot}
                | {"sampled": any(recorded[result.case.tensor.member] for result in line)}
            )
    if trends:
        report.extra["trends"] = trends
        report.extra["changes"] = find_changes(_history(trends))


def listed(key: str, values: NDArray[np.float64]) -> list[float | None]:
    """A signal's values as they are in a row of `trends`."""
    return [as_value(key, value) for value in values.tolist()]


def _history(trends: Sequence[Row]) -> History:
    steps = sorted({step for trend in trends for step in trend["steps"]})
    values = {key: np.full((len(steps), len(trends)), np.nan) for key in SIGNALS}
    for n, trend in enumerate(trends):
        places = np.searchsorted(steps, trend["steps"])
        for key in SIGNALS:
            values[key][places, n] = np.array(trend[key], np.float64)
    series = [{key: t[key] for key in ("name", "format", "orientation", "rank")} for t in trends]
    alarms = Alarms()
    for n, step in enumerate(steps):
        of_step = {key: column[n] for key, column in values.items()}
        alarms.add(step, range(len(series)), of_step, () if n else series)
    hot = [trend["hot_channels"][:MAX_HOT_CHANNELS] for trend in trends]
    return History(series, steps, values, hot.__getitem__, alarms.raised)


def _identity_over_steps(result: CaseResult) -> tuple[str, int | None]:
    return name_without_place(result.case.tensor), result.case.tensor.rank


def _hot_channels(steps: Sequence[NDArray[np.float64]]) -> list[Row]:
    """The channels that stay hot, the steadiest and then the largest first."""
    if len({len(ratios) for ratios in steps}) > 1:
        return []  # the last axis is not the same channels in every step
    ratios = np.stack(steps)
    is_hot = ratios >= OUTLIER_RATIO
    counts, runs = is_hot.sum(axis=0), is_hot[::-1].cumprod(axis=0).sum(axis=0)
    hot = [n for n in np.flatnonzero(counts) if stays_hot(counts[n], runs[n], len(steps))]
    medians = np.array([np.median(ratios[is_hot[:, n], n]) for n in hot])
    return [
        {"index": int(hot[n]), "steps": int(counts[hot[n]]), "rms_ratio": float(medians[n])}
        for n in np.lexsort((-medians, -counts[hot]))[:MAX_OUTLIERS]
    ]

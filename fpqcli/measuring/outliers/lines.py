"""Figures for each row and each column of one tensor, and which of them stand out."""

from dataclasses import dataclass

import numpy as np

from fpq_kernels.internal import Floats
from fpqcli.measuring.figures import CaseResult
from fpqcli.results.rows import Row

#: A row or column is an outlier if its RMS is this many times the median of the nonzero ones.
OUTLIER_RATIO = 4.0
TOP_ERRORS = 5
MAX_OUTLIERS = 100
MAX_HOT_CHANNELS = 8
_STEADY_RUN = 3


@dataclass(frozen=True)
class Lines:
    """Figures for each row, or for each column."""

    axis: str
    amax: Floats
    rms_ratio: Floats
    #: Its share of the tensor's squared error. None without an original, or if lossless.
    error_pct: Floats | None

    @property
    def outliers(self) -> list[int]:
        """The indices of the outlier rows or columns, largest first."""
        found = np.flatnonzero(self.rms_ratio >= OUTLIER_RATIO)
        return list(found[np.argsort(-self.rms_ratio[found], kind="stable")].tolist())

    @property
    def worst(self) -> list[int]:
        """The indices of the few rows or columns with the most error, worst first."""
        if self.error_pct is None:
            return []
        shares, count = self.error_pct, min(TOP_ERRORS, len(self.error_pct))
        found = np.flatnonzero((shares >= np.partition(shares, -count)[-count]) & (shares > 0))
        return list(found[np.argsort(-shares[found], kind="stable")[:count]].tolist())


@dataclass(frozen=True)
class Hotspots:
    """Where one case's outliers and error lie: by row, by column and on a heat map."""

    result: CaseResult
    lines: list[Lines]
    #: The mean squared error of each patch of whole blocks, laid out as the matrix is.
    heat: Floats | None
    #: The rows and columns of a patch.
    patch: tuple[int, int]

    def rows(self) -> list[Row]:
        """A row of JSON for each outlier and for each of the worst rows and columns."""
        identity = {key: self.result.row[key] for key in ("name", "format", "orientation")}
        return [
            identity
            | {
                "axis": lines.axis,
                "index": index,
                "outlier": bool(lines.rms_ratio[index] >= OUTLIER_RATIO),
                "rms_ratio": float(lines.rms_ratio[index]),
                "amax": float(lines.amax[index]),
                "error_pct": None if lines.error_pct is None else float(lines.error_pct[index]),
            }
            for lines in self.lines
            for index in dict.fromkeys(lines.outliers[:MAX_OUTLIERS] + lines.worst)
        ]


def stays_hot(hot_steps: int, latest_run: int, step_count: int) -> bool:
    """Whether a channel was hot in most steps, or in each of the last few.

    `latest_run` counts the steps in a row, up to the last, in which it was hot.
    """
    return 2 * hot_steps > step_count or latest_run >= _STEADY_RUN


def hot_channels(ratios: Floats, first: int = 0) -> list[Row]:
    """The few columns whose RMS stands out most. `first` is the number of the first column."""
    hot = np.flatnonzero(ratios >= OUTLIER_RATIO)
    hot = hot[np.argsort(-ratios[hot], kind="stable")[:MAX_HOT_CHANNELS]]
    return [{"index": first + int(n), "rms_ratio": float(ratios[n])} for n in hot]

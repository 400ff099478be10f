"""Scale statistics from what the C++ `measure` kernel counted."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.cpu import _native
from fpq_kernels.histogram import Histogram
from fpq_kernels.sums import Moments, ScaleSums


def free_scale_sums(found: _native.ErrorSums, histogram: NDArray[np.uint64]) -> ScaleSums:
    """Where the kernel summed the scales themselves, and binned them by their top bits."""
    bins = histogram.nonzero()[0]
    count = int(histogram.sum())
    if count == 0:
        return ScaleSums(binned=True)
    lows = (bins.astype(np.uint32) << _native.HISTOGRAM_SHIFT).view(np.float32)
    sums = ScaleSums(
        min=found.scale_min,
        max=found.scale_max,
        linear=_moments(count, found.scale_sum, found.scale_squares),
        log2=_moments(count, found.log_sum, found.log_squares),
        histogram=Histogram.of(lows, histogram[bins]),
        binned=True,
    )
    if sums.min < sums.max:
        return sums
    # Equal scales have no spread, whatever rounding left in the sums.
    return replace(sums, linear=Moments(count, sums.min), log2=Moments(count, sums.log2.mean))


def _moments(count: int, total: float, squares: float) -> Moments:
    return Moments(count, total / count, max(0.0, squares - total * total / count))

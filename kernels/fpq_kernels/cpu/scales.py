"""Sums from what the C++ `measure` kernel found."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.cpu import _native
from fpq_kernels.geometry import Geometry
from fpq_kernels.histogram import Histogram
from fpq_kernels.host import HostMatrix
from fpq_kernels.scale_tables import tensor_scale
from fpq_kernels.stored import StoredMatrix
from fpq_kernels.sums import ErrorSums, Moments, ScaleSums, Sums

#: The E4M3 byte of 1. Its whole multiplier is the tensor scale alone.
_E4M3_ONE = 0x38


def sums_of(
    found: _native.Measured, geometry: Geometry, stored: StoredMatrix | HostMatrix | None
) -> Sums:
    """The sums of a matrix, with each oriented row as a block if the format has one scale."""
    fmt, (rows, cols) = geometry.format, geometry.oriented
    errors = ErrorSums(rows * cols, *found.error_fields())
    blocks = rows if fmt.is_one_block else geometry.block_count
    global_scale = None
    if stored is None:
        by_byte = fmt.scale_bytes == 1 and not fmt.row_scaled
        if fmt.has_one_amax:
            global_scale = (
                found.scale_of(_E4M3_ONE)
                if by_byte
                else tensor_scale(fmt, np.array([found.scaling_amax], np.float32))
            )
    elif isinstance(stored, StoredMatrix):
        by_byte, global_scale = stored.table is not None, stored.tensor_scale
    else:
        by_byte = False

    if not by_byte:
        free = free_scale_sums(found, np.frombuffer(found.histogram(), np.uint64))
        return Sums(
            errors,
            replace(
                free,
                block_count=blocks,
                flushed_blocks=found.flushed_blocks,
                global_scale=global_scale,
            ),
        )
    low, high, linear, log2, packed = found.scale_fields()
    return Sums(
        errors,
        ScaleSums(
            blocks,
            found.flushed_blocks,
            low,
            high,
            Moments(*linear),
            Moments(*log2),
            Histogram(packed),
            False,
            global_scale,
        ),
    )


def free_scale_sums(found: _native.Measured, histogram: NDArray[np.uint64]) -> ScaleSums:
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

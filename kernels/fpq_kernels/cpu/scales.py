"""Sums from what the C++ `measure` kernel found."""

from dataclasses import replace

import numpy as np

from fpq_kernels.cpu import _native
from fpq_kernels.geometry import Geometry
from fpq_kernels.histogram import Histogram
from fpq_kernels.host import HostMatrix
from fpq_kernels.scale_tables import tensor_scale
from fpq_kernels.stored import StoredMatrix
from fpq_kernels.sums import ErrorSums, Moments, ScaleSums, Sums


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
            # The whole multiplier of the block scale 1 is the tensor scale alone.
            one = fmt.scale_element.bias << fmt.scale_element.mantissa_bits
            global_scale = (
                found.scale_of(one)
                if by_byte
                else tensor_scale(fmt, np.array([found.scaling_amax], np.float32))
            )
    elif isinstance(stored, StoredMatrix):
        by_byte, global_scale = stored.table is not None, stored.tensor_scale
    else:
        by_byte = False

    if not by_byte:
        sums = found.scale_sum, found.scale_squares, found.log_sum, found.log_squares
        bins = np.frombuffer(found.histogram(), np.uint64)
        free = ScaleSums.of_bins(bins, found.scale_min, found.scale_max, sums)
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

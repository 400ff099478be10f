"""From the few numbers that the kernels leave on the device to the sums of a matrix."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.geometry import Geometry
from fpq_kernels.scale_tables import scale_table, tensor_scale
from fpq_kernels.stored import StoredMatrix
from fpq_kernels.sums import ErrorSums, Moments, ScaleSums, Sums, ValueSums

#: What `tally.measure` writes, in order. The first `ERRORS_ADDED` are sums, and the rest maxima.
ERROR_FIELDS = (
    *("xx", "xq", "qq", "error", "underflow", "overflow", "nonfinite", "nonfinite_decoded"),
    *("block_ratio", "scale_sum", "scale_squares", "log_sum", "log_squares", "unheld_blocks"),
    *("max_error", "amax", "scaled_by", "scale_max", "negated_scale_min"),
)
ERRORS_ADDED = ERROR_FIELDS.index("max_error")
#: What `values.describe` writes. s1 to s4 are the sums of powers of the distance from the centre.
VALUE_FIELDS = (
    *("total", "l1", "s1", "s2", "s3", "s4", "nonfinite"),
    *("max", "negated_min", "negated_least", "centre"),
)
VALUES_ADDED = VALUE_FIELDS.index("max")
#: What `tally.list_blocks` writes.
BLOCK_FIELDS = ("error", "signal", "amax", "least", "scale_inv", "scale_code")


def error_sums(
    fields: NDArray[np.float64],
    histogram: NDArray[np.int64],
    geometry: Geometry,
    stored: StoredMatrix | None,
) -> Sums:
    """`histogram` has a count for each bin of scales, and then the count of flushed blocks."""
    fmt, found = geometry.format, dict(zip(ERROR_FIELDS, fields.tolist(), strict=True))
    if stored is None:
        amax = np.array([found["scaled_by"]], np.float32) if fmt.has_one_amax else None
        table = None if fmt.has_free_scales or fmt.is_one_block else scale_table(fmt, amax)
        global_scale = tensor_scale(fmt, amax)
    else:
        table, global_scale = stored.table, stored.tensor_scale
    bins, flushed = histogram[:-1], int(histogram[-1])
    if table is None:
        sums = [found[name] for name in ("scale_sum", "scale_squares", "log_sum", "log_squares")]
        scales = ScaleSums.of_bins(bins, -found["negated_scale_min"], found["scale_max"], sums)
    else:
        (codes,) = bins.nonzero()
        scales = ScaleSums.of(np.abs(table[codes]), bins[codes], binned=False)
    errors = ErrorSums(
        count=math.prod(geometry.shape),
        nonfinite=int(max(found["nonfinite"], found["nonfinite_decoded"])),
        xx=found["xx"],
        xq=found["xq"],
        qq=found["qq"],
        error=found["error"],
        block_ratio=found["block_ratio"],
        held_blocks=scales.linear.count + flushed - int(found["unheld_blocks"]),
        underflow=int(found["underflow"]),
        overflow=int(found["overflow"]),
        max_error=min(found["max_error"], float(np.finfo(np.float32).max)),
        amax=found["amax"],
    )
    blocks = geometry.block_count
    return Sums(
        errors,
        replace(scales, block_count=blocks, flushed_blocks=flushed, global_scale=global_scale),
    )


def value_sums(fields: NDArray[np.float64], count: int) -> ValueSums:
    """Moves the powers from the centre to the mean, by the binomial theorem."""
    total, l1, s1, s2, s3, s4, nonfinite, high, negated_low, negated_least, centre = fields.tolist()
    mean = min(max(total / count, -negated_low), high)
    d = centre - mean
    moments = Moments(
        count,
        mean,
        max(0.0, s2 + d * (2 * s1 + d * count)),
        s3 + d * (3 * s2 + d * (3 * s1 + d * count)),
        max(0.0, s4 + d * (4 * s3 + d * (6 * s2 + d * (4 * s1 + d * count)))),
    )
    return ValueSums(moments, int(nonfinite), l1, -negated_low, high, -negated_least)

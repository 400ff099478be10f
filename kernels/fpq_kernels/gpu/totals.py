"""From the rows that the kernels of `tally` write, one for each tile, to the sums of a matrix."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fpq_kernels.geometry import Geometry
from fpq_kernels.scale_tables import scale_table, tensor_scale
from fpq_kernels.sums import ErrorSums, Moments, ScaleSums, Sums, ValueSums

_ADDED = ("xx", "xq", "qq", "error", "block_ratio", "nonfinite", "underflow", "overflow")
ERROR_FIELDS = (*_ADDED, "max_error", "amax")
VALUE_FIELD_COUNT = 12

#: What a block that decodes to zeros has instead of a scale byte. No finite block gets these.
FLUSHED, NO_DATA = 254, 255
#: The squares of a block whose amax is below this are too near the end of fp32's range.
FAINT = 2.0**-50


def error_totals(partials: Tensor) -> dict[str, float]:
    added, largest = partials[:, : len(_ADDED)].sum(0), partials[:, len(_ADDED) :].amax(0)
    return dict(zip(ERROR_FIELDS, torch.cat([added, largest]).tolist(), strict=True))


def fp32_sufficed(found: dict[str, float], geometry: Geometry) -> bool:
    """Whether sums taken in fp32, with no care for NaN or Inf, are right all the same.

    NaN, Inf, overflow and a faint block all leave a sum that is not finite. A product that
    underflows is off by at most 2^-150, which is nothing beside 2^-125 a term. It moves a block's
    ratio of error to signal by at most 2^-50, which is nothing beside 2^-25 a term. With an error
    of at most a sixteenth of the signal, deriving xq and qq from it cancels no digits.
    """
    if not all(map(math.isfinite, found.values())):
        return False
    if found["max_error"] == 0:
        return True
    count, error = math.prod(geometry.shape), found["error"]
    return (
        count * 2.0**-125 <= error <= found["xx"] / 16 and found["block_ratio"] >= count * 2.0**-25
    )


def error_sums(
    found: dict[str, float], codes: Tensor, geometry: Geometry, amax: NDArray[np.float32] | None
) -> Sums:
    fmt = geometry.format
    histogram = torch.bincount(codes, minlength=256).cpu().numpy()
    (live,) = histogram[:FLUSHED].nonzero()
    scales = ScaleSums.of(scale_table(fmt, amax)[live], histogram[live], binned=False)
    errors = ErrorSums(
        count=math.prod(geometry.shape),
        nonfinite=int(found["nonfinite"]),
        xx=found["xx"],
        xq=found["xq"],
        qq=found["qq"],
        error=found["error"],
        block_ratio=found["block_ratio"],
        held_blocks=int(histogram[:NO_DATA].sum()),
        underflow=int(found["underflow"]),
        overflow=int(found["overflow"]),
        max_error=found["max_error"],
        amax=found["amax"],
    )
    return Sums(
        errors,
        replace(
            scales,
            block_count=geometry.block_count,
            flushed_blocks=int(histogram[FLUSHED]),
            global_scale=tensor_scale(fmt, amax),
        ),
    )


def value_sums(partials: Tensor) -> ValueSums:
    """Moves each tile's powers from its own centre to the mean, by the binomial theorem."""
    columns = partials.T.contiguous().cpu().numpy()
    total, l1, s1, s2, s3, s4, nonfinite, count, highs, lows, least, centre = columns
    low, high = float(lows.min()), float(highs.max())
    mean = min(max(float(total.sum() / count.sum()), low), high)
    d = centre - mean
    moments = Moments(
        int(count.sum()),
        mean,
        float((s2 + d * (2 * s1 + d * count)).sum()),
        float((s3 + d * (3 * s2 + d * (3 * s1 + d * count))).sum()),
        float((s4 + d * (4 * s3 + d * (6 * s2 + d * (4 * s1 + d * count)))).sum()),
    )
    return ValueSums(moments, int(nonfinite.sum()), float(l1.sum()), low, high, float(least.min()))

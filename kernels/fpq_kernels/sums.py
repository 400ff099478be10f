"""What the kernels return. Adding two of a kind gives the sums of both parts together."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from operator import attrgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.histogram import HISTOGRAM_SHIFT, Histogram, bin_scales
from fpq_kernels.records import record

#: A histogram with more distinct scales than this is binned.
MAX_EXACT_SCALES = 256
#: Pooling passes over its parts once for each field, so it takes as many as stay in the cache.
_POOLED_AT_ONCE = 128


class Summable:
    """A base class for records of sums. Adding two gives the sums of both parts together."""

    __slots__ = ()

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        """Adds up many records, much faster than repeated addition does."""
        if len(parts) == 1:
            return parts[0]
        if len(parts) > _POOLED_AT_ONCE:
            starts = range(0, len(parts), _POOLED_AT_ONCE)
            return cls.total([cls.total(parts[at : at + _POOLED_AT_ONCE]) for at in starts])
        return cls._pooled(parts) if parts else cls()

    @classmethod
    def _pooled(cls, parts: Sequence[Self]) -> Self:
        raise NotImplementedError

    @classmethod
    def _columns(cls, parts: Sequence[Self]) -> Iterator[tuple[Any, ...]]:
        """The values of each field in turn."""
        return zip(*map(_getter(cls.__slots__), parts), strict=True)

    def __add__(self, other: Self) -> Self:
        return self._pooled((self, other))

    def __reduce__(self) -> tuple[object, ...]:
        # What dataclasses provide takes longer than measuring a small tensor.
        return type(self), _getter(self.__slots__)(self)


@cache
def _getter(names: tuple[str, ...]) -> Callable[[object], Any]:
    return attrgetter(*names)


@record
class Moments(Summable):
    """A mean, and the sums of the second to fourth powers of the distances from it."""

    count: int = 0
    mean: float = 0.0
    m2: float = 0.0
    m3: float = 0.0
    m4: float = 0.0

    @classmethod
    def of(cls, values: NDArray[np.float64], counts: NDArray[np.float64]) -> Self:
        count = int(counts.sum())
        if count == 0:
            return cls()
        mean = float(values[0] + (values - values[0]) @ counts / count)
        distances = values - mean
        weighted = distances * distances * counts
        m3, m4 = weighted @ distances, weighted @ (distances * distances)
        return cls(count, mean, float(weighted.sum()), float(m3), float(m4))

    @property
    def std(self) -> float:
        return math.sqrt(self.m2 / self.count)

    @classmethod
    def _pooled(cls, parts: Sequence[Self]) -> Self:
        parts = [part for part in parts if part.count]
        if len(parts) < 2:
            return cls.total(parts)
        # From the first mean, so that equal means leave no rounding behind.
        count, origin = sum([part.count for part in parts]), parts[0].mean
        step = sum([(part.mean - origin) * (part.count / count) for part in parts])
        m2 = m3 = m4 = 0.0
        for part in parts:
            d, own = part.mean - origin - step, part.m2
            shift = d * d * part.count
            m2 += own + shift
            m3 += part.m3 + d * (3.0 * own + shift)
            m4 += part.m4 + d * (4.0 * part.m3 + d * (6.0 * own + shift))
        return cls(count, origin + step, m2, m3, m4)


@record
class ValueSums(Summable):
    """Sums and extremes of a tensor's values. NaN and Inf are counted, and taken as zero."""

    moments: Moments = Moments()
    nonfinite: int = 0
    l1: float = 0.0
    min: float = math.inf
    max: float = -math.inf
    #: The smallest magnitude above zero.
    least: float = math.inf

    @property
    def amax(self) -> float:
        """The largest magnitude."""
        return max(0.0, -self.min, self.max)

    @classmethod
    def _pooled(cls, parts: Sequence[Self]) -> Self:
        moments, nonfinite, l1, lows, highs, least = cls._columns(parts)
        return cls(
            Moments.total(moments), sum(nonfinite), sum(l1), min(lows), max(highs), min(least)
        )


@record
class ErrorSums(Summable):
    """Sums that compare values x with their decoded values q."""

    count: int = 0
    nonfinite: int = 0
    xx: float = 0.0
    xq: float = 0.0
    qq: float = 0.0
    #: The sum of (x - q)^2.
    error: float = 0.0
    #: The sum of error / xx over the `held_blocks`: those in which some x is not zero.
    block_ratio: float = 0.0
    held_blocks: int = 0
    underflow: int = 0
    overflow: int = 0
    max_error: float = 0.0
    amax: float = 0.0

    @classmethod
    def _pooled(cls, parts: Sequence[Self]) -> Self:
        *added, max_error, amax = cls._columns(parts)
        fields: list[Any] = [*map(sum, added), max(max_error), max(amax)]
        return cls(*fields)


@record
class ScaleSums(Summable):
    """Statistics of the block scales, each multiplied by any tensor scale.

    Blocks that decode to zeros are counted, and left out of the other fields.
    """

    block_count: int = 0
    flushed_blocks: int = 0
    min: float = math.inf
    max: float = 0.0
    linear: Moments = Moments()
    log2: Moments = Moments()
    histogram: Histogram = field(default_factory=Histogram)
    binned: bool = False
    #: None if the format has none, or the parts differ in theirs.
    global_scale: float | None = None

    @classmethod
    def of(cls, scales: NDArray[np.float32], counts: NDArray[np.integer], binned: bool) -> Self:
        """Builds them from the distinct scales of nonzero blocks, and how often each occurs."""
        if len(scales) == 0:
            return cls(binned=binned)
        exact, weights = scales.astype(np.float64), counts.astype(np.float64)
        keys = bin_scales(scales) if binned else scales
        return cls(
            min=float(exact.min()),
            max=float(exact.max()),
            linear=Moments.of(exact, weights),
            log2=Moments.of(np.log2(np.where(exact > 0, exact, 1.0)), weights),
            histogram=Histogram.of(keys, counts),
            binned=binned,
        )

    @classmethod
    def of_bins(
        cls, bins: NDArray[np.integer], low: float, high: float, sums: Sequence[float]
    ) -> Self:
        """Builds them from a kernel's histogram of the scales' top bits, and its own sums.

        `sums` are those of the scales, of their squares, of their log2 and of its square.
        """
        (used,) = bins.nonzero()
        if (count := int(bins.sum())) == 0:
            return cls(binned=True)

        def moments(total: float, squares: float) -> Moments:
            # Equal scales have no spread, whatever rounding left in the sums.
            spread = max(0.0, squares - total * total / count) if low < high else 0.0
            return Moments(count, total / count, spread)

        return cls(
            min=low,
            max=high,
            linear=moments(*sums[:2]) if low < high else Moments(count, low),
            log2=moments(*sums[2:]),
            histogram=Histogram.of(
                (used.astype(np.uint32) << HISTOGRAM_SHIFT).view(np.float32), bins[used]
            ),
            binned=True,
        )

    @classmethod
    def _pooled(cls, parts: Sequence[Self]) -> Self:
        parts = [part for part in parts if part.block_count]
        if len(parts) < 2:
            return cls.total(parts)
        blocks, flushed, lows, highs, linear, log2, histograms, bins, shared = cls._columns(parts)
        histogram = Histogram.total(histograms, binned := any(bins))
        if not binned and len(histogram) > MAX_EXACT_SCALES:
            histogram = Histogram.total([histogram], binned := True)
        return cls(
            sum(blocks),
            sum(flushed),
            min(lows),
            max(highs),
            Moments.total(linear),
            Moments.total(log2),
            histogram,
            binned,
            shared[0] if len(set(shared)) == 1 else None,
        )


@record
class Sums(Summable):
    """Everything that measuring a matrix in one format returns."""

    errors: ErrorSums = ErrorSums()
    scales: ScaleSums = field(default_factory=ScaleSums)

    @classmethod
    def _pooled(cls, parts: Sequence[Self]) -> Self:
        errors, scales = cls._columns(parts)
        return cls(ErrorSums.total(errors), ScaleSums.total(scales))

    def as_one_block(self) -> "Sums":
        """Recounts as one block, for a one-scale format whose kernels count a block per row."""
        errors, scales = self.errors, self.scales
        held, live = errors.held_blocks > 0, scales.linear.count > 0
        one = ScaleSums.of(np.full(int(live), scales.max, np.float32), np.ones(1, int), False)
        return Sums(
            replace(
                errors,
                block_ratio=errors.error / errors.xx if errors.xx else 0.0,
                held_blocks=int(held),
            ),
            replace(
                one,
                block_count=int(errors.count > 0),
                flushed_blocks=int(held and not live),
                global_scale=scales.global_scale,
            ),
        )


@dataclass(frozen=True, slots=True)
class BlockSums:
    """Arrays with an entry for each block."""

    scale_inv: NDArray[np.float32]
    #: Unused if the scales are fp32.
    scale_code: NDArray[np.uint8]
    amax: NDArray[np.float32]
    #: The smallest magnitude above zero, or Inf.
    least: NDArray[np.float32]
    #: The sums of (x - q)^2 and of x^2.
    error: NDArray[np.float64]
    signal: NDArray[np.float64]

    def transpose(self) -> "BlockSums":
        return BlockSums(*(getattr(self, name).T for name in self.__slots__))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """All of the blocks as one. See `Sums.as_one_block`."""
        return cls(
            parts[0].scale_inv[:1, :1],
            parts[0].scale_code[:1, :1],
            np.array([[max(part.amax.max() for part in parts)]]),
            np.array([[min(part.least.min() for part in parts)]]),
            np.array([[sum(part.error.sum() for part in parts)]]),
            np.array([[sum(part.signal.sum() for part in parts)]]),
        )

    @property
    def max_dynamic_range(self) -> float:
        """The largest log2(amax / least) of a block. A block of zeros counts as 0."""
        return math.log2(np.divide(self.amax, self.least, dtype=np.float64).max(initial=1.0))

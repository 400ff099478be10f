"""What the kernels return. Adding two of a kind gives the sums of both parts together."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

#: A histogram with more distinct scales than this is binned.
MAX_EXACT_SCALES = 256
#: A bin is what is left of an fp32 scale after this shift: four bins to an octave.
HISTOGRAM_SHIFT = 21


@dataclass(frozen=True, slots=True)
class Moments:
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

    def __add__(self, other: "Moments") -> "Moments":
        if self.count == 0 or other.count == 0:
            return self if self.count else other
        count = self.count + other.count
        gap = other.mean - self.mean
        step = gap * (other.count / count)
        m2 = m3 = m4 = 0.0
        for part, d in ((self, -step), (other, gap - step)):
            m2 += part.m2 + d * d * part.count
            m3 += part.m3 + d * (3 * part.m2 + d * d * part.count)
            m4 += part.m4 + d * (4 * part.m3 + d * (6 * part.m2 + d * d * part.count))
        return Moments(count, self.mean + step, m2, m3, m4)


@dataclass(frozen=True, slots=True)
class ValueSums:
    """Of a tensor's values, with NaN and Inf counted and taken as zero."""

    moments: Moments = Moments()
    nonfinite: int = 0
    l1: float = 0.0
    min: float = math.inf
    max: float = -math.inf
    #: The smallest magnitude above zero.
    least: float = math.inf

    @property
    def amax(self) -> float:
        return max(0.0, -self.min, self.max)

    def __add__(self, other: "ValueSums") -> "ValueSums":
        return ValueSums(
            self.moments + other.moments,
            self.nonfinite + other.nonfinite,
            self.l1 + other.l1,
            min(self.min, other.min),
            max(self.max, other.max),
            min(self.least, other.least),
        )


@dataclass(frozen=True, slots=True)
class ErrorSums:
    """Of values x and their decoded values q."""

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

    def __add__(self, other: "ErrorSums") -> "ErrorSums":
        return ErrorSums(
            self.count + other.count,
            self.nonfinite + other.nonfinite,
            self.xx + other.xx,
            self.xq + other.xq,
            self.qq + other.qq,
            self.error + other.error,
            self.block_ratio + other.block_ratio,
            self.held_blocks + other.held_blocks,
            self.underflow + other.underflow,
            self.overflow + other.overflow,
            max(self.max_error, other.max_error),
            max(self.amax, other.amax),
        )


def bin_scales(scales: NDArray[np.float32]) -> NDArray[np.float32]:
    """Rounds scales down to three significant bits."""
    return (scales.view(np.uint32) >> HISTOGRAM_SHIFT << HISTOGRAM_SHIFT).view(np.float32)


def _counted(
    scales: Iterable[float], counts: Iterable[int], start: Mapping[float, int]
) -> dict[float, int]:
    histogram = dict(start)
    for scale, count in zip(scales, counts, strict=True):
        histogram[scale] = histogram.get(scale, 0) + count
    return histogram


def _binned(histogram: Mapping[float, int]) -> dict[float, int]:
    return _counted(
        bin_scales(np.array(list(histogram), np.float32)).tolist(), histogram.values(), {}
    )


@dataclass(frozen=True, slots=True)
class ScaleSums:
    """Of whole multipliers from code to value. Blocks that decode to zeros are only counted."""

    block_count: int = 0
    flushed_blocks: int = 0
    min: float = math.inf
    max: float = 0.0
    linear: Moments = Moments()
    log2: Moments = Moments()
    histogram: Mapping[float, int] = field(default_factory=dict)
    binned: bool = False
    #: None if the format has none, or the parts differ in theirs.
    global_scale: float | None = None

    @classmethod
    def of(cls, scales: NDArray[np.float32], counts: NDArray[np.integer], binned: bool) -> Self:
        """From the scales of the blocks that do not decode to zeros, and how often each occurs."""
        if len(scales) == 0:
            return cls(binned=binned)
        exact, weights = scales.astype(np.float64), counts.astype(np.float64)
        keys = bin_scales(scales) if binned else scales
        return cls(
            min=float(exact.min()),
            max=float(exact.max()),
            linear=Moments.of(exact, weights),
            log2=Moments.of(np.log2(np.where(exact > 0, exact, 1.0)), weights),
            histogram=_counted(keys.tolist(), counts.tolist(), {}),
            binned=binned,
        )

    def __add__(self, other: "ScaleSums") -> "ScaleSums":
        if self.block_count == 0 or other.block_count == 0:
            return self if self.block_count else other
        binned = self.binned or other.binned
        a, b = (_binned(s.histogram) if binned > s.binned else s.histogram for s in (self, other))
        histogram = _counted(b, b.values(), a)
        if not binned and len(histogram) > MAX_EXACT_SCALES:
            histogram, binned = _binned(histogram), True
        return ScaleSums(
            self.block_count + other.block_count,
            self.flushed_blocks + other.flushed_blocks,
            min(self.min, other.min),
            max(self.max, other.max),
            self.linear + other.linear,
            self.log2 + other.log2,
            histogram,
            binned,
            self.global_scale if self.global_scale == other.global_scale else None,
        )


@dataclass(frozen=True, slots=True)
class Sums:
    errors: ErrorSums = ErrorSums()
    scales: ScaleSums = field(default_factory=ScaleSums)

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.errors + other.errors, self.scales + other.scales)

    def as_one_block(self) -> "Sums":
        """For a format with one scale, whose kernels measure each row as a block of its own."""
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

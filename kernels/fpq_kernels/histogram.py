"""How many blocks have each scale. A report may hold one for each of 100,000 tensors."""

import struct
from collections.abc import ItemsView, Iterator, Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

#: A bin is what is left of an fp32 scale after this shift: four bins to an octave.
HISTOGRAM_SHIFT = 21

_ENTRY = np.dtype([("scale", np.float32), ("count", np.int64)])
_PACKED_ENTRY = struct.Struct("=fq")


class Histogram(Mapping[float, int]):
    """In rising order of scale. Packed, it takes a sixth of the memory of a dict."""

    __slots__ = ("_packed",)

    def __init__(self, packed: bytes = b"") -> None:
        self._packed = packed

    @classmethod
    def of(cls, scales: NDArray[np.float32], counts: NDArray[np.integer]) -> Self:
        """A scale may be repeated."""
        if not (scales[:-1] < scales[1:]).all():
            scales, places = np.unique(scales, return_inverse=True)
            counts = np.bincount(places, counts).astype(np.int64)
        entries = np.empty(len(scales), _ENTRY)
        entries["scale"], entries["count"] = scales, counts
        return cls(entries.tobytes())

    @classmethod
    def total(cls, parts: Sequence[Self], binned: bool) -> Self:
        entries = np.frombuffer(b"".join([part._packed for part in parts]), _ENTRY)
        return cls.of(
            bin_scales(entries["scale"]) if binned else entries["scale"], entries["count"]
        )

    def items(self) -> ItemsView[float, int]:
        return self.as_dict().items()

    def __getitem__(self, scale: float) -> int:
        return self.as_dict()[scale]

    def __iter__(self) -> Iterator[float]:
        return iter(self.as_dict())

    def __len__(self) -> int:
        return len(self._packed) // _ENTRY.itemsize

    def __reduce__(self) -> tuple[object, ...]:
        return Histogram, (self._packed,)

    def as_dict(self) -> dict[float, int]:
        return dict(_PACKED_ENTRY.iter_unpack(self._packed))


def bin_scales(scales: NDArray[np.float32]) -> NDArray[np.float32]:
    """Rounds scales down to three significant bits."""
    return (scales.view(np.uint32) >> HISTOGRAM_SHIFT << HISTOGRAM_SHIFT).view(np.float32)

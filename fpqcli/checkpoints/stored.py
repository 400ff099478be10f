"""The common form that every layout's quantized data is read into."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import (
    E4M3_VALUES,
    E8M0_VALUES,
    UE5M3_VALUES,
    Format,
    Pair,
    StoredMatrix,
    Window,
    ceil_div,
    two_level,
)
from fpqcli.checkpoints.containers.archive import Array, Items, gathered, to_float32

#: Reads a range of rows of one part. Rows are oriented, so blocks always run along them.
Rows = Callable[[int, slice], Items]
Meaning = Literal["multiplier", "divisor", "amax"]

SCALE_TABLES = {"e8m0": E8M0_VALUES, "e4m3": E4M3_VALUES, "ue5m3": UE5M3_VALUES}


@dataclass(frozen=True, slots=True)
class Size:
    """The bytes that a tensor takes, split into data, scales and padding."""

    data_bytes: int = 0
    scale_bytes: int = 0
    padding_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        """The sum of data, scales and padding."""
        return self.data_bytes + self.scale_bytes + self.padding_bytes

    def __add__(self, other: "Size") -> "Size":
        return Size(
            self.data_bytes + other.data_bytes,
            self.scale_bytes + other.scale_bytes,
            self.padding_bytes + other.padding_bytes,
        )

    def __reduce__(self) -> tuple[object, ...]:
        return Size, (self.data_bytes, self.scale_bytes, self.padding_bytes)

    def __mul__(self, count: int) -> "Size":
        return Size(self.data_bytes * count, self.scale_bytes * count, self.padding_bytes * count)


@dataclass(slots=True)
class Scales:
    """The block scales of a quantized tensor: how to read them, and how the file stores them."""

    #: Reads the scales, leaving out any padding.
    rows: Rows
    #: A key of `SCALE_TABLES` for bytes, or else a high-precision dtype.
    encoding: str
    #: The bytes of the scales with the file's padding, and without it.
    file_bytes: int
    used_bytes: int
    #: How many rows of the matrix share a row of scales.
    height: int = 1
    #: What `rows` reads, unless the scales lie among the codes.
    array: Array | None = None
    order: Literal["row-major", "column-major", "swizzled"] = "row-major"
    #: The rows and columns of scales in one part, without padding.
    grid: Pair = (1, 1)

    def values(self, raw: Items) -> NDArray[np.float32]:
        """Decodes scales that `rows` returned. The tensor scale is not applied."""
        table = SCALE_TABLES.get(self.encoding)
        return to_float32(raw, self.encoding) if table is None else table[raw]


@dataclass(slots=True)
class TensorScale:
    """The second level of scaling: one value for the tensor, for each part, or for each row."""

    array: Array
    meaning: Meaning = "multiplier"
    per_row: bool = False

    @classmethod
    def of(cls, array: Array | None, meaning: Meaning = "multiplier") -> "TensorScale | None":
        """Wraps an array, or returns None if there is none."""
        return None if array is None else cls(array, meaning)

    def apply(
        self, fmt: Format, scales: NDArray[np.float32], value: np.float32 | NDArray[np.float32]
    ) -> NDArray[np.float32]:
        """Combines block scales with `value`, which is one or more entries of `array`."""
        with np.errstate(all="ignore"):
            if self.meaning == "amax":
                return two_level(fmt, scales, value)
            return np.asarray(scales * value if self.meaning == "multiplier" else scales / value)


@dataclass(slots=True, eq=False)
class Stored:
    """One quantized copy of a tensor, rowwise or columnwise, as a file holds it."""

    format: Format
    columnwise: bool
    size: Size
    #: Reads the codes as bytes. FP4 has the even index in the low half.
    codes: Rows
    scales: Scales
    tensor_scale: TensorScale | None = None

    def read(self, part: int, window: Window) -> StoredMatrix:
        """Reads the codes and scales of a window of one part, in the form that the kernels take.

        The window is in the tensor's own rows and columns, even for a columnwise copy.
        """
        fmt, scales, second = self.format, self.scales, self.tensor_scale
        rows, cols = window[::-1] if self.columnwise else window
        scale_rows = slice(0, 1) if fmt.is_one_block else _covering(rows, scales.height)
        scale_cols = _covering(cols, fmt.block_cols) if fmt.block_cols else slice(0, 1)
        raw = gathered(lambda span: scales.rows(part, span), scale_rows, scale_cols)
        table = SCALE_TABLES.get(scales.encoding)
        if table is None or fmt.is_one_block or (second and second.per_row):
            raw, table = scales.values(raw), None
        whole = raw if fmt.is_one_block and not second else None
        if second:
            values = second.array.floats().reshape(-1, 1)
            value = values[rows] if second.per_row else values[part % len(values), 0]
            if table is None:
                raw = second.apply(fmt, raw, value)
            else:
                table = second.apply(fmt, table, value)
                whole = second.apply(fmt, np.ones(1, np.float32), value)
        code_cols = _covering(cols, fmt.element.codes_per_byte)
        return StoredMatrix(
            gathered(lambda span: self.codes(part, span), rows, code_cols),
            cols.stop - cols.start,
            raw,
            table,
            scales.height,
            float(whole.flat[0]) if whole is not None and np.isfinite(whole).all() else None,
        )


def swapped_nibbles(read: Rows) -> Rows:
    """Wraps a reader of FP4 codes whose even index is in the high half of each byte."""

    def swapped(part: int, span: slice) -> Items:
        data = read(part, span)
        return data >> 4 | data * np.uint8(16)

    return swapped


def _covering(span: slice, step: int) -> slice:
    return slice(span.start // step, ceil_div(span.stop, step))

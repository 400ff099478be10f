"""The records that the kernels take as arguments. An annotation is a field's type on the device."""

from typing import Annotated, NamedTuple

I32 = Annotated[int, "i32"]
I64 = Annotated[int, "i64"]


class Matrix(NamedTuple):
    """The values of an oriented matrix. Strides count items."""

    rows: I64
    cols: I64
    row_stride: I64
    col_stride: I64
    #: How many tiles lie side by side in the direction in which memory is contiguous.
    tiles_in_line: I32


class Layout(NamedTuple):
    """Where the codes and the scales of an oriented matrix lie. Strides count items."""

    data_row_stride: I64
    data_col_stride: I64
    #: The stored scales, padding included.
    scale_rows: I64
    scale_blocks: I64
    #: These five strides describe every scale layout, the swizzled one too.
    per_128_rows: I64
    per_32_rows: I64
    per_row: I64
    per_4_blocks: I64
    per_block: I64


class Buffers(NamedTuple):
    """The addresses of one quantized copy. Their types follow from the kernel's spec."""

    data: int
    scales: int
    #: What the scales derive from, if not from the tile alone: one value, or one for each row.
    amax: int
    #: The result's amax. A format with no tensor scale raises it from zero to the observed one.
    observed: int


class Noise(NamedTuple):
    """What stochastic rounding depends on."""

    key: I64
    #: Where the oriented matrix starts within a larger one.
    first_row: I64
    first_col: I64
    #: Unless it is zero, the address of an int64 seed whose key takes the place of `key`.
    seed: I64 = 0


class Grouping(NamedTuple):
    """How the scales of one quantized copy follow each other. `GroupedGeometry` has the terms."""

    rows_per_scale: I64
    extent_multiple: I64
    #: The stride of the scales from one unit of extent to the next.
    per_extent: I64
    #: Whether they are swizzled, so that a columnwise group's strides depend on its extent.
    swizzled: I32


class Partials(NamedTuple):
    """Where programs leave their sums for `finish`: an fp64 array of [fields, capacity]."""

    capacity: I64
    #: The column of this launch's first program.
    first: I64

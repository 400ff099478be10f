"""Everything that a kernel is compiled for. Shapes, strides and scale layouts are arguments."""

from dataclasses import dataclass

from fpq_kernels.elements import Element
from fpq_kernels.formats import WHOLE, Format, parse_format
from fpq_kernels.histogram import HISTOGRAM_SHIFT

TILE_COLS = 128
#: The side of the square of x that one program takes when it works in both orientations or on
#: groups. It is a whole number of tiles either way.
SQUARE = 128
#: The widest load or store.
VECTOR_BYTES = 16


@dataclass(frozen=True)
class Access:
    """How a kernel moves one oriented matrix, of values or of codes, to or from memory."""

    #: Whether neighbours in memory lie in neighbouring rows, not in neighbouring columns.
    across: bool = False
    #: How many items one instruction moves. Such a vector is aligned, and lies wholly inside the
    #: matrix or wholly outside it. Zero means one item, with no stride known to be 1.
    width: int = 0
    #: Whether a store first passes through shared memory, so that a warp writes whole sectors.
    staged: bool = False


@dataclass(frozen=True)
class Spec:
    """A program takes a tile at a time, and each thread `run` columns of `depth` adjacent rows."""

    #: The compute capability, such as 90.
    arch: int
    dtype: str = "float32"
    values: Access = Access()
    data: Access = Access()
    format: Format = parse_format("nvfp4")  # noqa: RUF009 (a Format is frozen)
    threads: int = 128
    run: int = 16
    depth: int = 4
    #: The most that a thread may use, unless ptxas is to choose.
    registers: int | None = None
    #: Whether a row may end inside a run of the Hadamard transform.
    ragged: bool = False
    #: Whether NaN and Inf are taken as zero, and sums are taken in fp64.
    careful: bool = False
    #: For the kernels that work on squares of x.
    columnwise: bool = False
    grouped: bool = False
    #: For a matrix that is already quantized: how many rows share a row of its scales.
    stored_rows: int | None = None
    #: Whether its scales are bytes that index a table, not fp32 multipliers.
    has_table: bool = False

    @property
    def element(self) -> Element:
        return self.format.element

    @property
    def runs(self) -> int:
        """Threads side by side in a tile."""
        return TILE_COLS // self.run

    @property
    def groups(self) -> int:
        """Threads one above the other in a tile."""
        return self.threads // self.runs

    @property
    def tile_rows(self) -> int:
        return self.groups * self.depth

    @property
    def block_rows(self) -> int:
        """The height of a block within a tile. With one scale for all, any height will do."""
        return self.format.block_rows or 1

    @property
    def block_cols(self) -> int:
        """The width of a block within a tile."""
        return self.format.block_cols or TILE_COLS

    @property
    def is_stored(self) -> bool:
        return self.stored_rows is not None

    @property
    def fp32_scales(self) -> bool:
        return not self.has_table if self.is_stored else self.format.scale_dtype == "float32"

    @property
    def scale_rows(self) -> int:
        """How many rows share a row of stored scales, or WHOLE if all do."""
        if self.format.is_one_block:
            return WHOLE
        return self.stored_rows or (self.format.block_rows if self.fp32_scales else 1)

    @property
    def reads_amax(self) -> bool:
        """Whether the scales depend on an amax from beyond the tile: the tensor's, or a row's."""
        return not self.is_stored and self.format.needs_amax_pass

    @property
    def free_scales(self) -> bool:
        """Whether a byte does not tell a block's scale, so that scales are summed and binned."""
        return self.fp32_scales or (self.format.row_scaled and not self.is_stored)

    @property
    def bins(self) -> int:
        """The size of the histogram: a bin for each scale byte, or for the top bits of a scale."""
        return 1 << (31 - HISTOGRAM_SHIFT) if self.free_scales else 256

    @property
    def spans_tiles(self) -> bool:
        """Whether a block is a whole row, so that only a second kernel can count it."""
        return self.format.block_cols == WHOLE and not self.format.is_one_block

    @property
    def can_clip(self) -> bool:
        """The other rules put a block's own amax at or below the largest element."""
        fits = self.format.rule in ("rceil", "fp32", "pow2") and not self.format.has_tensor_scale
        return self.is_stored or self.format.search or not fits

    @property
    def native_cast(self) -> bool:
        """Whether the chip converts to and from the element type."""
        return {8: self.arch >= 89, 6: False, 4: self.arch >= 100}[self.element.bits]

    @property
    def cache_key(self) -> str:
        """For Triton's cache on disk, which sees the kernels' source but not this file's."""
        derived = [name for name, member in vars(Spec).items() if isinstance(member, property)]
        return f"{self!r} {[getattr(self, name) for name in derived if name != 'cache_key']}"

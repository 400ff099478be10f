from typing import Any

from numpy.typing import NDArray

_Pair = tuple[int, ...]
_Element = tuple[int, int, int, float, int, bool]
_Noise = tuple[int, int, int]
_Target = tuple[int, int, int, bool]
_Cells = tuple[int, int, int, int]
_Moments = tuple[int, float, float, float, float]

class Measured:
    scaling_amax: float
    flushed_blocks: int
    scale_sum: float
    scale_squares: float
    log_sum: float
    log_squares: float
    scale_min: float
    scale_max: float
    def error_fields(
        self,
    ) -> tuple[int, float, float, float, float, float, int, int, int, float, float]: ...
    def scale_fields(self) -> tuple[float, float, _Moments, _Moments, bytes]: ...
    def histogram(self) -> bytes: ...
    def scale_of(self, code: int, /) -> float: ...

class ValueSums:
    count: int
    nonfinite: int
    mean: float
    m2: float
    m3: float
    m4: float
    l1: float
    min: float
    max: float
    least: float

class Plan:
    def __init__(
        self,
        isa: str,
        element: _Element,
        scale_element: _Element,
        rule: str,
        block: _Pair,
        scale_max: float,
        encode_cap: float,
        four_over_six: str,
        search: bool,
        hadamard_signs: int,
        rht: bool,
        stochastic: bool,
        amax_per_row: bool,
        dtype: str,
        shape: _Pair,
        value_strides: _Pair,
        code_strides: _Pair,
        scale_strides: _Pair,
        scale_row_shift: int,
        swizzled: bool,
        padded_scale_bytes: int,
    ) -> None: ...
    def attach(
        self,
        codes: int,
        scales: int,
        scale_table: int,
        column_factors: int,
        plain_dtype: str,
        alone: bool,
        /,
    ) -> None: ...
    def weigh(self, weights: int, /) -> None: ...
    def find_amax(self, values: int, amax: int, threads: int, /) -> None: ...
    def quantize(
        self,
        values: int,
        codes: int,
        scales: int,
        amax: int,
        amax_given: bool,
        noise: _Noise,
        threads: int,
        /,
    ) -> None: ...
    def quantize_both(
        self,
        columnwise: Plan,
        values: int,
        rows: _Target,
        columns: _Target,
        noise: _Noise,
        threads: int,
        /,
    ) -> None: ...
    def fake_quantize(
        self, values: int, out: int, out_strides: _Pair, amax: int, noise: _Noise, threads: int, /
    ) -> None: ...
    def compensate(
        self, values: int, codes: int, scales: int, amax: int, spread: int, threads: int, /
    ) -> None: ...
    def dequantize(
        self, values: int, codes: int, scales: int, amax: int, threads: int, /
    ) -> None: ...
    def measure(self, values: int, amax: int, noise: _Noise, threads: int, /) -> Measured: ...
    def block_sums(
        self, values: int, amax: int, noise: _Noise, out: list[int], threads: int, /
    ) -> None: ...
    def block_errors(
        self, values: int, amax: int, noise: _Noise, out: int, out_strides: _Pair, threads: int, /
    ) -> None: ...
    def channel_errors(
        self,
        values: int,
        amax: int,
        noise: _Noise,
        columnwise: bool,
        cells: _Cells,
        out: list[int],
        threads: int,
        /,
    ) -> None: ...
    def measure_channels(
        self,
        values: int,
        amax: int,
        noise: _Noise,
        columnwise: bool,
        cells: _Cells,
        errors_out: list[int],
        values_out: list[int],
        threads: int,
        /,
    ) -> Measured: ...

def address(array: NDArray[Any] | None) -> int: ...
def channel_values(
    isa: str,
    values: int,
    shape: _Pair,
    row_stride: int,
    dtype: str,
    out: list[int],
    threads: int,
    /,
) -> None: ...
def rank_blocks(
    errors: int,
    grid: _Pair,
    by_columns: bool,
    cells: _Cells,
    largest: int,
    count: int,
    worst_indices: int,
    worst_errors: int,
    /,
) -> None: ...
def instruction_sets() -> list[str]: ...
def describe(isa: str, values: int, count: int, dtype: str, threads: int, /) -> ValueSums: ...
def survive_lost_pages() -> None: ...
def lost_pages() -> int: ...
def prefer_huge_pages(start: int, size: int, /) -> None: ...

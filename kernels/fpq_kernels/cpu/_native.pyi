HISTOGRAM_BINS: int
HISTOGRAM_SHIFT: int

_Pair = tuple[int, ...]
_Element = tuple[int, int, int, float, int, bool]

class ErrorSums:
    xx: float
    xq: float
    qq: float
    error: float
    block_ratio: float
    max_error: float
    scale_sum: float
    scale_squares: float
    log_sum: float
    log_squares: float
    scale_min: float
    scale_max: float
    nonfinite: int
    nonfinite_decoded: int
    underflow: int
    overflow: int
    held_blocks: int
    flushed_blocks: int
    amax: float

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
    def find_amax(self, values: int, amax: int, threads: int, /) -> None: ...
    def quantize(
        self,
        values: int,
        codes: int,
        scales: int,
        amax: int,
        amax_given: bool,
        clear_bytes: int,
        random_key: int,
        first_row: int,
        first_col: int,
        threads: int,
        /,
    ) -> None: ...
    def dequantize(
        self, values: int, codes: int, scales: int, amax: int, threads: int, /
    ) -> None: ...
    def measure(
        self,
        values: int,
        amax: int,
        histogram: int,
        blocks: list[int],
        random_key: int,
        first_row: int,
        first_col: int,
        threads: int,
        /,
    ) -> ErrorSums: ...

def instruction_sets() -> list[str]: ...
def describe(isa: str, values: int, count: int, dtype: str, threads: int, /) -> ValueSums: ...
def survive_lost_pages() -> None: ...
def lost_pages() -> int: ...

"""Plain dtypes, by their torch names, and their true widths."""

from functools import cache

import numpy as np

BITS = {
    "float64": 64,
    "float32": 32,
    "bfloat16": 16,
    "float16": 16,
    "float8_e4m3fn": 8,
    "float8_e5m2": 8,
    "float8_e4m3fnuz": 8,
    "float8_e5m2fnuz": 8,
    "float8_e8m0fnu": 8,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
    "float4_e2m1fn": 4,
    "complex128": 128,
    "complex64": 64,
    "bool": 8,
    **{f"{kind}{bits}": bits for kind in ("int", "uint") for bits in (64, 32, 16, 8, 4, 2, 1)},
}

#: The dtypes of values that have not been quantized.
HIGH_PRECISION = ("bfloat16", "float16", "float32", "float64")


@cache
def item_type(dtype: str) -> np.dtype[np.generic]:
    """The numpy type that holds a dtype's bits. Narrower ones are held as packed bytes."""
    if dtype in ("float16", "float32", "float64"):
        return np.dtype(dtype)
    return np.dtype("complex128" if BITS[dtype] > 64 else f"u{max(1, BITS[dtype] // 8)}")

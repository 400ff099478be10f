"""Random already-quantized matrices, without torch."""

from dataclasses import replace

import numpy as np

from fpq_kernels.formats import parse_format
from fpq_kernels.recipe import Recipe
from fpq_kernels.stored import StoredMatrix

STORED_FORMATS = (
    *map(parse_format, ("nvfp4", "nvfp4:2d", "mxfp8:e5m2", "mxfp6", "fp8", "fp8:row")),
    parse_format("fp8:128x128"),
    replace(parse_format("fp8:128x128"), block_rows=32, block_cols=64),
    replace(parse_format("nvfp4:rht"), hadamard_signs=0x1234),
)


def random_stored(fmt, shape, columnwise, seed):
    """A recipe that holds any codes at all, under scales that include zero and NaN."""
    random = np.random.default_rng(seed)
    rows, cols = shape[::-1] if columnwise else shape
    packed = -(-cols // fmt.element.codes_per_byte)
    codes = random.integers(0, 64 if fmt.element.bits == 6 else 256, (rows, packed), np.uint8)
    height = fmt.block_rows or 1
    grid = (-(-rows // height) if fmt.block_rows else 1, -(-cols // (fmt.block_cols or cols)))
    table = np.float32(2.0) ** random.uniform(-12, 2, 256).astype(np.float32)
    table[:8], table[8], table[9] = 0, np.nan, -table[9]
    scales = random.integers(0, 256, grid, np.uint8)
    stored = StoredMatrix(
        np.asfortranarray(codes) if seed % 2 else codes,
        cols,
        table[scales] if seed % 3 == 0 else scales,
        None if seed % 3 == 0 else table,
        scale_rows=height,
        column_factors=random.uniform(0.5, 2, cols).astype(np.float32) if seed % 5 == 0 else None,
    )
    return Recipe(fmt, columnwise, stored=stored, alone=seed % 4 == 0)

"""The contents of single blocks, as `--block` shows them and `--dump-blocks` saves them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class BlockBatch:
    """Consecutive blocks of one row of a report. Each array has an entry for each block."""

    name: str
    format: str
    orientation: str
    index: NDArray[np.int64]
    #: Start and stop, in the untransposed matrix.
    rows: NDArray[np.int64]
    cols: NDArray[np.int64]
    scale_inv: NDArray[np.float32]
    #: None if the scales are not bytes.
    scale_code: NDArray[np.uint8] | None
    amax: NDArray[np.float32]
    #: This and `values` are None without an original.
    mse: NDArray[np.float64] | None
    #: These three are [blocks, height, width]. A short block is padded with zeros.
    values: NDArray[np.float32] | None
    codes: NDArray[np.uint8]
    dequantized: NDArray[np.float32]

"""Prepares the weights that the scale search gives to the columns of a matrix. Needs no torch."""

import numpy as np
from numpy.typing import NDArray

#: The least weight, as a share of the largest. It keeps the weighted errors clear of subnormals,
#: and lets a block that no input reached still be searched, by its plain error.
LEAST_WEIGHT = 2.0**-40


def column_weights(mean_squares: NDArray[np.floating]) -> NDArray[np.float32]:
    """Turns each input column's mean square into a weight of at most 1, whatever its range."""
    values = np.asarray(mean_squares, np.float64)
    if not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError("weights must be finite and not negative")
    shares = values / (values.max(initial=0.0) or 1.0)
    return np.maximum(shares, LEAST_WEIGHT).astype(np.float32)

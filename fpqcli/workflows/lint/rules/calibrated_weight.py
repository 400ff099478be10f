"""A weight is further from its original than rounding explains, in the way that GPTQ makes it.

GPTQ and its like round one input column at a time, and push each error onto the columns that are
still to come. So the first columns are as good as plain rounding makes them, while most blocks are
worse. Damage leaves most blocks as they should be, and a wrong original spares no column.
"""

from typing import Any

import numpy as np

from fpq_kernels.internal import Backend, Cells, ErrorSums, Floats, Recipe, Scan
from fpqcli.findings import Finding
from fpqcli.measuring.cases import Case

#: On SmolLM2-135M, GPTQ was up to 6 dB short with the usual 1% damping, and 9.2 with smoothing.
MOST_SHORT_DB = 10.0
#: As multiples of the error of plain rounding: the most for the best column, and the least for
#: the median block.
_BEST_COLUMN, _MEDIAN_BLOCK = 1.3, 1.2
_GAIN = 0.05


def is_calibrated(case: Case, part: int, errors: ErrorSums, backend: Backend[Any]) -> bool:
    """Whether the errors of one stored matrix lie as error feedback would leave them."""
    if case.format.is_one_block or abs(errors.xq - errors.xx) > _GAIN * errors.xx:
        return False
    scan = case.scan(part, backend)
    recipes = case.recipe(part), scan.with_amax(Recipe(case.format, case.columnwise))
    blocks = _ratios(*(_block_errors(scan, recipe) for recipe in recipes))
    if not (blocks.size and np.median(blocks) > _MEDIAN_BLOCK):
        return False
    columns = _ratios(*(_input_errors(scan, recipe) for recipe in recipes))
    return bool(columns.min() < _BEST_COLUMN)


def calibrated_weight(case: Case, stored: str, aim_db: float) -> Finding:
    """The note for such a weight. `stored` says how close it is, as in "16.0 dB as stored"."""
    message = (
        f"{stored}, where plain rounding reaches {aim_db:.1f} dB. Its errors lie as a calibration "
        "such as GPTQ leaves them, so judge it by the model's output."
    )
    return Finding("calibrated-weight", "info", case.tensor.name, message)


def _block_errors(scan: Scan[Any], recipe: Recipe) -> Floats:
    return np.concatenate([sums.error.ravel() for _, _, sums in scan.blocks(recipe)])


def _input_errors(scan: Scan[Any], recipe: Recipe) -> Floats:
    axis = int(not recipe.columnwise)
    total = np.zeros(scan.shape[axis])
    for window in scan.windows([recipe]):
        local = recipe.for_window(*window)
        found = scan.backend.channel_errors(scan.window(window), local, Cells(scan.shape))
        total[window[axis]] += found.error[axis]
    return total


def _ratios(stored: Floats, rounded: Floats) -> Floats:
    return stored[rounded > 0] / rounded[rounded > 0]

"""A few rows are far from the original's, which hardly moves the SQNR of the whole weight."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fpq_kernels.internal import Backend, Cells, Floats, Recipe, Scan, Sums, Window
from fpqcli.findings import Finding
from fpqcli.measuring.cases import Case
from fpqcli.measuring.outliers.channels import MAX_LINES

#: A damaged row's error is over these shares of its own energy and of a usual row's, and this many
#: times what its format must cost it.
_OF_OWN, _OF_USUAL, _OVER_FORMAT = 0.25, 0.01, 4.0
#: GPTQ can give a few sound rows that much error too. A weight is taken to be calibrated if most of
#: its rows have more than this many times the error of plain rounding.
_CALIBRATED_MEDIAN = 1.1
#: A row of such a weight is damaged only if its gain is further than this from 1, or if its error
#: is more than this many times its own energy.
_CALIBRATED_GAIN, _CALIBRATED_OF_OWN = 0.3, 2.0


class RowErrors:
    """The energy and the squared error of each output channel of one matrix."""

    def __init__(self, case: Case, scan: Scan[Any], backend: Backend[Any]) -> None:
        self.case, self.scan, self.backend, self.axis = case, scan, backend, int(case.columnwise)
        count = scan.shape[self.axis]
        self.energy, self.error = np.zeros((2, count if count <= MAX_LINES else 0))

    def measure(self, _: int, window: Window, x: Any, recipe: Recipe) -> Sums:
        """Takes the place of the back end's `measure` in a scan, and adds up the rows too."""
        if not len(self.energy):
            return self.backend.measure(x, recipe)
        sums, errors, values = self.backend.measure_channels(
            x, recipe, Cells(self.scan.shape), True
        )
        assert values is not None
        self.energy[window[self.axis]] += values.energy[self.axis]
        self.error[window[self.axis]] += errors.error[self.axis]
        return sums

    def damage(self, peers: Sequence[Recipe], part: int) -> Finding | None:
        """Reports the damaged rows. `peers` are sound ways to have quantized the original."""
        if not self.energy.any():
            return None
        usual = np.median(self.energy[self.energy > 0])
        bad = (self.error > _OF_OWN * self.energy) & (self.error > _OF_USUAL * usual)
        if not bad.any():
            return None
        rounded = np.array([self._errors_of(recipe) for recipe in peers])
        bad &= self.error > _OVER_FORMAT * rounded.max(0)
        if bad.any() and np.mean(self.error > _CALIBRATED_MEDIAN * rounded.min(0)) > 0.5:
            is_off = abs(self._products(part) - self.energy) > _CALIBRATED_GAIN * self.energy
            bad &= is_off | (self.error > _CALIBRATED_OF_OWN * self.energy)
        if not bad.any():
            return None
        where = f" of expert {part}" * (self.case.tensor.view.parts > 1)
        lines = ("rows", "columns")[self.axis]
        message = (
            f"{np.count_nonzero(bad):,} of the {len(bad):,} {lines}{where} "
            f"are far from the original's, the first at {bad.argmax():,}. Export or copy it again."
        )
        return Finding("damaged-rows", "error", self.case.tensor.name, message)

    def _errors_of(self, recipe: Recipe) -> Floats:
        other = RowErrors(self.case, self.scan, self.backend)
        self.scan.measure([recipe], kernel=other.measure)
        return np.asarray(other.error)

    def _products(self, part: int) -> Floats:
        """Each row's dot product with its original. Over the row's energy, that is its gain."""
        recipe, total = self.case.recipe(part), np.zeros_like(self.energy)
        for window in self.scan.windows([recipe]):
            pair = self.scan.window(window), self.backend.decode(recipe.for_window(*window))
            x, q = (self.backend.to_host(matrix).to_float32() for matrix in pair)
            total[window[self.axis]] += np.multiply(x, q, dtype=np.float64).sum(1 - self.axis)
        return total

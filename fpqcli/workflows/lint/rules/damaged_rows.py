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
        for recipe in peers:
            if bad.any():
                bad &= self.error > _OVER_FORMAT * self._errors_of(recipe)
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

"""What is summed over a layer's outputs, in a form that pools."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class OutputSums:
    """Estimates for all the tokens that the layer saw, from those that the dump kept."""

    signal: float = 0.0
    error: float = 0.0
    #: Of (gradient x error)^2, for one step.
    damage: float = 0.0
    #: The weights that `damage` is about: none without gradients.
    graded_numel: int = 0

    def __add__(self, other: "OutputSums") -> "OutputSums":
        return OutputSums(
            self.signal + other.signal,
            self.error + other.error,
            self.damage + other.damage,
            self.graded_numel + other.graded_numel,
        )

    def keys(self) -> dict[str, float | None]:
        """The two output metrics, under their keys in JSON."""
        lossy = self.signal > 0 and self.error > 0
        return {
            "output_sqnr_db": 10 * math.log10(self.signal / self.error) if lossy else None,
            "sensitivity": self.damage / self.graded_numel if self.graded_numel else None,
        }

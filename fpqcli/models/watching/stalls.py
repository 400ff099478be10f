"""Notices a run whose loss scaler skips every step, which would otherwise leave a healthy log."""

from dataclasses import dataclass

#: A scaler that is working skips a few steps in a row, and more while it finds its first scale.
_MOST_SKIPPED, _MOST_SKIPPED_AT_FIRST = 10, 32
_LEAST_SEEN = 3


@dataclass
class StallCounter:
    """Its methods return True once the run has stalled."""

    #: The training calls of the model since the last step, and the most that any step has taken.
    calls: int = 0
    most_calls: int = 0
    #: How many watched steps in a row were skipped, and the number of the first.
    skipped: int = 0
    first_skipped: int = 0
    has_stepped: bool = False

    def add_call(self) -> bool:
        """A scaler does not call an optimizer that is not fused, so only the calls go on."""
        self.calls += 1
        return self.calls > _MOST_SKIPPED * self.most_calls > 0

    def add_step(self, number: int, was_skipped: bool | None) -> bool:
        """`was_skipped` is None if that is not known."""
        self.calls, self.most_calls = 0, max(self.calls, self.most_calls)
        if was_skipped is None:
            return False
        self.first_skipped = self.first_skipped if self.skipped else number
        self.skipped = self.skipped + 1 if was_skipped else 0
        self.has_stepped |= not was_skipped
        most = _MOST_SKIPPED if self.has_stepped else _MOST_SKIPPED_AT_FIRST
        return self.skipped >= _LEAST_SEEN and number - self.first_skipped >= most

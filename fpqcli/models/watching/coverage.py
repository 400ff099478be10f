"""Says how much of the model a watch really sees, so that what it misses never counts as passed."""

from collections.abc import Collection

from fpqcli.findings import Severity
from fpqcli.models.linear_layers import Layers
from fpqcli.models.taps import Tap
from fpqcli.models.watching.notes import Notes

#: The gate fails if more than this share of the weights cannot be attached or read.
_MOST_UNREAD = 0.1
#: A layer may rightly sit a step out. The gate fails if most of them sit out this many in a row.
_MOST_IDLE_STEPS = 3
_GRAPH_ADVICE = "If it replayed a CUDA graph, run the watched steps without the graph."


class Coverage:
    """Writes a note for each gap. Shares are of the values in the matrices that were asked for."""

    def __init__(self, layers: Layers, notes: Notes) -> None:
        self.layers, self.notes = layers, notes
        self.sizes = {tap: layers.sizes[tap] for tap in layers.taps}
        self.total = max(1, sum(self.sizes.values()) + layers.unattached_size)
        self.never_called, self.unreadable = set(self.sizes), set[Tap]()
        self.step_count = self.idle_steps = 0

    def start(self) -> None:
        """Notes the matrices that belong to no layer that fpq knows."""
        if names := self.layers.unattached:
            share = self.layers.unattached_size / self.total
            gap = f"{names[0]}{_more(names)}, which watch cannot attach to"
            message = f"{self.layers.unattached_text('watch')} They are {share:.1%} of the weights."
            self.notes.add(
                "unwatched", _severity(share > _MOST_UNREAD), None, message, message, gap=gap
            )

    def add_unreadable(self, tap: Tap, why: str) -> None:
        """Notes a layer that has tensors of a kind that fpq cannot measure."""
        self.never_called.discard(tap)
        if tap not in self.unreadable:
            self.unreadable.add(tap)
            share = self._share(self.unreadable) + self.layers.unattached_size / self.total
            message, gap = (
                f"some of its tensors cannot be read ({why}).",
                "layers that watch cannot read",
            )
            severity = _severity(share > _MOST_UNREAD)
            self.notes.add("unwatched", severity, tap.layers[0], message, "unreadable", gap=gap)

    def add_step(self, number: int, called: Collection[Tap], is_whole: bool) -> None:
        """Notes a step in which the layers did not run. `is_whole` is false for a mere call."""
        self.step_count += 1
        self.never_called.difference_update(called)
        is_idle = is_whole and self._share(self.sizes.keys() - called - self.unreadable) > 0.5
        self.idle_steps = (self.idle_steps + 1) * is_idle
        if not called:
            message = f"watch saw no call of any layer in step {number:,}. {_GRAPH_ADVICE}"
        elif self.idle_steps == _MOST_IDLE_STEPS:
            problem = (
                f"most of the weights were not used in the last watched steps, up to {number:,}"
            )
            message = f"{problem}. {_GRAPH_ADVICE} Leave out layers that do not run with exclude=."
        else:
            return
        self.notes.add("no-calls", "error", None, message, "no-calls", number)

    def end(self) -> None:
        """Notes the layers that no watched step called."""
        if self.step_count and (
            idle := [t.layers[0] for t in self.sizes if t in self.never_called]
        ):
            message = f"no watched step called {len(idle):,} of the layers, such as {idle[0]!r}."
            gap = f"{idle[0]}{_more(idle)}, which no watched step called"
            self.notes.add("unwatched", "warning", None, message, message, gap=gap)

    def _share(self, taps: Collection[Tap]) -> float:
        return sum(map(self.sizes.__getitem__, taps)) / self.total


def _severity(fails: bool) -> Severity:
    return "error" if fails else "warning"


def _more(names: Collection[str]) -> str:
    return f" and {len(names) - 1:,} more" * (len(names) > 1)

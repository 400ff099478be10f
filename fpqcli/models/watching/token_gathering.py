"""Under sequence parallelism, gathers the tokens of a watched layer as its own GEMMs do.

The layer's input or gradient is then the one that is multiplied, with its whole amax. These are the
only collectives that fpq runs. Every rank of a group must run the same ones or the job would hang,
so they depend on nothing but the step's number, and go on even if this rank's watch has failed.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fpqcli.models.calls import Calls
from fpqcli.models.hooks import is_capturing, on_gradient
from fpqcli.models.taps import Tap

_watches = itertools.count()


class TokenGatherer:
    """Stands between the layers' hooks and `calls`."""

    def __init__(self, calls: Calls[Any], taps: Sequence[Tap], schedule: object) -> None:
        """Ranks gather only if they watch the same layers on the same `schedule`."""
        self.calls, self._agreed = calls, dict[Any, bool]()
        divided = [tap.layers for tap in taps if tap.token_shards]
        self.is_needed = bool(divided) and dist.is_initialized()
        if self.is_needed:
            shared = dist.distributed_c10d._get_default_store()
            self._store = dist.PrefixStore(f"fpq-watch/{next(_watches)}", shared)  # type: ignore[attr-defined]
            self._store.set(str(dist.get_rank()), repr((schedule, divided)))

    def on_layer(self, tap: Tap, values: list[Any], output: Any) -> None:
        """Takes a call of a tap's module in eager code."""
        shards = tap.token_shards
        if (
            not (shards and self.is_needed and values and self._agrees(shards.group))
            or is_capturing()
        ):
            self.calls.on_layer(tap, values, output)
            return
        takers: list[Callable[[Tensor | None], None]] = []

        def on_part(gradient: Tensor | None) -> None:
            if gradient is not None and shards.of_output:
                gradient = _gathered(gradient.reshape(shape), shards.group)
            for take in takers:
                take(gradient)

        shape = output.shape
        on_gradient(output, on_part)
        x = _gathered(values[0], shards.group) if shards.of_input else values[0]
        self.calls.on_layer(tap, [x, *values[1:]], output, lambda _, hook: takers.append(hook))

    def _agrees(self, group: Any) -> bool:
        """The layer has just run a collective, so every rank that will ever watch it has begun to.

        The first rank to ask decides for its group.
        """
        if group not in self._agreed:
            keys = list(map(str, dist.get_process_group_ranks(group)))
            is_alike = self._store.check(keys) and len(set(map(self._store.get, keys))) == 1
            decided = self._store.compare_set(",".join(keys), "", str(is_alike))
            self._agreed[group] = decided == b"True"
        return self._agreed[group]


def _gathered(part: Tensor, group: Any) -> Tensor:
    whole = torch.empty((group.size(), *part.shape), dtype=part.dtype, device=part.device)
    dist.all_gather(list(whole), part.detach().contiguous(), group)
    return whole.flatten(0, 1)

"""What `fpqcli.watch` is asked to do."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fpqcli.errors import require_count
from fpqcli.measuring.watch_log.limits import Limits
from fpqcli.settings.parsing import limit_flags, parse_limits
from fpqcli.settings.rules import LimitKey
from fpqcli.workflows.request import Request, Texts


@dataclass(frozen=True, kw_only=True)
class WatchRequest(Request):
    """The arguments of `fpqcli.watch`, but for the model and the optimizer."""

    options = (
        "path start_step formats rules config include exclude every blocks min max log "
        "log_each_layer layers"
    )

    include: Texts = ()
    every: int = 1
    start_step: int = 0
    blocks: Any = None
    min: Texts = ()
    max: Texts = ()
    log: Any = None
    log_each_layer: bool = False
    layers: Any = None

    def limits(self) -> dict[LimitKey, float]:
        return parse_limits(limit_flags(self.min, self.max), names=self.cookbook)

    @cached_property
    def checked_limits(self) -> Limits:
        """The limits of each row. Building them also checks the numbers of steps."""
        require_count("every", self.every, 1)
        require_count("start_step", self.start_step, 0)
        return Limits(self.selection)

"""The report of a command that measured tensors, with what it takes to read them again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fpq_kernels.internal import Backend
from fpqcli.checkpoints.pairing import Reference
from fpqcli.measuring.blocks.choice import BlockChoice
from fpqcli.measuring.cases import Case
from fpqcli.measuring.figures import CaseResult
from fpqcli.measuring.outliers.channels import Channels
from fpqcli.measuring.outliers.lines import Hotspots
from fpqcli.measuring.output_error.sums import OutputSums
from fpqcli.results.report import CommandReport


@dataclass(frozen=True)
class Wanted:
    """What a report should hold beyond the usual figures."""

    #: The columns to show.
    metrics: Sequence[str] = ()
    #: Metrics that something else needs.
    also: Sequence[str] = ()
    sort: str | None = None
    blocks: BlockChoice | None = None
    #: Where the outliers are: in a single tensor, or over the steps of a dump.
    hotspots: bool = False
    #: Look for NaN and Inf in the floating tensors that are not quantized, too.
    skipped_nonfinite: bool = False


@dataclass(kw_only=True)
class StatsReport(CommandReport):
    """A report with the measured cases behind its rows, from which views draw more detail."""

    results: list[CaseResult]
    wanted: Wanted
    #: For reading the tensors again.
    host: Backend[Any]
    #: Gives the back end that maps and ranks a case's blocks.
    surveyor: Callable[[Case], Backend[Any]]
    #: Only for a single tensor.
    hotspots: list[Hotspots] = field(default_factory=list)
    #: What `hotspots` come from, if it was summed while the tensor was measured.
    channels: dict[Case, Channels] = field(default_factory=dict)
    skipped_nonfinite: dict[str, int] = field(default_factory=dict)
    reference: Reference | None = None
    #: Only with a dump.
    output_sums: dict[Case, OutputSums] | None = None

"""What a command found. docs/results.md describes the JSON that it becomes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo
from fpqcli.findings import Finding
from fpqcli.results.blocks import BlockBatch
from fpqcli.results.rows import Row
from fpqcli.results.verdict import Failure, Verdict

SCHEMA_VERSION = 1


@dataclass(frozen=True, slots=True)
class Skipped:
    """A tensor that has no row, and why."""

    tensor: TensorInfo
    #: Any detail follows a colon.
    reason: str

    @property
    def name(self) -> str:
        """The name of the tensor."""
        return self.tensor.name

    @property
    def summary(self) -> str:
        """The reason without its detail, by which skipped tensors are counted."""
        return self.reason.partition(":")[0]


@dataclass(kw_only=True)
class CommandReport:
    """What a workflow returns, and what the terminal and every output file draw."""

    command: str
    source: str
    rows: list[Row]
    totals: list[Row]
    #: The keys of `rows` that a CSV file gets.
    columns: Sequence[str]
    skipped: list[Skipped]
    findings: list[Finding]
    backend: str | None = None
    #: The key of `rows` in the JSON document.
    rows_key: str = "tensors"
    #: Only a gate has one.
    verdict: Verdict | None = None
    #: Further keys of the JSON document.
    extra: dict[str, Any] = field(default_factory=dict)
    #: Reads the chosen blocks afresh each time, so that they need not fit in memory.
    blocks: Callable[[], Iterable[BlockBatch]] | None = None
    block_count: int = 0
    #: Reads the rows that a CSV file gets, if it gets more than `rows`.
    all_rows: Callable[[], Iterable[Row]] | None = None
    #: The checkpoints that were read. Writing the report may read them again.
    inputs: Sequence[Checkpoint] = ()

    @property
    def failures(self) -> Sequence[Failure]:
        """Those of the verdict, if there is one."""
        return self.verdict.failures if self.verdict else ()

    def conclude(self, failures: Sequence[Failure] = (), not_checked: Iterable[str] = ()) -> None:
        """Gives the report its verdict, in which each error among its findings fails too.

        Afterwards every failure is also a finding, and the errors come first.
        """
        given = {failure.finding for failure in failures}
        errors = (
            f for f in dict.fromkeys(self.findings) if f.severity == "error" and f not in given
        )
        failures = [
            *(Failure(code=f.code, name=f.name, message=f.message) for f in errors),
            *failures,
        ]
        self.findings = list(dict.fromkeys([*(f.finding for f in failures), *self.findings]))
        self.columns = [*self.columns, "passed"]
        self.verdict = Verdict(failures, list(dict.fromkeys(not_checked)))

    def confirm_unchanged(self) -> None:
        """Raises if any input has changed since it was opened."""
        for checkpoint in self.inputs:
            checkpoint.confirm_unchanged()

"""Sends a summary of each watched step to TensorBoard, W&B or a function."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fpqcli.checkpoints.numbering import layer_in
from fpqcli.errors import FpqError
from fpqcli.measuring.watch_log.pooling import pooled_rows
from fpqcli.results.rows import Row, grouped

Summary = dict[str, float | str]
Logger = Callable[[int, Summary], object]

_LOGGED = ("sqnr_db", "underflow_pct", "scale_log2_std")


def loggers_of(log: object) -> list[Logger]:
    """Turns the value of `log=` into functions."""
    targets = [] if log is None else list(log) if isinstance(log, list | tuple) else [log]
    return list(map(_logger, targets))


def summary_of(rows: Sequence[Row], each_layer: bool) -> Summary:
    """Pools both orientations, and the layers of a kind, and names the worst layer of each role."""
    kinds = [row["name"] if each_layer else _kind(row["name"]) for row in rows]
    keys = [(kind, row["role"], row["format"]) for kind, row in zip(kinds, rows, strict=True)]
    summary: Summary = {}
    for (kind, role, fmt), row in pooled_rows(rows, keys).items():
        own = ("sqnr_db", "gain") if row["amax"] is None else _LOGGED
        summary[f"fpq/{kind or 'model'}/{role}/amax"] = row["amax"]
        summary |= {f"fpq/{kind or 'model'}/{role}/{fmt}/{key}": row[key] for key in own}
    measured = (row for row in rows if row["sqnr_db"] is not None)
    for (role, fmt), group in grouped(measured, lambda row: (row["role"], row["format"])).items():
        worst = min(group, key=lambda row: row["sqnr_db"])
        summary[f"fpq/worst/{role}/{fmt}/sqnr_db"] = worst["sqnr_db"]
        summary[f"fpq/worst/{role}/{fmt}/layer"] = worst["name"]
    return {key: value for key, value in summary.items() if value is not None}


def _kind(layer: str) -> str:
    """What a layer is within its block, such as `mlp.experts.up_proj`."""
    words = (block.after if (block := layer_in(layer)) else layer).split(".")
    return ".".join(word for word in words if word and not word.isdecimal()) or "layers"


def _logger(target: Any) -> Logger:
    if hasattr(target, "add_scalar"):
        return partial(_to_tensorboard, target)
    if hasattr(target, "log") and hasattr(target, "define_metric"):
        return _WandbLogger(target)
    if not callable(target):
        kinds = "a SummaryWriter, a W&B run, a function of a step and a dict, or a list of these"
        raise FpqError(f"log must be {kinds}, not {type(target).__name__}.")
    function: Logger = target
    return function


def _to_tensorboard(writer: Any, step: int, summary: Summary) -> None:
    for key, value in summary.items():
        (writer.add_text if isinstance(value, str) else writer.add_scalar)(key, value, step)


class _WandbLogger:
    """Adds to the job's next entry, since W&B drops what the job logs for a step that is past."""

    def __init__(self, run: Any) -> None:
        self.run, self.last_entry = run, None

    def __call__(self, step: int, summary: Summary) -> None:
        if self.last_entry is None:
            self.run.define_metric("fpq/*", step_metric="fpq/step")
        elif self.run.step == self.last_entry:  # The job has logged nothing since.
            self.run.log({}, commit=True)
        self.run.log({"fpq/step": step, **summary}, commit=False)
        self.last_entry = self.run.step

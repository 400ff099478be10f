"""A shard index and the shards beside it disagree, as when files of two exports are mixed."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from fpqcli.checkpoints.containers.shards import NUMBERED
from fpqcli.findings import Finding
from fpqcli.judging.modules import Modules

_ONE_EXPORT = "Use an index and shards from one export."


def index_faults(modules: Modules) -> Iterator[Finding]:
    """Reports shards that are missing or left out, and tensors that the index misplaces."""
    archive, prefix = modules.archive, modules.prefix
    for fault in archive.index_faults:
        if fault.kind == "absent-shard":
            message = (
                f"the index puts {len(fault.arrays):,} of its arrays in {prefix}{fault.shard}, "
                "which is missing, so they were not checked. Download or copy that shard too."
            )
            yield Finding("index-mismatch", "error", None, message)
            continue
        problem = f"the index puts it in {fault.shard}, which does not hold it"
        if fault.kind == "unlisted-tensor":
            problem = f"it is in {fault.shard}, but not in the index"
        elif fault.kind == "repeated-tensor":
            problem = f"it is in both {fault.other} and {fault.shard}, and engines may load either"
        for name in fault.arrays:
            yield Finding("index-mismatch", "error", prefix + name, f"{problem}. {_ONE_EXPORT}")
    sets = {_shard_set(PurePosixPath(file.label).name) for file in archive.files} - {None}
    for name in archive.unread if archive.has_index else ():
        if _shard_set(name) in sets:
            message = f"the index leaves out the whole of {prefix}{name}. {_ONE_EXPORT}"
            yield Finding("index-mismatch", "error", None, message)


def _shard_set(name: str) -> tuple[str, ...] | None:
    found = NUMBERED.fullmatch(name)
    return found.group(1, 3, 4) if found else None

"""Output files: checked before the work starts, and written whole or not at all."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from fpqcli.errors import FileError, writing
from fpqcli.render.files import csv_report, json_report, safetensors_blocks
from fpqcli.render.terminal.progress import ProgressBar
from fpqcli.results.blocks import BlockBatch
from fpqcli.results.report import CommandReport

Writer = Callable[[TextIO, CommandReport], None]


def _imported_on_use(module: str, with_progress: bool = False) -> Writer:
    def write(stream: TextIO, report: CommandReport) -> None:
        progress = [sys.stderr] * with_progress
        import_module(f"fpqcli.render.{module}").write_report(stream, report, *progress)

    return write


#: What --output writes, by extension: for every command, those that draw, and those that judge.
TABLES: dict[str, Writer] = {".json": json_report.write_report, ".csv": csv_report.write_report}
TABLES_AND_PAGE: dict[str, Writer] = TABLES | {".html": _imported_on_use("html", True)}
VERDICTS: dict[str, Writer] = TABLES_AND_PAGE | {
    ".xml": _imported_on_use("files.junit_report"),
    ".md": _imported_on_use("files.markdown_report"),
}
_BLOCK_WRITERS = {".json": json_report.write_blocks, ".csv": csv_report.write_blocks}


@dataclass(frozen=True)
class Outputs:
    reports: Sequence[Path] = ()
    blocks: Sequence[Path] = ()
    writers: Mapping[str, Writer] = field(default_factory=TABLES.copy)
    #: Files that the command names itself, whatever their extensions.
    others: dict[Path, Writer] = field(default_factory=dict)

    def check(self, inputs: Sequence[Path]) -> None:
        seen = set()
        for paths, types in (
            (self.reports, [*self.writers]),
            (self.blocks, [*_BLOCK_WRITERS, ".safetensors"]),
            (self.others, []),
        ):
            for path in paths:
                with writing(path):
                    target = Path(os.path.realpath(path))
                    if target.exists() and any(p.exists() and target.samefile(p) for p in inputs):
                        raise FileError(path, "this is an input, and fpq never writes over one.")
                    if types and path.suffix.lower() not in types:
                        listed = f"{', '.join(types[:-1])} or {types[-1]}"
                        raise FileError(path, f"an output's name must end in {listed}.")
                    if target.exists() and not target.is_file():
                        raise FileError(path, "this exists, and is not a regular file.")
                    if not target.parent.is_dir():
                        raise FileError(path, f"there is no folder {path.parent}. Create it first.")
                    if not os.access(target.parent, os.W_OK):
                        raise FileError(path, "cannot write it (its folder is read-only).")
                if target in seen:
                    raise FileError(path, "this is named as an output twice.")
                seen.add(target)
        if any(path.suffix.lower() == ".html" for path in self.reports):
            from fpqcli.render import html

            html.require()

    def write(self, report: CommandReport, progress: TextIO, confirm: Callable[[], None]) -> None:
        """No file is replaced until all are drafted and `confirm` has passed."""
        if report.blocks:
            report = replace(report, blocks=partial(_watched, report, progress))
        jobs = [
            *((path, self.writers[path.suffix.lower()]) for path in self.reports),
            *((path, _BLOCK_WRITERS.get(path.suffix.lower())) for path in self.blocks),
            *self.others.items(),
        ]
        with ExitStack() as cleanup:
            drafts = {}
            for path, write in jobs:
                draft = drafts[path] = path.resolve().with_name(f".fpq-{os.urandom(6).hex()}.tmp")
                cleanup.callback(draft.unlink, missing_ok=True)
                with writing(path):
                    _draft(draft, write, report)
                    if path.exists():
                        shutil.copymode(path, draft)
            confirm()
            for path, draft in drafts.items():
                with writing(path):
                    draft.replace(path.resolve())


def _draft(draft: Path, write: Writer | None, report: CommandReport) -> None:
    with draft.open("x", encoding="utf-8", newline="") as stream:
        if write is None:
            safetensors_blocks.write_blocks(cast(BinaryIO, stream.buffer), report, draft.parent)
        else:
            write(stream, report)
        stream.flush()
        os.fsync(stream.fileno())


def _watched(report: CommandReport, stream: TextIO) -> Iterator[BlockBatch]:
    with ProgressBar(stream, "wrote", "blocks") as progress:
        for batch in report.blocks() if report.blocks else ():
            yield batch
            progress(len(batch.index), report.block_count)

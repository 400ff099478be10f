"""Output files: checked before the work starts, and written whole or not at all."""

import io
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, TextIO

from fpqcli.analysis.blocks import BlockBatch
from fpqcli.analysis.report import Report
from fpqcli.errors import FileError
from fpqcli.render import csv_output, json_output, safetensors_output
from fpqcli.render.progress import Progress

_REPORT_WRITERS = {".json": json_output.write_report, ".csv": csv_output.write_report}
_BLOCK_WRITERS = {".json": json_output.write_blocks, ".csv": csv_output.write_blocks}


@dataclass(frozen=True)
class Outputs:
    reports: Sequence[Path] = ()
    blocks: Sequence[Path] = ()

    def check(self, inputs: Sequence[Path]) -> None:
        seen = set()
        for paths, types in (
            (self.reports, [*_REPORT_WRITERS]),
            (self.blocks, [*_BLOCK_WRITERS, ".safetensors"]),
        ):
            for path in paths:
                with _reported(path):
                    target = Path(os.path.realpath(path))
                    if target.exists() and any(p.exists() and target.samefile(p) for p in inputs):
                        raise FileError(path, "this is an input, and fpq never writes over one.")
                    if path.suffix.lower() not in types:
                        raise FileError(path, f"an output's name must end in {' or '.join(types)}.")
                    if target.exists() and not target.is_file():
                        raise FileError(path, "this exists, and is not a regular file.")
                    if not target.parent.is_dir():
                        raise FileError(path, f"there is no folder {path.parent}. Create it first.")
                    if not os.access(target.parent, os.W_OK):
                        raise FileError(path, "cannot write it (its folder is read-only).")
                if target in seen:
                    raise FileError(path, "this is named as an output twice.")
                seen.add(target)

    def write(self, report: Report, progress: TextIO) -> None:
        watched = replace(
            report, blocks=partial(_watched, report, progress) if report.blocks else None
        )
        for paths, writers in ((self.reports, _REPORT_WRITERS), (self.blocks, _BLOCK_WRITERS)):
            for path in paths:
                with _replacing(path) as stream:
                    if (write := writers.get(path.suffix.lower())) is None:
                        safetensors_output.write_blocks(stream, watched, path.resolve().parent)
                        continue
                    text = io.TextIOWrapper(stream, "utf-8", newline="")
                    write(text, watched)
                    text.detach()


def _watched(report: Report, stream: TextIO) -> Iterator[BlockBatch]:
    with Progress(stream, "wrote", "blocks") as progress:
        for batch in report.blocks() if report.blocks else ():
            yield batch
            progress(len(batch.index), report.block_count)


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    target = path.resolve()
    draft = target.with_name(f".fpq-{os.urandom(6).hex()}.tmp")
    with _reported(path):
        try:
            with draft.open("xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(path, f"cannot write it ({error.strerror or error}).") from error

"""Checks, before any work is done, that each output can be written and destroys nothing."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from fpqcli.checkpoints.containers.folders import LocalFolder
from fpqcli.checkpoints.opening import find_folder
from fpqcli.checkpoints.tensors import Checkpoint, model_config
from fpqcli.errors import FileError, writing
from fpqcli.settings.plan_file import is_plan

#: How a report starts, in JSON, CSV, HTML, Markdown and JUnit XML.
_REPORT = re.compile(
    rb'\{\s*"schema_version": *[0-9]+,\s*"command":|name,shape,numel,|<!doctype html>.*<title>fpq '
    rb'|## fpq |<\?xml [^>]*>\s*<testsuites [^>]*name="fpq ',
    re.DOTALL,
)


def check_outputs(outputs: Iterable[tuple[Path, Sequence[str]]], inputs: Sequence[Path]) -> None:
    """Raises for an output that cannot be written. Each comes with the extensions it may have."""
    seen = set()
    for path, types in outputs:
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


def require_replaceable(file: Path, checkpoint: Checkpoint) -> None:
    """A project and a model have files of their own with the extensions of our outputs."""
    with writing(file):
        if not file.is_file() or not file.stat().st_size:
            return
        if file.suffix.lower() == ".toml":
            if not is_plan(file):
                raise FileError(file, "this exists, and is not a plan by fpq. Name another file.")
        elif _is_in_model(file, checkpoint):
            with file.open("rb") as stream:
                if not _REPORT.match(stream.read(4096)):
                    raise FileError(file, "this is one of the model's files. Name another file.")


def _is_in_model(file: Path, checkpoint: Checkpoint) -> bool:
    """Only a configuration marks the folder of a file as a model's."""
    folder, member = find_folder(checkpoint.label, [])
    if not isinstance(folder, LocalFolder) or (member and not model_config(checkpoint)):
        return False
    # In the hub's cache a model's files are links that lead out of its folder.
    places = file.resolve(), file.parent.resolve()
    return any(place.is_relative_to(folder.path.resolve()) for place in places)

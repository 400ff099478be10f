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

#: How an output starts: JSON, CSV, HTML, Markdown, JUnit XML, and blocks in CSV and safetensors.
_OUTPUT = re.compile(
    rb'\{\s*"schema_version": *[0-9]+,\s*"command":|name,(shape|status|format),'
    rb'|<!doctype html>.*<title>fpq |## fpq |<\?xml [^>]*>\s*<testsuites [^>]*name="fpq '
    rb'|variant,weight_only,|recipe,loss_gap,|step,name,|.{8}\{"__metadata__": ?\{"schema_version"',
    re.DOTALL,
)
_BASELINE = re.compile(rb'"baseline"\s*:\s*\[')
#: Any of these marks a folder as a model's.
_MODEL_MARKS = ("config.json", "params.json", "model_index.json", "adapter_config.json")
_WEIGHTS = (".safetensors", ".bin", ".gguf", ".pt", ".pth")
#: These are a model's wherever they are.
_MODEL_FILE = re.compile(
    r"((hf_quant|generation|tokenizer|adapter|\w*processor)_config|tokenizer|tekken|vocab"
    r"|special_tokens_map|added_tokens|chat_template|config|params|.*\.index)\.json"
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


def require_replaceable(file: Path, baseline: str | None) -> None:
    """Raises if an output would replace a baseline, a project's file or any model's."""
    if baseline and os.path.realpath(baseline) == os.path.realpath(file):
        raise FileError(file, "this is the configuration's baseline. Name another file.")
    with writing(file):
        if not file.is_file() or not file.stat().st_size:
            return
        if file.suffix.lower() == ".toml":
            if not is_plan(file):
                raise FileError(file, "this exists, and is not a plan by fpq. Name another file.")
        elif file.suffix.lower() == ".json" and _BASELINE.search(_start(file).replace(b"\0", b"")):
            raise FileError(file, "this is a baseline, which only --update-baseline replaces.")
        elif not is_earlier_output(file) and any(map(_is_a_models, (file, file.resolve()))):
            raise FileError(file, "this is one of a model's files. Name another file.")


def require_outside_model(file: Path, checkpoint: Checkpoint) -> None:
    """Raises if an output would replace any file below the folder of the model that is read."""
    folder, member = find_folder(checkpoint.label, [])
    # Only a configuration marks the folder of a file as a model's.
    if not isinstance(folder, LocalFolder) or (member and not model_config(checkpoint)):
        return
    with writing(file):
        places = file.resolve(), file.parent.resolve()
        is_inside = any(place.is_relative_to(folder.path.resolve()) for place in places)
        is_ours = not file.is_file() or not file.stat().st_size or is_earlier_output(file)
        if is_inside and not is_ours and file.suffix.lower() != ".toml":
            raise FileError(file, "this is one of the model's files. Name another file.")


def is_earlier_output(file: Path) -> bool:
    """Whether fpq wrote this file as a report or a dump of blocks."""
    return _OUTPUT.match(_start(file)) is not None


def _start(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(4096)


def _is_a_models(file: Path) -> bool:
    if file.suffix.lower() == ".safetensors" or _MODEL_FILE.fullmatch(file.name):
        return True
    if any(part.startswith(("models--", "datasets--")) for part in file.absolute().parts):
        return True  # It is in the Hub's cache.
    names = [path.name for path in file.parent.iterdir()]
    has_weights = any(name.endswith(_WEIGHTS) for name in names)
    if has_weights and file.name.lower() == "readme.md":
        return True
    return (has_weights or "model_index.json" in names) and any(n in _MODEL_MARKS for n in names)

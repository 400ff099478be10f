"""Works out which files of a folder make up a checkpoint."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from fpqcli.checkpoints.containers import dcp, dtensors, limits, shards
from fpqcli.checkpoints.containers.archive import Archive
from fpqcli.checkpoints.containers.detect import (
    EXTENSIONS,
    lacks_its_data,
    looks_like_checkpoint,
    read_file,
)
from fpqcli.checkpoints.containers.folders import Folder, LocalFolder
from fpqcli.checkpoints.containers.safetensors_chunks import RANK_FILE
from fpqcli.errors import FileError, FpqError, LimitError
from fpqcli.findings import Finding

CONFIGS = ("config.json", "hf_quant_config.json")
#: Describes the weights in Mistral's own format, which may lie beside a copy for transformers.
MISTRAL_CONFIG = "params.json"
#: The number of a rank in a path.
RANK = re.compile(r"(?<![a-z])rank[_=-]?([0-9]{1,18})", re.I)
#: The names that libraries give a model's weights, best first.
_MODEL_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "consolidated.safetensors.index.json",
    "consolidated.safetensors",
)
#: Other programs use these endings too, so the name or the content must show that it is weights.
_MAYBE_WEIGHTS = (".bin", ".sft")
_TORCH_WEIGHTS = re.compile(r"(pytorch_model|adapter_model|pytorch_lora_weights).*\.bin$")


def read_member(folder: Folder, name: str) -> Archive:
    """Reads one file, with the rest of its shards and the configuration files beside it."""
    if dcp.INDEX.fullmatch(name) or name.endswith(".distcp"):
        return dcp.read(folder)
    file = folder.file(name)
    if file.read(0, 64).lstrip(b"\xef\xbb\xbf \t\r\n")[:1] == b"{" and b"\0" not in file.read(0, 9):
        archive = shards.read_index(folder, file)
    elif RANK_FILE.fullmatch(name):
        archive = shards.read_ranks(folder)
    elif name.endswith(".gguf") and shards.NUMBERED.fullmatch(name):
        archive = shards.read_numbered(folder, name)
    else:
        archive = read_file(file)
    return _with_configs(folder, name, archive)


def read_folder(folder: Folder, findings: list[Finding]) -> list[tuple[str, Archive]]:
    """Reads every checkpoint below a folder, and returns each with its relative path.

    A model folder gives one archive, whose path is empty. A warning joins `findings` for whatever
    may be a part of the checkpoint but was not read.
    """
    found = list(_walk(folder, "", 0, findings))
    if not found:
        notes = "".join(f" Note that {f.message}" for f in (*folder.findings, *findings)[:1])
        raise FileError(folder, f"this folder holds no checkpoint files.{notes}")
    return _with_ranks_joined(found)


def default_checkpoint() -> str:
    """Returns the only checkpoint in the working directory. Raises if there is not exactly one."""
    here = LocalFolder(Path(), [])
    if _model_file(here):
        return "."
    found = _checkpoint_files(here, [])
    for name in here.folders():
        try:
            inner = here.folder(name)
            found += [name] if _model_file(inner) or inner.has("model.safetensors") else []
        except FileError:  # a folder that cannot be listed is no candidate
            continue
    if len(found) == 1:
        return found[0]
    what = f"several checkpoints ({', '.join(found[:3])}, ...)" if found else "no checkpoint"
    raise FpqError(
        f"the working directory has {what}. Pass a PATH, or set `checkpoint` in fpq.toml."
    )


def _walk(
    folder: Folder, path: str, depth: int, findings: list[Finding]
) -> Iterator[tuple[str, Archive]]:
    if depth > limits.NESTING:
        raise LimitError(folder, "the depth of folders", limits.NESTING)
    if name := _model_file(folder):
        archive = _read_set(folder, name)
        archive.unread = _unread_weights(folder, archive)
        yield path.rstrip("/"), archive
        return
    names = _checkpoint_files(folder, findings)
    for name in names:
        yield path + name, _read_set(folder, name)
    inner = [name for name in folder.folders() if not name.startswith(".")]
    if path and not names and not inner and folder.lists("config.json"):
        message = f"{folder} has a config.json, but no weights that fpq can read."
        findings.append(Finding("unread-file", "warning", None, message))
    for name in inner:
        yield from _walk(folder.folder(name), f"{path}{name}/", depth + 1, findings)


def _unread_weights(folder: Folder, archive: Archive) -> list[str]:
    """Lists a model folder's other safetensors files, and one from each folder directly in it."""
    read = {PurePosixPath(file.label).name for file in archive.files}
    unread = [name for name in folder.files() if name.endswith(".safetensors") and name not in read]
    for inner in folder.folders():
        if inner.startswith(".") or any(f"{inner}/" in file.label for file in archive.files):
            continue
        with suppress(FileError):
            names = folder.folder(inner).files()
            unread += [f"{inner}/{name}" for name in names if name.endswith(".safetensors")][:1]
    return unread


def _model_file(folder: Folder) -> str | None:
    """Returns the file that stands for the whole folder, if it holds one model."""
    names = folder.files()
    if index := next(filter(dcp.INDEX.fullmatch, names), None):
        return index
    if any(name.endswith(".distcp") for name in names):
        raise FileError(folder, f"its {dcp.METADATA} file is missing: the save did not finish.")
    indexes = [name for name in names if name.endswith(".index.json")]
    pairs = (
        {"model.safetensors", "pytorch_model.bin"},
        {"consolidated.safetensors", MISTRAL_CONFIG},
    )
    if indexes or "config.json" in names or any(pair <= {*names} for pair in pairs):
        return next((name for name in (*_MODEL_FILES, *indexes) if name in names), None)
    return None


def _checkpoint_files(folder: Folder, findings: list[Finding]) -> list[str]:
    """Lists a folder's checkpoint files, with only the first of each set of shards."""
    found: dict[object, str] = {}
    for name in folder.files():
        key: object = name
        if numbered := shards.NUMBERED.fullmatch(name):
            key = RANK_FILE if RANK_FILE.fullmatch(name) else numbered.group(1, 3, 4)
        if not name.startswith(".") and key not in found and _is_checkpoint(folder, name, findings):
            found[key] = name
    return list(found.values())


def _is_checkpoint(folder: Folder, name: str, findings: list[Finding]) -> bool:
    """A file that should hold weights counts even if it is broken, so that reading it fails."""
    if name.endswith(EXTENSIONS) or _TORCH_WEIGHTS.search(name):
        return True
    expected = name.endswith(_MAYBE_WEIGHTS)
    try:
        return folder.sniff(
            name, lambda f: looks_like_checkpoint(f) or (expected and lacks_its_data(f))
        )
    except FileError as error:
        if not expected:
            findings.append(Finding("unread-file", "warning", None, str(error)))
        return expected


def _read_set(folder: Folder, name: str) -> Archive:
    if shards.NUMBERED.fullmatch(name) and not RANK_FILE.fullmatch(name):
        return _with_configs(folder, name, shards.read_numbered(folder, name))
    return read_member(folder, name)


def _with_configs(folder: Folder, name: str, archive: Archive) -> Archive:
    is_mistral = folder.lists(MISTRAL_CONFIG) and (
        name.startswith("consolidated")
        or any(n.endswith(".qscale_weight") for n in archive.entries)
    )
    names = (MISTRAL_CONFIG,) if is_mistral else CONFIGS
    archive.configs = {n: folder.file(n).json_object() for n in names if folder.lists(n)}
    return archive


def _with_ranks_joined(found: list[tuple[str, Archive]]) -> list[tuple[str, Archive]]:
    """Joins the files of DTensors whose paths differ only in their rank, where that is possible."""
    groups: dict[str, list[tuple[int, Archive]]] = {}
    for path, archive in found:
        if (ranks := RANK.findall(path)) and dtensors.has_dtensors(archive):
            groups.setdefault(RANK.sub("ranks", path), []).append((int(ranks[-1]), archive))
    joined, used = [], set()
    for path, group in groups.items():
        if whole := dtensors.join_ranks(sorted(group, key=lambda item: item[0])):
            joined.append((path, whole))
            used |= {id(archive) for _, archive in group}
    return joined + [(path, archive) for path, archive in found if id(archive) not in used]

"""Works out which files of a folder make up a checkpoint."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from fpqcli.checkpoints.containers import dcp, limits, shards
from fpqcli.checkpoints.containers.archive import Archive
from fpqcli.checkpoints.containers.detect import EXTENSIONS, looks_like_checkpoint, read_file
from fpqcli.checkpoints.containers.folders import Folder, LocalFolder
from fpqcli.errors import FileError, FpqError, LimitError

CONFIGS = ("config.json", "hf_quant_config.json")
#: The names that libraries give a model's weights, best first.
_MODEL_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)


def read_member(folder: Folder, name: str) -> Archive:
    """Reads one file, with the rest of its shards and the configuration files beside it."""
    if name == dcp.METADATA or name.endswith(".distcp"):
        return dcp.read(folder)
    file = folder.file(name)
    if file.read(0, 64).lstrip(b"\xef\xbb\xbf \t\r\n")[:1] == b"{" and b"\0" not in file.read(0, 9):
        archive = shards.read_index(folder, file)
    elif name.endswith(".gguf") and shards.NUMBERED.fullmatch(name):
        archive = shards.read_numbered(folder, name)
    else:
        archive = read_file(file)
    return _with_configs(folder, archive)


def read_folder(folder: Folder) -> list[tuple[str, Archive]]:
    """Reads every checkpoint below a folder, and returns each with its relative path.

    A model folder gives one archive, whose path is empty.
    """
    found = list(_walk(folder, "", 0))
    if not found:
        raise FileError(folder, "this folder holds no checkpoint files.")
    return found


def default_checkpoint() -> str:
    """Returns the only checkpoint in the working directory. Raises if there is not exactly one."""
    here = LocalFolder(Path(), [])
    if _model_file(here):
        return "."
    found = _checkpoint_files(here)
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


def _walk(folder: Folder, path: str, depth: int) -> Iterator[tuple[str, Archive]]:
    if depth > limits.NESTING:
        raise LimitError(folder, "the depth of folders", limits.NESTING)
    if name := _model_file(folder):
        archive = _read_set(folder, name)
        read = {PurePosixPath(file.label).name for file in archive.files}
        archive.unread = [n for n in folder.files() if n.endswith(".safetensors") and n not in read]
        yield path.rstrip("/"), archive
        return
    for name in _checkpoint_files(folder):
        yield path + name, _read_set(folder, name)
    for name in folder.folders():
        if not name.startswith("."):
            yield from _walk(folder.folder(name), f"{path}{name}/", depth + 1)


def _model_file(folder: Folder) -> str | None:
    """The file that stands for the whole folder, if it holds one model."""
    names = folder.files()
    if dcp.METADATA in names:
        return dcp.METADATA
    if any(name.endswith(".distcp") for name in names):
        raise FileError(folder, f"its {dcp.METADATA} file is missing: the save did not finish.")
    indexes = [name for name in names if name.endswith(".index.json")]
    if indexes or "config.json" in names or {"model.safetensors", "pytorch_model.bin"} <= {*names}:
        return next((name for name in (*_MODEL_FILES, *indexes) if name in names), None)
    return None


def _checkpoint_files(folder: Folder) -> list[str]:
    """Lists a folder's checkpoint files, with only the first of each set of numbered shards."""
    found: dict[object, str] = {}
    for name in folder.files():
        numbered = shards.NUMBERED.fullmatch(name)
        key = numbered.group(1, 3, 4) if numbered else name
        if not name.startswith(".") and key not in found and _is_checkpoint(folder, name):
            found[key] = name
    return list(found.values())


def _is_checkpoint(folder: Folder, name: str) -> bool:
    return name.endswith(EXTENSIONS) or folder.sniff(name, looks_like_checkpoint)


def _read_set(folder: Folder, name: str) -> Archive:
    if shards.NUMBERED.fullmatch(name):
        return _with_configs(folder, shards.read_numbered(folder, name))
    return read_member(folder, name)


def _with_configs(folder: Folder, archive: Archive) -> Archive:
    archive.configs = {n: folder.file(n).json_object() for n in CONFIGS if folder.has(n)}
    return archive

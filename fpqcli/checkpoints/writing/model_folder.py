"""The files of a model's folder: the names of its shards, its index, and everything else."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fpqcli.checkpoints.containers import limits
from fpqcli.checkpoints.containers.detect import EXTENSIONS
from fpqcli.checkpoints.containers.files import File
from fpqcli.checkpoints.containers.folders import Folder

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
#: transformers wants the format. The other key lets --force tell our files from anyone else's.
METADATA = {"format": "pt", "written_by": "fpq"}

_SHARD = re.compile(r"model(-[0-9]+-of-[0-9]+)?\.safetensors")
_WEIGHTS = (
    *EXTENSIONS,
    *(".bin", ".distcp", ".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".tflite"),
)
_COPY_BYTES = 1 << 24


@dataclass
class Companions:
    """What a model's folder holds besides the weights and the configuration."""

    files: dict[str, File] = field(default_factory=dict)
    #: Folders that hold weights of their own.
    left_out: list[str] = field(default_factory=list)


def shard_name(index: int, count: int) -> str:
    """The name that transformers gives to shard `index`, from 0, of `count`."""
    return f"model-{index + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"


def find_companions(folder: Folder, weights: Collection[str], with_folders: bool) -> Companions:
    """Lists the files to copy. `weights` has the labels of those read as the checkpoint."""
    found = Companions()
    for name in _visible(folder.files()):
        replaced = name == CONFIG or name.endswith((*_WEIGHTS, ".index.json"))
        if not replaced and (file := folder.file(name)).label not in weights:
            found.files[name] = file
    for name in _visible(folder.folders()) if with_folders else ():
        if (files := _without_weights(folder.folder(name), f"{name}/")) is None:
            found.left_out.append(name)
        else:
            found.files |= files
    return found


def copy_file(file: File, path: Path) -> None:
    """Copies a local or remote file to a new path, a piece at a time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as copy:
        for offset in range(0, file.size, _COPY_BYTES):
            copy.write(file.map(offset, min(_COPY_BYTES, file.size - offset)).data)
    file.confirm_unchanged()


def write_index(folder: Path, places: Iterable[tuple[str, str]], total_bytes: int) -> None:
    """Writes the shard index from each array's name and shard, without holding them all."""
    with (folder / INDEX).open("x", encoding="utf-8") as stream:
        stream.write(f'{{\n  "metadata": {{"total_size": {total_bytes}}},\n  "weight_map": ')
        before = "{"
        for name, shard in places:
            stream.write(f'{before}\n    {json.dumps(name)}: "{shard}"')
            before = ","
        stream.write("\n  }\n}\n")


def why_not_replaceable(companions: Mapping[str, File], folder: Path) -> str | None:
    """Says what replacing `folder` would lose, or None if it is just an earlier result."""
    shards = 0
    for path in (path for path in folder.rglob("*") if not path.is_dir() or path.is_symlink()):
        name = path.relative_to(folder).as_posix()
        if _SHARD.fullmatch(name) and METADATA.items() <= stored_metadata(path).items():
            shards += 1
        elif name not in (CONFIG, INDEX) and name not in companions:
            return f"it holds {name}, which would be lost"
        elif name in companions and not _is_copy(path, companions[name]):
            return f"its {name} differs from the input's, and would be lost"
    return None if shards else "it is not a result of `fpq quantize`"


def _is_copy(path: Path, file: File) -> bool:
    if not path.is_file() or path.stat().st_size != file.size:
        return False
    with path.open("rb") as copy:
        return all(
            copy.read(_COPY_BYTES) == file.map(at, min(_COPY_BYTES, file.size - at)).tobytes()
            for at in range(0, file.size, _COPY_BYTES)
        )


def stored_metadata(path: Path) -> Mapping[str, str]:
    """The metadata of a local safetensors file, or nothing if it is not a sound one."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError):
        return {}


def _without_weights(folder: Folder, prefix: str) -> dict[str, File] | None:
    names = _visible(folder.files())
    if prefix.count("/") > limits.NESTING or any(name.endswith(_WEIGHTS) for name in names):
        return None
    files = {prefix + name: folder.file(name) for name in names}
    for name in _visible(folder.folders()):
        if (inner := _without_weights(folder.folder(name), f"{prefix}{name}/")) is None:
            return None
        files |= inner
    return files


def _visible(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith(".")]

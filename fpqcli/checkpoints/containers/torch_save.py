"""torch.save: a zip of a pickle and its storages, or the older plain sequence of them."""

import io
from functools import cache, partial
from typing import Any

from fpqcli.checkpoints.containers import limits, pickles
from fpqcli.checkpoints.containers.archive import Archive, Loader, is_count
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.containers.files import File
from fpqcli.checkpoints.containers.pickles import Global
from fpqcli.checkpoints.containers.torch_tensors import STORAGE_DTYPES, Storages, TensorFinder
from fpqcli.checkpoints.containers.zips import Zip
from fpqcli.errors import DamagedError, FileError

_BIG_ENDIAN = "it was saved on a big-endian machine. Load and save it again with torch."


def root_of(archive: Zip) -> str | None:
    """Returns the folder in the zip that holds data.pkl, or None if torch did not write it."""
    found = (n for n in archive.members if n.endswith("/data.pkl") and n.count("/") == 1)
    return next((name.removesuffix("data.pkl") for name in found), None)


def read_zip(archive: Zip, root: str) -> Archive:
    """Finds the tensors in a zipped torch.save file. `root` is what `root_of` returned."""
    file = archive.file
    if f"{root}byteorder" in archive.members and archive.read(f"{root}byteorder") != b"little":
        raise FileError(file, _BIG_ENDIAN)

    @cache
    def storages(key: str) -> tuple[int, Loader]:
        name = f"{root}data/{key}"
        return archive.size(name), archive.loader(name)

    return _archive(file, pickles.load(file, io.BytesIO(archive.read(f"{root}data.pkl"))), storages)


def matches_legacy(start: bytes) -> bool:
    """Whether a file's first bytes are those of torch.save's older, unzipped format."""
    return start.startswith(b"\x80") and b"\x8a\x0a\x6c\xfc" in start[:16]


def read_legacy(file: File) -> Archive:
    """Finds the tensors in torch.save's older, unzipped format.

    The file is five pickles, of which the last lists the storages. Each storage then follows its
    element count.
    """
    count = 1 << 20
    while True:
        stream = io.BytesIO(file.read(0, count))
        references: list[pickles.Persistent] = []
        try:
            _, _, system, root, keys = (pickles.load(file, stream, references) for _ in range(5))
            break
        except DamagedError:
            # Nothing gives the pickles' length, so running off the end may only mean "read more".
            if stream.tell() < count or count >= min(file.size, limits.HEADER_BYTES):
                raise
            count *= 8
    if not isinstance(system, dict) or not isinstance(keys, list):
        raise DamagedError(file, "its preamble is malformed")
    if system.get("little_endian") is False:
        raise FileError(file, _BIG_ENDIAN)

    sizes = {}
    for reference in references:
        match reference.key:
            case ("storage", Global(name=cls), str(key), _, items, None) if is_count(items):
                sizes[key] = items * BITS[STORAGE_DTYPES.get(cls, "uint8")] // 8
    places: dict[str, tuple[int, Loader]] = {}
    at = stream.tell()
    for key in keys:
        if not isinstance(key, str) or key not in sizes:
            raise DamagedError(file, "it lists a storage that no tensor describes")
        file.require(at + 8, sizes[key], "a storage")
        places[key] = sizes[key], partial(file.map, at + 8, sizes[key])
        at += 8 + sizes[key]
    if at != file.size or places.keys() != sizes.keys():
        raise DamagedError(file, "its storages do not add up to its size")

    def storages(key: str) -> tuple[int, Loader]:
        if key not in places:
            raise DamagedError(file, f"its storage {key!r} is missing")
        return places[key]

    return _archive(file, root, storages)


def _archive(file: File, root: Any, storages: Storages) -> Archive:
    finder = TensorFinder(file, storages)
    finder.find(root)
    return Archive("torch", [file], finder.entries)

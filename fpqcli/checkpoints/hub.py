"""Reads hf:// locations. Headers come by range requests, and data is downloaded when needed."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from fpqcli.checkpoints.containers.files import File, LocalFile
from fpqcli.checkpoints.containers.folders import Folder, LocalFolder
from fpqcli.errors import FileError, FpqError

try:
    import huggingface_hub as hub
    from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]
except ImportError:
    raise FpqError("hf:// needs the hub extra. Run: pip install 'fpqcli[hub]'") from None

_LOCATION = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/pr/[0-9]+|[^/]+))?(?:/(.*?))?/?")
#: Each request fetches at least this much, which holds most headers whole.
_BLOCK = 1 << 17


@dataclass(frozen=True)
class _Repository:
    name: str
    revision: str | None
    commit: str
    #: The size of each file, or None if the Hub's listing does not give it.
    sizes: dict[str, int | None]


def locate(location: str) -> tuple[Folder, str]:
    """Splits a location into a folder and a file name, which is empty if it names a folder."""
    found = _LOCATION.fullmatch(location)
    if not found:
        raise FileError(location, "write it as hf://org/model or hf://org/model@revision.")
    name, revision, path = found[1], found[2] and unquote(found[2]), found[3] or ""
    with _reported(location):
        if hub.constants.HF_HUB_OFFLINE:
            cached = (
                Path(
                    hub.snapshot_download(
                        name, revision=revision, local_files_only=True, ignore_patterns="*"
                    )
                )
                / path
            )
            folder, member = (cached, "") if cached.is_dir() else (cached.parent, cached.name)
            return LocalFolder(folder, []), member
        info = hub.HfApi().model_info(name, revision=revision, files_metadata=True)
    sizes = {file.rfilename: file.size for file in info.siblings or ()}
    repository = _Repository(name, revision, info.sha or revision or "main", sizes)
    if path in sizes:
        parent, _, member = path.rpartition("/")
        return _HubFolder(repository, f"{parent}/" if parent else ""), member
    return _HubFolder(repository, f"{path}/" if path else ""), ""


class _HubFolder(Folder):
    def __init__(self, repository: _Repository, prefix: str) -> None:
        self.repository, self.prefix = repository, prefix
        self.label = f"hf://{repository.name}/{prefix}".rstrip("/")
        self.names = sorted(
            n.removeprefix(prefix) for n in repository.sizes if n.startswith(prefix)
        )

    def files(self) -> list[str]:
        return [name for name in self.names if "/" not in name]

    def folders(self) -> list[str]:
        return sorted({name.partition("/")[0] for name in self.names if "/" in name})

    def has(self, name: str) -> bool:
        return self.prefix + name in self.repository.sizes

    def sniff(self, name: str, test: Callable[[File], bool]) -> bool:
        # A request for each README and image would be slow.
        return name.endswith(".bin") and test(self.file(name))

    def file(self, name: str) -> File:
        return _HubFile(self.repository, self.prefix + name)

    def folder(self, name: str) -> Folder:
        return _HubFolder(self.repository, f"{self.prefix}{name}/")


class _HubFile(File):
    def __init__(self, repository: _Repository, path: str) -> None:
        self.repository, self.path = repository, path
        self.url = hub.hf_hub_url(repository.name, path, revision=repository.commit)
        self.start, self.block = 0, b""
        label, size = f"hf://{repository.name}/{path}", repository.sizes[path]
        if size is None:
            with _reported(label):
                size = hub.get_hf_file_metadata(self.url).size
        super().__init__(label, size or 0)
        cached = hub.try_to_load_from_cache(repository.name, path, revision=repository.commit)
        self.local = LocalFile(Path(cached)) if isinstance(cached, str) else None

    def read(self, offset: int, count: int) -> bytes:
        if self.local:
            return self.local.read(offset, count)
        end = min(offset + count, self.size)
        if offset >= end:
            return b""
        if not self.start <= offset <= end <= self.start + len(self.block):
            last = min(max(end, offset + _BLOCK), self.size) - 1
            headers = build_hf_headers() | {
                "Range": f"bytes={offset}-{last}",
                "Accept-Encoding": "identity",
            }
            with _reported(self):
                response = get_session().get(self.url, headers=headers, timeout=60)
                hf_raise_for_status(response)
            # A server that ignores the range sends the whole file.
            self.start, self.block = offset if response.status_code == 206 else 0, response.content
            if self.start + len(self.block) < end:
                raise FileError(self, "the hub sent less of it than was asked for. Try again.")
        return self.block[offset - self.start : end - self.start]

    def read_into(self, buffer: NDArray[np.uint8], offset: int) -> None:
        self._downloaded().read_into(buffer, offset)

    def map(self, offset: int, count: int) -> NDArray[np.uint8]:
        return self._downloaded().map(offset, count)

    def read_ahead(self, offset: int, count: int) -> None:
        if self.local:
            self.local.read_ahead(offset, count)

    def json_object(self) -> dict[str, Any]:
        # Into the cache, so that an offline run finds the configuration beside the weights.
        self._downloaded()
        return super().json_object()

    def _downloaded(self) -> LocalFile:
        if self.local is None:
            with _reported(self):
                # Asked for by its name, a branch is recorded in the cache for offline runs.
                name, revision = self.repository.name, self.repository.revision
                path = Path(hub.hf_hub_download(name, self.path, revision=revision))
            if self.repository.commit not in path.parts:
                raise FileError(self, "the model changed while it was being read. Run again.")
            self.local = LocalFile(path)
        return self.local


@contextmanager
def _reported(what: object) -> Iterator[None]:
    try:
        yield
    except FpqError:
        raise
    except Exception as error:  # the HTTP client, and so its errors, differ between releases
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        advice = "Check the name and revision, the network and, if it is private, HF_TOKEN."
        raise FileError(what, f"cannot fetch it ({reason}). {advice}") from error

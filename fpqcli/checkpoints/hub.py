"""Reads hf:// locations. Headers come by range requests, and data is downloaded when needed."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
from numpy.typing import NDArray

from fpqcli.checkpoints.containers.files import File, LocalFile
from fpqcli.checkpoints.containers.folders import Folder, LocalFolder
from fpqcli.errors import FileError, FpqError
from fpqcli.findings import Finding

try:
    import huggingface_hub as hub
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]
except ImportError:
    raise FpqError("hf:// needs huggingface_hub. Run: pip install huggingface_hub") from None

_LOCATION = re.compile(
    r"hf://(?:(model|dataset)s/)?([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*?))?/?"
)
#: Each request fetches at least this much, which holds most headers whole.
_BLOCK = 1 << 17
#: The statuses with which the Hub asks to be tried again later.
_BUSY = (429, 500, 502, 503, 504)


@dataclass(frozen=True)
class _Repository:
    #: "model" or "dataset".
    kind: str
    name: str
    revision: str | None
    commit: str
    #: The size of each file, or None if the Hub's listing does not give it.
    sizes: dict[str, int | None]

    @property
    def label(self) -> str:
        return f"hf://{'datasets/' * (self.kind == 'dataset')}{self.name}"


def locate(location: str) -> tuple[Folder, str]:
    """Splits a location into a folder and a file name, which is empty if it names a folder.

    If the Hub cannot be reached, or HF_HUB_OFFLINE is set, the folder is the one in the cache.
    """
    found = _LOCATION.fullmatch(location)
    if not found:
        raise FileError(location, "write it as hf://org/model or hf://org/model@revision.")
    kind, name, path = found[1] or "model", found[2], found[4] or ""
    revision = found[3] and unquote(found[3])
    with _reported(location):
        try:
            repository = _listed(kind, name, revision)
        except Exception as error:  # the HTTP client, and so its errors, differ between releases
            if isinstance(error, HfHubHTTPError) and error.response.status_code not in _BUSY:
                raise
            return _cached(location, kind, name, revision, path, error)
    if path in repository.sizes:
        parent, _, member = path.rpartition("/")
        return _HubFolder(repository, f"{parent}/" if parent else ""), member
    return _HubFolder(repository, f"{path}/" if path else ""), ""


def _listed(kind: str, name: str, revision: str | None) -> _Repository:
    # HfApi.repo_info makes this request too, but does not retry it.
    url = f"{hub.constants.ENDPOINT}/api/{kind}s/{name}"
    url += f"/revision/{quote(revision, safe='')}" if revision else ""
    # A connection that fails is not retried, so that a machine with no network starts at once.
    info = _get(url, {}, params={"blobs": True}, retry_on_exceptions=()).json()
    sizes = {file["rfilename"]: file.get("size") for file in info.get("siblings") or ()}
    return _Repository(kind, name, revision, info.get("sha") or revision or "main", sizes)


def _cached(
    location: str, kind: str, name: str, revision: str | None, path: str, cause: Exception
) -> tuple[Folder, str]:
    try:
        snapshot = hub.snapshot_download(
            name, repo_type=kind, revision=revision, local_files_only=True, ignore_patterns="*"
        )
    except LocalEntryNotFoundError:
        problem = f"cannot fetch it ({_reason(cause)}), and it is not in the cache"
        raise FileError(location, f"{problem}. Run again with a network.") from cause
    cached = Path(snapshot) / path
    parent, member = (cached, "") if cached.is_dir() else (cached.parent, cached.name)
    folder = LocalFolder(parent, [])
    if not hub.constants.HF_HUB_OFFLINE:
        message = (
            f"the Hub could not be reached ({_reason(cause)}), so {location} was read from the "
            "cache, which may be out of date or hold only some of its files."
        )
        folder.findings = (Finding("hub-cache", "warning", None, message),)
    return folder, member


def _get(url: str, headers: dict[str, str], **options: Any) -> Any:
    headers = build_hf_headers() | headers
    response = http_backoff(
        "GET", url, headers=headers, timeout=60, retry_on_status_codes=_BUSY, **options
    )
    hf_raise_for_status(response)
    return response


class _HubFolder(Folder):
    def __init__(self, repository: _Repository, prefix: str) -> None:
        self.repository, self.prefix = repository, prefix
        self.label = f"{repository.label}/{prefix}".rstrip("/")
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
        # Only .bin files are probed, since each probe is an HTTP request.
        return name.endswith(".bin") and test(self.file(name))

    def file(self, name: str) -> File:
        return _HubFile(self.repository, self.prefix + name)

    def folder(self, name: str) -> Folder:
        return _HubFolder(self.repository, f"{self.prefix}{name}/")


class _HubFile(File):
    def __init__(self, repository: _Repository, path: str) -> None:
        self.repository, self.path = repository, path
        name, kind, commit = repository.name, repository.kind, repository.commit
        self.url = hub.hf_hub_url(name, path, repo_type=kind, revision=commit)
        self.start, self.block = 0, b""
        label, size = f"{repository.label}/{path}", repository.sizes[path]
        if size is None:
            with _reported(label):
                size = hub.get_hf_file_metadata(self.url).size
        super().__init__(label, size or 0)
        cached = hub.try_to_load_from_cache(name, path, repo_type=kind, revision=commit)
        self.local = LocalFile(Path(cached)) if isinstance(cached, str) else None

    def identity(self) -> object:
        return self.url  # It names the commit.

    def read(self, offset: int, count: int) -> bytes:
        if self.local:
            return self.local.read(offset, count)
        end = min(offset + count, self.size)
        if offset >= end:
            return b""
        if not self.start <= offset <= end <= self.start + len(self.block):
            last = min(max(end, offset + _BLOCK), self.size) - 1
            headers = {"Range": f"bytes={offset}-{last}", "Accept-Encoding": "identity"}
            with _reported(self):
                response = _get(self.url, headers)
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
                try:
                    path = self._download()
                except HfHubHTTPError as error:
                    if error.response.status_code not in _BUSY:
                        raise
                    _get(self.url, {"Range": "bytes=0-0"})  # This waits until the Hub answers.
                    path = self._download()
            if self.repository.commit not in path.parts:
                raise FileError(self, "the model changed while it was being read. Run again.")
            self.local = LocalFile(path)
        return self.local

    def _download(self) -> Path:
        # Asked for by its name, a branch is recorded in the cache for offline runs.
        kind, name, revision = self.repository.kind, self.repository.name, self.repository.revision
        return Path(hub.hf_hub_download(name, self.path, repo_type=kind, revision=revision))


@contextmanager
def _reported(what: object) -> Iterator[None]:
    try:
        yield
    except FpqError:
        raise
    except GatedRepoError as error:
        advice = "Ask for access on its page, and set HF_TOKEN or run `hf auth login`."
        raise FileError(what, f"{_reason(error)}. {advice}") from error
    except Exception as error:
        advice = "Check the name and revision, the network and, if it is private, HF_TOKEN."
        raise FileError(what, f"cannot fetch it ({_reason(error)}). {advice}") from error


def _reason(error: Exception) -> str:
    """Returns all of the library's message on one line, since its first is only the status."""
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__

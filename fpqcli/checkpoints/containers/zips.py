"""Members of a zip file, mapped in place where they are not compressed."""

import struct
import zipfile
import zlib
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fpqcli.checkpoints.containers import limits
from fpqcli.checkpoints.containers.archive import Loader, costly
from fpqcli.checkpoints.containers.files import File
from fpqcli.errors import DamagedError, FileError, LimitError, TruncatedError

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_STEP = 1 << 24
#: Deflate cannot do better than about 1032 to 1.
_MAX_RATIO = 1040


def matches(start: bytes) -> bool:
    """Whether a file's first bytes are those of a zip file."""
    return start[:4] in (b"PK\x03\x04", b"PK\x05\x06")


class Zip:
    """A zip file whose directory has been read. A member's checksum is verified when it is read."""

    def __init__(self, file: File) -> None:
        self.file = file
        try:
            with zipfile.ZipFile(file.stream()) as directory:
                self.members = {info.filename: info for info in directory.infolist()}
        except (
            zipfile.BadZipFile,
            OSError,
            ValueError,
            OverflowError,
            NotImplementedError,
        ) as error:
            if "not a zip file" in str(error):
                raise TruncatedError(file, "the zip directory at its end is missing") from None
            raise DamagedError(file, f"its zip directory is unreadable ({error})") from None
        self._verified: set[str] = set()

    def size(self, name: str) -> int:
        """Returns a member's uncompressed size. Raises if it is missing or cannot be read."""
        if name not in self.members:
            raise DamagedError(self.file, f"its member {name!r} is missing")
        info = self.members[name]
        if info.flag_bits & 1 or info.compress_type not in (
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
        ):
            raise FileError(
                self.file, f"{name!r} is encrypted, or compressed other than by deflate."
            )
        ratio = _MAX_RATIO if info.compress_type == zipfile.ZIP_DEFLATED else 1
        if info.file_size > info.compress_size * ratio:
            raise DamagedError(self.file, f"the size of its member {name!r} is impossible")
        self.file.require(info.header_offset, info.compress_size, f"member {name!r}")
        return info.file_size

    def read(self, name: str, count: int | None = None) -> bytes:
        """Returns a copy of a small member, or of the first `count` bytes of any member."""
        size = self.size(name)
        if count is None and size > limits.HEADER_BYTES:
            raise LimitError(self.file, f"the size in bytes of {name!r}", limits.HEADER_BYTES)
        count = size if count is None else min(count, size)
        if self.members[name].compress_type == zipfile.ZIP_STORED:
            data = self.file.read(self._start(name), count)
        else:
            data = bytes(self._inflate(name, count))
        if count == size:
            self._verify(name, zlib.crc32(data))
        return data

    def loader(self, name: str) -> Loader:
        """Returns a function that maps a member's bytes, or decompresses them if it must."""
        self.size(name)
        if self.members[name].compress_type == zipfile.ZIP_STORED:
            return partial(self._map, name)
        return costly(partial(self._decompress, name))

    def _start(self, name: str) -> int:
        info = self.members[name]
        header = self.file.read(info.header_offset, _LOCAL_HEADER.size)
        if len(header) < _LOCAL_HEADER.size or not header.startswith(b"PK\x03\x04"):
            raise DamagedError(self.file, f"the header of its member {name!r} is wrong")
        _, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        start: int = info.header_offset + len(header) + name_length + extra_length
        self.file.require(start, info.compress_size, f"member {name!r}")
        return start

    def _map(self, name: str) -> NDArray[np.uint8]:
        start, size = self._start(name), self.members[name].file_size
        if name not in self._verified:
            checksum = 0
            for at in range(0, size, _STEP):
                checksum = zlib.crc32(
                    self.file.map(start + at, min(_STEP, size - at)).data, checksum
                )
            self._verify(name, checksum)
        return self.file.map(start, size)

    def _decompress(self, name: str) -> NDArray[np.uint8]:
        data = self._inflate(name, self.members[name].file_size)
        self._verify(name, zlib.crc32(data))
        return np.frombuffer(data, np.uint8)

    def _inflate(self, name: str, count: int) -> bytearray:
        at = self._start(name)
        end = at + self.members[name].compress_size
        inflater, data = zlib.decompressobj(-zlib.MAX_WBITS), bytearray()
        try:
            while len(data) < count and at < end:
                piece = self.file.read(at, min(count + 1024, _STEP, end - at))
                data += inflater.decompress(piece, count - len(data))
                at += len(piece)
        except zlib.error as error:
            raise DamagedError(self.file, f"{name!r} does not decompress ({error})") from None
        if len(data) < count:
            raise DamagedError(self.file, f"its member {name!r} is shorter than it claims")
        return data

    def _verify(self, name: str, checksum: int) -> None:
        # torch.save can be told to leave checksums as zero.
        if self.members[name].CRC not in (0, checksum):
            raise DamagedError(self.file, f"its member {name!r} fails its checksum")
        self._verified.add(name)

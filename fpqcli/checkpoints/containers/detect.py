"""Tells a file's type by its content, and reads it."""

from fpqcli.checkpoints.containers import gguf, numpy_files, safetensors, torch_save, zips
from fpqcli.checkpoints.containers.archive import Archive
from fpqcli.checkpoints.containers.files import File
from fpqcli.checkpoints.containers.safetensors_chunks import OFFSETS_KEY, joined
from fpqcli.errors import FileError, TruncatedError

#: In a folder, an unreadable file with one of these endings is an error. Others are passed over.
EXTENSIONS = (".safetensors", ".pt", ".pth", ".ckpt", ".gguf", ".npy", ".npz")

_LFS = b"version https://git-lfs"


class NotACheckpointError(FileError):
    """The file is of no type that fpq reads."""

    def __init__(self, file: File, what: str = "not a checkpoint") -> None:
        known = "safetensors, torch.save, GGUF, .npy and .npz files, and folders of them"
        super().__init__(file, f"{what}. fpq reads {known}.")


def read_file(file: File) -> Archive:
    """Reads the header of one file of any supported type."""
    archive = read_unjoined(file)
    is_chunks = archive.container == "safetensors" and OFFSETS_KEY in archive.metadata
    return joined([archive]) if is_chunks else archive


def read_unjoined(file: File) -> Archive:
    """Like `read_file`, but leaves the chunks that one rank saved as arrays of their own."""
    start = file.read(0, 64)
    if safetensors.matches(start):
        return safetensors.read(file)
    if gguf.matches(start):
        return gguf.read(file)
    if numpy_files.matches(start):
        return numpy_files.read_npy(file)
    if torch_save.matches_legacy(start):
        return torch_save.read_legacy(file)
    if zips.matches(start):
        archive = zips.Zip(file)
        if (root := torch_save.root_of(archive)) is not None:
            return torch_save.read_zip(archive, root)
        if any(name.endswith(".npy") for name in archive.members) or not archive.members:
            return numpy_files.read_npz(archive)
        raise NotACheckpointError(file, "a zip file, but not one from torch or numpy")
    if start.startswith(_LFS):
        raise FileError(file, "this is a Git LFS pointer, not the data. Run: git lfs pull")
    if not start:
        raise FileError(file, "the file is empty. Download or copy it again.")
    if file.size <= 8 and file.label.endswith(EXTENSIONS):
        raise TruncatedError(file, f"it has only {file.size} bytes")
    if start.lstrip()[:9].lower() in (b"<!doctype", b"<html>", b"<html lan"):
        raise NotACheckpointError(file, "a web page, not a checkpoint; the download went wrong")
    raise NotACheckpointError(file)


def lacks_its_data(file: File) -> bool:
    """Whether the file is a Git LFS pointer, or is empty."""
    start = file.read(0, 64)
    return not start or start.startswith(_LFS)


def looks_like_checkpoint(file: File) -> bool:
    """Whether the file's first bytes are those of a supported type."""
    start = file.read(0, 64)
    tests = (safetensors.matches, gguf.matches, numpy_files.matches, torch_save.matches_legacy)
    if zips.matches(start):
        first_member = file.read(30, int.from_bytes(start[26:28], "little"))
        return first_member.endswith((b"/data.pkl", b".npy"))
    return any(test(start) for test in tests)

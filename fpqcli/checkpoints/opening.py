"""Opens whatever a PATH names."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from fpqcli.checkpoints import discovery
from fpqcli.checkpoints.containers import dtensors
from fpqcli.checkpoints.containers.archive import Archive, check_count
from fpqcli.checkpoints.containers.detect import EXTENSIONS
from fpqcli.checkpoints.containers.folders import Folder, LocalFolder
from fpqcli.checkpoints.containers.shards import require_indexed
from fpqcli.checkpoints.layouts import read_tensors
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo
from fpqcli.errors import FileError
from fpqcli.findings import Finding
from fpqcli.runtime.paths import expanded

#: A key of a dump's metadata. It can take megabytes for each file, and only `open_dump` reads it.
MEAN_SQUARES = "input_mean_squares"
_STEP = re.compile(r"(?<![a-z])(?:iter(?:ation)?|step|checkpoint)[_=-]?([0-9]{1,18})", re.I)
_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(@.+)?")
_DIGITS = re.compile(r"([0-9]{1,18})")


def open_checkpoint(
    location: str, scale_layout: str | None = None, trust_index: bool = True
) -> Checkpoint:
    """Opens a file, a folder or an hf:// location, and lists its tensors in natural order.

    `scale_layout` overrides the guess where a file does not say whether its scales are swizzled.
    With `trust_index`, it is an error if the index names something that is absent, or if two shards
    hold one name. Without it, such a fault is left in `Archive.index_faults` for the caller to
    report.
    """
    inputs: list[Path] = []
    folder, name = find_folder(location, inputs)
    findings: list[Finding] = list(folder.findings)
    if name:
        archives = [(name, discovery.read_member(folder, name))]
    else:
        archives = discovery.read_folder(folder, findings)

    tensors: list[TensorInfo] = []
    by_path = len(archives) > 1 or "/" in archives[0][0]
    for number, (member, archive) in enumerate(archives):
        if trust_index:
            require_indexed(archive)
        if dtensors.has_dtensors(archive):
            dtensors.keep_local_parts(archive)
        findings += archive.findings
        found = read_tensors(archive, scale_layout, findings)
        archive.metadata.pop(MEAN_SQUARES, None)
        for unread in archive.unread:
            message = f"{unread} is not part of the model's index or main file, and was not read."
            findings.append(Finding("unread-file", "warning", None, message))
        _name(found, member, archive, by_path)
        for tensor in found if number else ():
            tensor.member = number
        tensors += found
        check_count(location, len(tensors))
    tensors.sort(key=lambda tensor: natural_order(tensor.name))
    files = [file for _, archive in archives for file in archive.files]
    return Checkpoint(
        label=location,
        container=", ".join(dict.fromkeys(archive.container for _, archive in archives)),
        tensors=tensors,
        file_count=len(files),
        file_bytes=sum(file.size for file in files),
        inputs=inputs,
        metadata={key: value for _, archive in archives for key, value in archive.metadata.items()},
        findings=list(dict.fromkeys(findings)),
        archives=[(f"{member}/" if by_path else "", archive) for member, archive in archives],
        scale_layout=scale_layout,
    )


def find_folder(location: str, opened: list[Path]) -> tuple[Folder, str]:
    """Splits a location into a folder and a file name, which is empty if it names a folder."""
    if location.startswith("hf://"):
        from fpqcli.checkpoints.hub import locate

        return locate(location)
    if (path := expanded(location)).is_dir():
        return LocalFolder(path, opened), ""
    found = _HUB_NAME.fullmatch(location)
    if (
        found
        and not os.path.lexists(found[1])
        and not location.endswith((*EXTENSIONS, ".json", ".bin"))
    ):
        advice = f"For a model on the Hugging Face Hub, write hf://{location}"
        raise FileError(location, f"no such file or folder. {advice}")
    return LocalFolder(path.parent, opened), path.name


def name_without_place(tensor: TensorInfo) -> str:
    """Returns a dumped tensor's name without its step and rank."""
    name = tensor.name
    for pattern, number in ((_STEP, tensor.step), (discovery.RANK, tensor.rank)):
        for found in reversed([f for f in pattern.finditer(name) if int(f[1]) == number]):
            name = name[: found.start()].rstrip("_-") + name[found.end() :]
    parts = (part.lstrip("_-") for part in name.split("/"))
    return "/".join(part for part in parts if part and part[0] != ".") or "tensor"


def natural_order(name: str) -> list[str | int]:
    """Returns a sort key that compares numbers by value, so that layer 2 comes before layer 10."""
    parts: list[Any] = _DIGITS.split(name)
    parts[1::2] = map(int, parts[1::2])
    return parts


def _name(tensors: list[TensorInfo], member: str, archive: Archive, by_path: bool) -> None:
    """In a folder of dumps a name starts with the file's path, which gives the step and rank."""
    for tensor in tensors:
        if by_path or not tensor.name:
            place = f"{archive.files[0]}"
            tensor.step, tensor.rank = (
                _last_number(_STEP, place),
                _last_number(discovery.RANK, place),
            )
            if archive.container == dtensors.JOINED:
                tensor.rank = None
        if by_path:
            tensor.name = f"{member}/{tensor.name}" if tensor.name else member
        elif not tensor.name:
            tensor.name = PurePosixPath(member).stem or "tensor"


def _last_number(pattern: re.Pattern[str], text: str) -> int | None:
    found = pattern.findall(text)
    return int(found[-1]) if found else None

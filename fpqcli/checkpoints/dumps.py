"""A dump: the inputs and output gradients of linear layers. docs/planning.md gives the format."""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from fpqcli.checkpoints.containers import safetensors
from fpqcli.checkpoints.containers.archive import Archive, Array, is_count
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.containers.files import LocalFile, parse_json_object
from fpqcli.checkpoints.names import NameIndex
from fpqcli.checkpoints.opening import natural_order
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo
from fpqcli.errors import DamagedError, FileError

VERSION = 1
HOW_TO_CAPTURE = (
    "Make one with `fpq capture MODEL --text FILE --output DIR`, or in Python with "
    "`fpqcli.capture(model, DIR)`."
)
_MEMBER = re.compile(r"rank_[0-9]+(/step_[0-9]+\.safetensors)?")


@dataclass(frozen=True, slots=True)
class Sample:
    """Some of the tokens that a layer saw in one step, a row for each."""

    inputs: Array
    gradients: Array | None
    #: How many it saw in all.
    tokens: int


@dataclass(eq=False)
class Recording:
    """Everything about one layer."""

    in_features: int
    out_features: int
    #: Its weight is [in, out].
    input_first: bool
    #: Of every finite input, sampled or not.
    amax: float = 0.0
    samples: list[Sample] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(sample.tokens for sample in self.samples)

    @property
    def has_gradients(self) -> bool:
        return any(sample.gradients for sample in self.samples)


@dataclass
class Dump:
    label: str
    files: list[LocalFile]
    #: By the name of the layer's module.
    layers: dict[str, Recording]
    #: How many of the files have any gradient.
    backward_passes: int

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.files]

    def confirm_unchanged(self) -> None:
        for file in self.files:
            file.confirm_unchanged()

    def recordings(self, checkpoint: Checkpoint) -> dict[TensorInfo, Recording]:
        """For the weights that it has a layer for. Wrappers in either name do not matter."""
        weights = [t for t in checkpoint.tensors if len(t.shape or ()) == 2]
        own = {
            TensorInfo(member_name(name, "weight"), None, "", "plain"): layer
            for name, layer in self.layers.items()
        }
        index, found = NameIndex(weights, own), dict[TensorInfo, Recording]()
        for wanted, layer in own.items():
            if (tensor := index.named(wanted.name)) is None:
                continue
            shape = (layer.out_features, layer.in_features)[:: -1 if layer.input_first else 1]
            if tensor.shape != shape:
                sizes = f"{list(tensor.shape or ())}, but the dump's layer is {list(shape)}"
                problem = f"{tensor.name} in {checkpoint.label} is {sizes}"
                raise FileError(self.label, f"{problem}. Capture a dump from this model.")
            if found.setdefault(tensor, layer) is not layer:
                problem = f"{wanted.name} and another of its layers both fit {tensor.name}"
                raise FileError(self.label, f"{problem}. Capture the model that was saved.")
        if not found:
            problem = f"{checkpoint.label} has none of its layers, such as {min(self.layers)!r}"
            raise FileError(self.label, f"{problem}. Capture a dump from this model.")
        return found


def rank_folder(dump: Path, rank: int) -> Path:
    return dump / f"rank_{rank}"


def step_file(folder: Path, step: int) -> Path:
    return folder / f"step_{step:06}.safetensors"


def member_name(layer: str, role: str) -> str:
    """A model that is itself one linear layer has no name."""
    return f"{layer}.{role}" if layer else role


def file_metadata(layers: dict[str, dict[str, object]]) -> dict[str, str]:
    return {"fpq_dump": str(VERSION), "layers": json.dumps(layers, separators=(",", ":"))}


def why_not_a_dump(folder: Path) -> str | None:
    for path in folder.rglob("*"):
        if not _MEMBER.fullmatch(name := path.relative_to(folder).as_posix()):
            return f"it holds {name}, which is no part of a dump"
    return None


def open_dump(location: Path) -> Dump:
    """The whole folder, one rank's, or one file."""
    path = location.expanduser()
    if not path.exists():
        raise FileError(location, f"there is no such dump. {HOW_TO_CAPTURE}")
    patterns = ("step_*.safetensors", "rank_*/step_*.safetensors")
    files = [file for p in patterns for file in path.glob(p)] if path.is_dir() else [path]
    files.sort(key=lambda file: natural_order(str(file)))
    dump = Dump(str(location), list(map(LocalFile, files)), {}, 0)
    for file in dump.files:
        archive = safetensors.read(file) if safetensors.matches(file.read(0, 64)) else None
        if archive is None or "fpq_dump" not in archive.metadata:
            raise FileError(file, f"this is not a file of a dump. {HOW_TO_CAPTURE}")
        if (version := archive.metadata["fpq_dump"]) != str(VERSION):
            problem = f"it is a dump of version {version}, and this fpq reads {VERSION}"
            raise FileError(file, f"{problem}. Upgrade fpq, or capture it again.")
        layers = parse_json_object(file, archive.metadata.get("layers", ""), "its list of layers")
        samples = [_add(dump, archive, layer, fields) for layer, fields in layers.items()]
        dump.backward_passes += any(sample.gradients for sample in samples)
    if not dump.layers:
        raise FileError(location, f"it holds no captured step. {HOW_TO_CAPTURE}")
    return dump


def input_amaxes(archive: Archive) -> dict[str, float] | None:
    """Of all tokens, kept or not, by the name of the array. None if it is no file of a dump."""
    if archive.metadata.get("fpq_dump") != str(VERSION):
        return None
    dump, file = Dump("", [], {}, 0), archive.files[0]
    layers = parse_json_object(file, archive.metadata.get("layers", ""), "its list of layers")
    for name, fields in layers.items():
        _add(dump, archive, name, fields)
    return {member_name(name, "input"): float(layer.amax) for name, layer in dump.layers.items()}


def _add(dump: Dump, archive: Archive, name: str, fields: object) -> Sample:
    file = archive.files[0]

    def matrix(role: str) -> Array | None:
        entry = archive.entries.get(member_name(name, role))
        if entry is None or (
            isinstance(entry, Array) and entry.dtype in HIGH_PRECISION and len(entry.shape) == 2
        ):
            return entry
        raise DamagedError(file, f"the {role} of {name!r} is not a floating matrix")

    inputs, gradients = matrix("input"), matrix("output_grad")
    match fields:
        case {
            "tokens": tokens,
            "amax": float(amax) | int(amax),
            "out_features": width,
            "input_first": bool(input_first),
        } if (
            inputs
            and is_count(tokens)
            and is_count(width)
            and 0 < inputs.shape[0] <= tokens
            and 0 <= amax < math.inf
            and (gradients is None or gradients.shape == (inputs.shape[0], width))
        ):
            shape = inputs.shape[1], width, input_first
        case _:
            raise DamagedError(file, f"the record of {name!r} does not fit its arrays")
    layer = dump.layers.setdefault(name, Recording(*shape))
    if (layer.in_features, layer.out_features, layer.input_first) != shape:
        raise FileError(file, f"{name} has another shape in other files. Use one model's dump.")
    layer.amax = max(layer.amax, amax)
    layer.samples.append(Sample(inputs, gradients, tokens))
    return layer.samples[-1]

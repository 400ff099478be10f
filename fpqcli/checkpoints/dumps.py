"""A dump: the inputs and output gradients of linear layers. docs/planning.md gives the format."""

import base64
import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fpqcli.checkpoints.containers import safetensors
from fpqcli.checkpoints.containers.archive import Archive, Array, is_count
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.containers.files import LocalFile, parse_json_object
from fpqcli.checkpoints.names import NameIndex
from fpqcli.checkpoints.opening import MEAN_SQUARES, natural_order
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo
from fpqcli.errors import DamagedError, FileError
from fpqcli.runtime.paths import expanded

VERSION = 1
HOW_TO_CAPTURE = (
    "Make one with `fpq capture MODEL --text FILE --output DIR`, or in Python with "
    "`fpqcli.capture(model, DIR)`."
)
#: In one step's header, of which they then take 45 MB. safetensors refuses one over 100 MB.
_MOST_MEAN_SQUARES = 1 << 23
#: A rank's folder holds its steps, and perhaps the draft and the lock of a run that was killed.
_MEMBER = re.compile(r"rank_[0-9]+(/step_[0-9]+\.safetensors|/\.fpq-[0-9a-f-]+\.(tmp|lock))?")


@dataclass(frozen=True, slots=True)
class RecordedStep:
    """Some of the tokens that a layer saw in one step, a row for each."""

    inputs: Array
    gradients: Array | None
    #: How many tokens the layer saw in that step, kept or not.
    tokens: int
    #: Whether the step recorded the mean squares of all those tokens. Release 0.2.0 did not.
    is_summed: bool = False


@dataclass(eq=False)
class Recording:
    """Everything that a dump holds about one linear layer."""

    in_features: int
    out_features: int
    #: Whether its weight is stored as [in, out].
    input_first: bool
    #: The largest finite magnitude among all of its inputs, kept or not.
    amax: float = 0.0
    samples: list[RecordedStep] = field(default_factory=list)
    #: Each input column's sum of squares, over the tokens of the samples that are summed.
    squares: NDArray[np.float64] | float = 0.0

    @property
    def tokens(self) -> int:
        """The number of tokens that the layer saw, including those that were not kept."""
        return sum(sample.tokens for sample in self.samples)

    @property
    def has_gradients(self) -> bool:
        """Whether any step recorded the gradient of the layer's output."""
        return any(sample.gradients for sample in self.samples)

    def mean_squares(self) -> NDArray[np.float64]:
        """Each input column's mean square, with NaN and Inf as zero.

        It is over all the tokens, or in a step that did not record it over those that were kept.
        """
        total = np.zeros(self.in_features) + self.squares
        for sample in (sample for sample in self.samples if not sample.is_summed):
            kept = np.nan_to_num(sample.inputs.floats(), nan=0.0, posinf=0.0, neginf=0.0)
            total += sample.tokens * np.square(kept, dtype=np.float64).mean(0)
        return total / self.tokens


@dataclass
class Dump:
    """An opened dump: its files, and the recording of each layer."""

    label: str
    files: list[LocalFile]
    #: The key is the name of the layer's module.
    layers: dict[str, Recording]
    #: How many of the files have any gradient.
    backward_passes: int

    @property
    def paths(self) -> list[Path]:
        """The paths of its files."""
        return [file.path for file in self.files]

    def confirm_unchanged(self) -> None:
        """Raises if a file changed while it was read."""
        for file in self.files:
            file.confirm_unchanged()

    def recordings(self, checkpoint: Checkpoint) -> dict[TensorInfo, Recording]:
        """Pairs the checkpoint's weights with the dump's layers, ignoring wrappers in their names.

        Raises if the dump was captured from another model.
        """
        weights = [t for t in checkpoint.tensors if len(t.shape or ()) == 2]
        recorded = {
            TensorInfo(member_name(name, "weight"), None, "", "plain"): layer
            for name, layer in self.layers.items()
        }
        index, found = NameIndex(weights, recorded), dict[TensorInfo, Recording]()
        for wanted, layer in recorded.items():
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
    """Returns the folder of a dump that one rank writes to."""
    return dump / f"rank_{rank}"


def step_file(folder: Path, step: int) -> Path:
    """Returns the path of one step's file in a rank's folder."""
    return folder / f"step_{step:06}.safetensors"


def member_name(layer: str, role: str) -> str:
    """Returns the name of a layer's array. The layer has no name if it is the whole model."""
    return f"{layer}.{role}" if layer else role


def file_metadata(
    layers: dict[str, dict[str, object]], mean_squares: dict[str, NDArray[np.float32]]
) -> dict[str, str]:
    """Returns the safetensors metadata that marks a dump's file and describes its layers.

    `mean_squares` has the layers that most need them first, since the header may not hold all.
    """
    room, encoded = _MOST_MEAN_SQUARES, {}
    for name, values in mean_squares.items():
        if (room := room - len(values)) >= 0:
            encoded[name] = base64.b64encode(values.astype("<f4").tobytes()).decode()
    return {
        "fpq_dump": str(VERSION),
        "layers": json.dumps(layers, separators=(",", ":")),
        MEAN_SQUARES: json.dumps(encoded, separators=(",", ":")),
    }


def why_not_a_dump(folder: Path) -> str | None:
    """Names something in the folder that is no part of a dump, or returns None."""
    for path in folder.rglob("*"):
        if not _MEMBER.fullmatch(name := path.relative_to(folder).as_posix()):
            return f"it holds {name}, which is no part of a dump"
    return None


def open_dump(location: Path) -> Dump:
    """Opens a dump's folder, the folder of one rank, or the file of one step."""
    path = expanded(location)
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
        samples = _add_layers(dump, archive)
        dump.backward_passes += any(sample.gradients for sample in samples)
    if not dump.layers:
        raise FileError(location, f"it holds no captured step. {HOW_TO_CAPTURE}")
    return dump


def input_amaxes(archive: Archive) -> dict[str, float] | None:
    """Returns the amax of each input array, or None if the archive is not a dump's file.

    An amax covers every token that the layer saw, including those that were not kept.
    """
    if archive.metadata.get("fpq_dump") != str(VERSION):
        return None
    _add_layers(dump := Dump("", [], {}, 0), archive)
    return {member_name(name, "input"): float(layer.amax) for name, layer in dump.layers.items()}


def _add_layers(dump: Dump, archive: Archive) -> list[RecordedStep]:
    text = archive.metadata.get("layers", "")
    layers = parse_json_object(archive.files[0], text, "its list of layers")
    text = archive.metadata.get(MEAN_SQUARES, "{}")
    means = parse_json_object(archive.files[0], text, "its list of mean squares")
    return [_add(dump, archive, name, fields, means.get(name)) for name, fields in layers.items()]


def _decoded(text: object, width: int) -> NDArray[np.float64] | None:
    """A layer's mean squares, or None unless they are sound and fit its inputs."""
    try:
        values = np.frombuffer(base64.b64decode(str(text), validate=True), "<f4")
    except ValueError:
        return None
    is_sound = len(values) == width and (np.isfinite(values) & (values >= 0)).all()
    return values.astype(np.float64) if is_sound else None


def _add(dump: Dump, archive: Archive, name: str, fields: object, mean: object) -> RecordedStep:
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
    # Where they are absent or do not fit, the rows that were kept stand in for them.
    if (squares := _decoded(mean, layer.in_features) if mean else None) is not None:
        layer.squares = layer.squares + tokens * squares
    layer.samples.append(RecordedStep(inputs, gradients, tokens, squares is not None))
    return layer.samples[-1]

"""The record of a layout in which `fpq quantize` can write a model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import Format, Pair
from fpqcli.checkpoints.tensors import Checkpoint
from fpqcli.checkpoints.writing.header import HeaderEntry
from fpqcli.engines.fusion import Fusions
from fpqcli.families.family import Family
from fpqcli.quantizing.stacks import Stack


class WrittenScheme(NamedTuple):
    """The format that a layer is written in, and whether its inputs are quantized too."""

    format: Format
    #: Whether the layer's inputs are quantized too.
    activations: bool


class Arrays(NamedTuple):
    """The arrays that stand for one quantized layer in the file."""

    codes: HeaderEntry
    scales: HeaderEntry
    tensor_scale: HeaderEntry | None
    input_scale: HeaderEntry | None


class Contents(NamedTuple):
    """What a `quantization_config` has to describe."""

    #: Its tensors are those that are written, before they are quantized.
    checkpoint: Checkpoint
    #: The scheme of each quantized weight, by name.
    schemes: Mapping[str, WrittenScheme]
    stacks: Sequence[Stack]
    fusions: Fusions
    has_fp8_cache: bool


@dataclass(frozen=True, kw_only=True)
class Target:
    """One layout: the schemes that it holds, its arrays, and its configuration."""

    #: The `quant_method` of its configuration.
    method: str
    #: What messages call it, and how they list its formats.
    label: str
    formats_text: str
    #: Whether to write a model in it, given the names of the formats that its layers are offered.
    suits: Callable[[Family, Collection[str]], bool]
    can_hold: Callable[[Format], bool]
    #: The arrays of a weight, from its name, its shape and its scheme.
    arrays_of: Callable[[str, Pair, WrittenScheme], Arrays]
    #: The stored form of a tensor scale, from the amax and the largest block scale.
    tensor_scale: Callable[[float, float], NDArray[np.float32]]
    quantization_config: Callable[[Contents], dict[str, Any]]
    #: The stored form of an input scale, from the inputs' amax and the weight's format.
    input_scale: Callable[[float, Format], NDArray[np.float32]] | None = None
    #: Whether it can say that layers' inputs, or the KV cache, are quantized.
    holds_activations: bool = True
    #: Gives the codes and scales of a whole stack. A layout that has this keeps experts stacked,
    #: and quantizes all of them and nothing else.
    stack_arrays: Callable[[Stack], tuple[HeaderEntry, HeaderEntry]] | None = None

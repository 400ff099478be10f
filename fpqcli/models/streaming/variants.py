"""Describes one way to run a model: its checkpoint, and how each layer is quantized."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fpq_kernels.internal import Format
from fpqcli.checkpoints.tensors import Checkpoint, model_config
from fpqcli.models.sources import Source


@dataclass(frozen=True, eq=False)
class Scheme:
    """What is done to one linear layer. The default leaves it as its checkpoint has it."""

    #: The format that its weight is simulated in.
    format: Format | None = None
    #: Gives a band of that weight, decoded, from the band's rows and their original values.
    round_weight: Callable[[slice, Tensor], Tensor] | None = None
    #: Multiplies a stored weight, where an engine would decode it by another layer's tensor scale.
    gain: float = 1.0
    #: The format of its inputs, and their calibrated range. None is each sequence's own.
    input_format: str | None = None
    input_amax: float | None = None
    #: Multiplies each input channel first, as AWQ does.
    input_factors: NDArray[np.float32] | None = None
    #: Gives the factors that a smoothing multiplied the original's rows and columns by.
    smoothing: Callable[[], tuple[ArrayLike, ArrayLike]] | None = None


PLAIN = Scheme()


class KvCache(NamedTuple):
    """How keys and values are stored."""

    #: "fp8" or "nvfp4".
    format: str
    #: By the number of a block, the tensor scales of keys and of values. An absent one is 1.
    scales: Mapping[int, tuple[ArrayLike, ArrayLike]]


@dataclass(eq=False)
class Variant:
    """A model to run."""

    name: str
    checkpoint: Checkpoint
    #: The contents of a config.json.
    config: dict[str, Any]
    scheme_of: Callable[[Source], Scheme] = lambda _: PLAIN
    kv_cache: KvCache | None = None
    #: What chose its codes, if that is known, and the bytes of its weight files.
    method: str | None = None
    model_bytes: int = 0

    @classmethod
    def plain(cls, checkpoint: Checkpoint) -> "Variant":
        """A checkpoint with any quantized weight decoded, and no input quantized."""
        return cls("original", checkpoint, model_config(checkpoint))

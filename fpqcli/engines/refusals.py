"""The schemes that one engine refuses or runs wrongly, though another loads them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fpqcli.engines import ENGINES
from fpqcli.families.family import Stacks


class Use(NamedTuple):
    """How a checkpoint uses a format, as far as it matters to an engine."""

    #: The configuration's `quant_method`.
    method: str
    #: The format's name without its options.
    family: str
    weight_only: bool
    #: "linear", "experts" or "embedding".
    layer: str
    #: Whether other layers of the checkpoint have another scheme.
    is_mixed: bool = False
    #: How the model's family stacks its experts, if it does.
    stacks: Stacks | None = None


class _Refusal(NamedTuple):
    engine: str
    #: Ends a sentence that starts with the engine's name.
    words: str
    #: It applies to a use that fits all of these. An empty tuple, or None, fits any.
    methods: tuple[str, ...] = ("compressed-tensors",)
    families: tuple[str, ...] = ()
    weight_only: bool | None = None
    layers: tuple[str, ...] = ()
    is_mixed: bool | None = None
    stacks: Callable[[Stacks], bool] = lambda _: True


_MX = ("mxfp8", "mxfp4")
#: transformers: quantizers/auto.py, quantizers/base.py, conversion_mapping.py, and the decoding of
#: experts in its compressed-tensors loader.
#: vLLM and SGLang: compressed_tensors/compressed_tensors.py in their layers/quantization/.
#: TensorRT-LLM: `update_quant_config_from_compressed_tensors`.
_REFUSALS = (
    _Refusal("transformers", "has no loader for ModelOpt's checkpoints", ("modelopt",)),
    _Refusal(
        "transformers",
        "misreads NVFP4 and MXFP8 experts",
        families=("nvfp4", "mxfp8"),
        layers=("experts",),
        stacks=lambda stacks: not stacks.is_always_split,
    ),
    _Refusal(
        "transformers",
        "does not stack this model's experts again once they are split",
        layers=("experts",),
        stacks=lambda stacks: stacks.is_never_restacked,
    ),
    _Refusal("vllm", "runs weight-only MX with quantized inputs", families=_MX, weight_only=True),
    _Refusal("vllm", "refuses a floating-point quantized embedding", layers=("embedding",)),
    _Refusal("sglang", "refuses weight-only MXFP8", families=("mxfp8",), weight_only=True),
    _Refusal("sglang", "refuses MXFP8 experts", families=("mxfp8",), layers=("experts",)),
    _Refusal("sglang", "has no quantized embedding", layers=("embedding",)),
    _Refusal("trtllm", "refuses MXFP8 from compressed-tensors", families=("mxfp8",)),
    _Refusal("trtllm", "takes only one floating-point scheme for a model", is_mixed=True),
    _Refusal("trtllm", "refuses weight-only NVFP4", families=("nvfp4",), weight_only=True),
    _Refusal("trtllm", "has no quantized embedding", layers=("embedding",)),
    _Refusal("trtllm", "has no loader for Quark's checkpoints", ("quark",)),
)


def refusals(engine: str, use: Use) -> Iterator[str]:
    """Yields a sentence, without its full stop, for each reason why an engine cannot serve this."""
    for row in _REFUSALS:
        lists = (row.methods, use.method), (row.families, use.family), (row.layers, use.layer)
        fits = all(not allowed or value in allowed for allowed, value in lists)
        fits &= row.weight_only in (None, use.weight_only) and row.is_mixed in (None, use.is_mixed)
        if row.engine == engine and fits and row.stacks(use.stacks or Stacks()):
            yield f"{ENGINES[engine]} {row.words}"

"""The schemes that one engine refuses or runs wrongly, though another loads them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from fpqcli.engines import ENGINES
from fpqcli.engines.roles import expert_block
from fpqcli.families.family import Family, Stacks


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
    is_mixed: bool
    model: Family
    #: Whether the file holds these experts as a stack.
    is_stack: bool = False
    #: Whether the layer's inputs are a multiple of 64, as GGUF's blocks of NVFP4 need.
    fits_gguf: bool = True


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
    when: Callable[[Use], bool] = lambda _: True


_MX = ("mxfp8", "mxfp4")
#: transformers: quantizers/auto.py, quantizers/base.py, conversion_mapping.py, and the decoding of
#: experts in its compressed-tensors loader.
#: vLLM and SGLang: compressed_tensors/compressed_tensors.py in their layers/quantization/.
#: llama.cpp: conversion/base.py.
#: TensorRT-LLM: `update_quant_config_from_compressed_tensors`.
_REFUSALS = (
    _Refusal("transformers", "has no loader for ModelOpt's checkpoints", ("modelopt",)),
    _Refusal(
        "transformers",
        "misreads NVFP4 and MXFP8 experts",
        families=("nvfp4", "mxfp8"),
        layers=("experts",),
        when=lambda use: not (use.model.stacks or Stacks()).is_always_split,
    ),
    _Refusal(
        "transformers",
        "does not stack this model's experts again once they are split",
        layers=("experts",),
        when=lambda use: (use.model.stacks or Stacks()).is_never_restacked,
    ),
    _Refusal(
        "vllm",
        "runs weight-only MX with quantized inputs",
        families=_MX,
        weight_only=True,
        when=lambda use: (use.family, use.layer) != ("mxfp4", "experts"),
    ),
    *(
        _Refusal(
            engine,
            "loads this model's quantized experts only one by one, and has no place for a stack",
            ("modelopt", "compressed-tensors"),
            ("nvfp4", *_MX),
            when=lambda use: (
                use.is_stack and bool(use.model.stacks) and not use.model.loads_quantized_stacks
            ),
        )
        for engine in ("vllm", "sglang")
    ),
    _Refusal("vllm", "refuses a floating-point quantized embedding", layers=("embedding",)),
    _Refusal("sglang", "refuses weight-only MXFP8", families=("mxfp8",), weight_only=True),
    _Refusal("sglang", "refuses MXFP8 experts", families=("mxfp8",), layers=("experts",)),
    _Refusal(
        "sglang",
        "skips this model's MXFP4 experts, which then stay zero",
        families=("mxfp4",),
        layers=("experts",),
        when=lambda use: use.model.skips_mxfp4_experts,
    ),
    _Refusal("sglang", "has no quantized embedding", layers=("embedding",)),
    _Refusal("trtllm", "refuses MXFP8 from compressed-tensors", families=("mxfp8",)),
    _Refusal("trtllm", "takes only one floating-point scheme for a model", is_mixed=True),
    _Refusal("trtllm", "refuses weight-only NVFP4", families=("nvfp4",), weight_only=True),
    _Refusal("trtllm", "has no quantized embedding", layers=("embedding",)),
    _Refusal("trtllm", "has no loader for Quark's checkpoints", ("quark",)),
    _Refusal("llama.cpp", "cannot convert MXFP8 or MXFP4 from compressed-tensors", families=_MX),
    _Refusal(
        "llama.cpp",
        "needs a multiple of 64 inputs in an NVFP4 layer",
        (),
        ("nvfp4",),
        when=lambda use: not use.fits_gguf,
    ),
    _Refusal("llama.cpp", "has no converter for Quark's checkpoints", ("quark",)),
)


def refusals(engine: str, use: Use) -> Iterator[str]:
    """Yields a sentence, without its full stop, for each reason why an engine cannot serve this."""
    for row in _REFUSALS:
        lists = (row.methods, use.method), (row.families, use.family), (row.layers, use.layer)
        fits = all(not allowed or value in allowed for allowed, value in lists)
        fits &= row.weight_only in (None, use.weight_only) and row.is_mixed in (None, use.is_mixed)
        if row.engine == engine and fits and row.when(use):
            yield f"{ENGINES[engine]} {row.words}"


def cache_refusals(engine: str, scheme: Mapping[str, Any]) -> Iterator[str]:
    """The same for a `kv_cache_scheme` of compressed-tensors, by vLLM's check of it."""
    is_fp8 = (scheme.get("type"), scheme.get("num_bits")) == ("float", 8) and scheme.get(
        "symmetric"
    )
    if (
        engine == "vllm"
        and scheme
        and not (is_fp8 and scheme.get("strategy") in ("tensor", "attn_head"))
    ):
        yield (
            "vLLM takes only a KV cache of symmetric FP8, with a scale for the tensor or each head"
        )


def shared_expert_refusals(
    engine: str, method: str, model: Family, formats: Mapping[str, object]
) -> Iterator[tuple[str, str]]:
    """Yields a reason and a layer. `formats` has each tensor's, or None if it is not quantized."""
    if engine == "sglang" and method == "compressed-tensors" and model.fuses_shared_expert:
        weights = {name: fmt for name, fmt in formats.items() if name.endswith("_proj.weight")}
        routed = {block: fmt for name, fmt in weights.items() if (block := expert_block(name))}
        for name, fmt in weights.items():
            parent, is_shared, _ = name.partition(".shared_experts.")
            both = {fmt, routed.get(f"{parent}.experts", fmt)}
            if (
                is_shared
                and len(both) > 1
                and (None not in both or model.fuses_shared_expert == "always")
            ):
                yield (
                    "SGLang fuses the shared expert with the routed ones, whose format is another",
                    name,
                )

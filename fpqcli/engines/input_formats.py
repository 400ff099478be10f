"""The format in which engines quantize a layer's inputs, from each exporter's words for it.

A result is the name of a format, or "" for high precision. Words that fpq has no format for come
back as they are, so that whoever needs them can refuse them by name.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from fpq_kernels.internal import Format, Pair

#: compressed-tensors and Quark round an MXFP4 block's amax before they take its exponent.
_MXFP4 = "mxfp4:even"
_FP8_SCALES = {"tensor": "fp8", "token": "fp8:row", "channel": "fp8:row"}
_FP8_GROUPS = {32: "mxfp8", 128: "fp8:1x128"}
_MODELOPT = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8:row",
    "MXFP8": "mxfp8",
    "MXFP4": _MXFP4,
}


def beside(weight: Format) -> str:
    """The inputs that go with a weight of this format, whatever chose that weight's scales."""
    if weight.family == "fp8":
        blocks = (
            f":1x{weight.block_cols}" if weight.block_cols else ":row" * (not weight.is_one_block)
        )
        return f"fp8:{weight.element.name}{blocks}"
    return {"mxfp4": _MXFP4, "nvfp4": "nvfp4"}.get(
        weight.family, f"{weight.family}:{weight.element.name}"
    )


def of_compressed_tensors(inputs: Mapping[str, Any]) -> str:
    """Reads the `input_activations` of a group."""
    kind, bits, strategy = (str(inputs.get(key)) for key in ("type", "num_bits", "strategy"))
    return (
        _of_words(kind == "float", bits, strategy, inputs.get("group_size"), f"{kind}{bits}")
        if inputs
        else ""
    )


def of_quark(stages: Sequence[Mapping[str, Any]]) -> str:
    """Reads the `input_tensors` of a layer. NVFP4 has a second stage for its scales."""
    if not stages:
        return ""
    dtype, strategy = (
        str(stages[0].get("dtype")),
        str(stages[0].get("qscheme")).removeprefix("per_"),
    )
    if dtype.startswith("fp6_"):
        return f"mxfp6:{dtype[4:]}:even"
    strategy = "tensor_group" if len(stages) > 1 else strategy
    return _of_words(
        dtype in ("fp4", "fp8_e4m3"), dtype[2:3], strategy, stages[0].get("group_size"), dtype
    )


def of_modelopt(algorithm: str) -> str:
    """Reads a `quant_algo`."""
    if algorithm.startswith(("W4A16", "W8A16")) or algorithm.endswith("_WO"):
        return ""
    if algorithm.startswith("W4A8"):
        return "mxfp8" if algorithm.endswith("MXFP8") else "fp8"
    return "nvfp4" if algorithm.startswith("NVFP4") else _MODELOPT.get(algorithm, algorithm)


def of_fp8(is_static: bool, tile: Pair | None, scale_format: object) -> str:
    """Reads the settings of `quant_method` fp8."""
    if is_static or tile is None:
        return "fp8" if is_static else "fp8:row"
    return "mxfp8" if tile == (1, 32) else f"fp8{':pow2' * (scale_format == 'ue8m0')}:1x{tile[1]}"


def _of_words(is_float: bool, bits: str, strategy: str, group: object, words: str) -> str:
    if is_float and bits == "4":
        return "nvfp4" if strategy == "tensor_group" else _MXFP4
    if is_float and bits == "8":
        return _FP8_SCALES.get(strategy) or _FP8_GROUPS.get(
            group if type(group) is int else 0, f"{words} by {strategy}"
        )
    return words

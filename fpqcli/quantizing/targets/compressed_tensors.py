"""The compressed-tensors layout: the arrays of a layer, and the `quantization_config`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import E2M1, E4M3, FLOAT32_MAX, WHOLE, Format, Pair, ceil_div
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.writing.header import HeaderEntry
from fpqcli.engines.fusion import Fusions
from fpqcli.engines.roles import expert_block, is_embedding, is_head, module_of
from fpqcli.engines.target_patterns import knows_all_unquantized, may_match_loosely, target_patterns
from fpqcli.quantizing.targets.target import Arrays, Contents, Target, WrittenScheme

#: By the element, the width of a block and the dtype of its scale.
_LAYOUTS = {
    (E2M1, 16, "float8_e4m3fn"): "nvfp4-pack-quantized",
    (E2M1, 32, "float8_e8m0fnu"): "mxfp4-pack-quantized",
    (E4M3, 32, "float8_e8m0fnu"): "mxfp8-quantized",
}
#: For FP8 with fp32 scales, by its block: the settings of the weights, and those of the inputs that
#: engines pair with them.
_FP8: dict[Pair, tuple[dict[str, Any], dict[str, Any]]] = {
    (WHOLE, WHOLE): ({"strategy": "tensor"}, {"strategy": "tensor"}),
    (1, WHOLE): ({"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
    (128, 128): (
        {"strategy": "block", "block_structure": [128, 128]},
        {"strategy": "group", "group_size": 128, "dynamic": True},
    ),
}
#: The `kv_cache_scheme` of an FP8 cache with one stored scale for its keys and one for its values.
_FP8_CACHE = {
    "num_bits": 8,
    "type": "float",
    "symmetric": True,
    "strategy": "tensor",
    "dynamic": False,
}


def can_hold(fmt: Format) -> bool:
    """Whether the layout can store a format. Options that only choose the codes do not matter."""
    return _layout(fmt) is not None and not (fmt.rht or fmt.row_scaled)


def arrays_of(name: str, shape: Pair, scheme: WrittenScheme) -> Arrays:
    """The names, dtypes and shapes of the arrays of the weight `name`."""
    fmt, (rows, cols), module = scheme.format, shape, module_of(name)
    if fmt.family == "fp8":
        grid = (
            (1,)
            if fmt.is_one_block
            else (ceil_div(rows, fmt.block_rows), ceil_div(cols, fmt.block_cols or cols))
        )
        is_static = fmt.is_one_block and scheme.activations
        inputs = HeaderEntry(f"{module}.input_scale", "float32", (1,)) if is_static else None
        codes = HeaderEntry(name, fmt.element.dtype, shape)
        return Arrays(codes, HeaderEntry(f"{name}_scale", "float32", grid), None, inputs)
    two_level = fmt.has_tensor_scale
    return Arrays(
        HeaderEntry(f"{name}_packed", "uint8", (rows, cols // 2))
        if fmt.element is E2M1
        else HeaderEntry(name, fmt.element.dtype, shape),
        HeaderEntry(f"{name}_scale", _scale_dtype(fmt), (rows, cols // fmt.block_cols)),
        HeaderEntry(f"{name}_global_scale", "float32", (1,)) if two_level else None,
        HeaderEntry(f"{module}.input_global_scale", "float32", (1,))
        if two_level and scheme.activations
        else None,
    )


def global_scale(amax: float, scale_max: float) -> NDArray[np.float32]:
    """The tensor scale as this layout stores it: the factor that a reader divides by."""
    with np.errstate(all="ignore"):
        scale = np.float32(E2M1.max * scale_max) / np.array([amax], np.float32)
    return np.minimum(scale, np.float32(FLOAT32_MAX)) if amax else np.ones(1, np.float32)


def input_scale(amax: float, fmt: Format) -> NDArray[np.float32]:
    """The stored scale of a layer's inputs. It multiplies in FP8, and divides in NVFP4."""
    if fmt.family == "fp8":
        return np.array([amax / E4M3.max or 1.0], np.float32)
    return global_scale(amax, E4M3.max)


def quantization_config(contents: Contents) -> dict[str, Any]:
    """Targets the class nn.Linear if all that stay are certain to be known by their names.

    Otherwise every target is a name. Beside a class, vLLM would take the class's scheme for a
    fused layer.
    """
    schemes, fusions, left = contents.schemes, contents.fusions, _unquantized(contents)
    every_linear = knows_all_unquantized(contents.checkpoint, left) and not any(
        is_head(name) or is_embedding(name) for name in schemes
    )
    groups: dict[tuple[str | None, bool, object], list[str]] = defaultdict(list)
    # transformers takes the experts' scheme from the first group whose pattern says "experts".
    for name in sorted(schemes, key=lambda name: not expert_block(name)):
        fmt, both = schemes[name]
        groups[_layout(fmt), both, fmt.family == "fp8" and (fmt.block_rows, fmt.block_cols)].append(
            name
        )
    by_class = every_linear and len(groups) == 1
    modules = {module_of(name) for name in (*schemes, *left)}
    loose = may_match_loosely(modules)
    ignore = target_patterns(_with_fused(left, fusions), loose)
    layouts = {layout for layout, *_ in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{n}": {
                "format": layout,
                "targets": ["Linear"]
                if by_class
                else target_patterns(_with_fused(names, fusions), loose),
                "weights": _arguments(schemes[names[0]].format, False),
                "input_activations": _arguments(schemes[names[0]].format, True) if both else None,
                "output_activations": None,
            }
            for n, ((layout, both, _), names) in enumerate(groups.items())
        },
        "ignore": list(dict.fromkeys(ignore + ["lm_head"] * by_class)),
        "kv_cache_scheme": _FP8_CACHE if contents.has_fp8_cache else None,
    }


def _unquantized(contents: Contents) -> list[str]:
    left = [
        t.name
        for t in contents.checkpoint.tensors
        if t.name not in contents.schemes
        and t.dtype in HIGH_PRECISION
        and ((len(t.shape or ()) == 2 and t.name.endswith(".weight")) or t.view.parts > 1)
    ]
    # Engines ask about a stack by the names of its first expert, whatever the file calls it.
    asked = {stack.tensor.name: stack.experts[0][0].name for stack in contents.stacks}
    return left + [asked[name] for name in left if name in asked and not expert_block(name)]


def _with_fused(names: Sequence[str], fusions: Fusions) -> list[str]:
    """Adds the names of the fused layers, since SGLang, and vLLM for some, look up only those."""
    modules = (module_of(name) for name in names if not expert_block(name))
    return [*names, *(fused for module in modules for fused in fusions.fused_names(module))]


def _layout(fmt: Format) -> str | None:
    if fmt.family == "fp8" and fmt.element is E4M3 and (fmt.block_rows, fmt.block_cols) in _FP8:
        return "float-quantized"
    return _LAYOUTS.get((fmt.element, fmt.block_cols, fmt.scale_dtype))


def _scale_dtype(fmt: Format) -> str:
    return fmt.scale_dtype if fmt.has_tensor_scale else "uint8"


def _arguments(fmt: Format, for_inputs: bool) -> dict[str, Any]:
    usual = {"num_bits": fmt.element.bits, "type": "float", "symmetric": True, "dynamic": False}
    if fmt.family == "fp8":
        return usual | _FP8[fmt.block_rows, fmt.block_cols][for_inputs]
    return usual | {
        "strategy": "tensor_group" if fmt.has_tensor_scale else "group",
        "group_size": fmt.block_cols,
        # "local": the block scales are found at run time, under a stored tensor scale.
        "dynamic": for_inputs and ("local" if fmt.has_tensor_scale else True),
        "scale_dtype": f"torch.{_scale_dtype(fmt)}",
    }


TARGET = Target(
    method="compressed-tensors",
    label="compressed-tensors",
    formats_text="nvfp4, mxfp8, mxfp4, fp8, fp8:row or fp8:128x128",
    suits=lambda family, formats: True,
    can_hold=can_hold,
    arrays_of=arrays_of,
    tensor_scale=global_scale,
    input_scale=input_scale,
    quantization_config=quantization_config,
)

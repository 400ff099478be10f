"""What an exporter did to a weight before quantizing it, whichever layout holds the result."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.layouts.pool import Pool, table
from fpqcli.checkpoints.layouts.rotations import mark_rotations
from fpqcli.checkpoints.tensors import Rescaling
from fpqcli.families import family_of

_PROJECTION = re.compile(r"(.*\.)(self_attn|mlp)\.(q|k|v|gate|up)_proj\.weight")
_NORMS = {"self_attn": "input_layernorm", "mlp": "post_attention_layernorm"}
#: A key of config.json. It lists the norms into which `fpq quantize` folded a smoothing.
SMOOTHED_NORMS = "fpq_smoothed_norms"


def sole_norm(names: Sequence[str], config: Mapping[str, Any]) -> str | None:
    """The norm that feeds these weights' layers and no other, if a factor can be folded into it."""
    found = [match.groups() for name in names if (match := _PROJECTION.fullmatch(name))]
    roles = sorted(role for _, _, role in found)
    # The type of a text model does not count, since the towers beside it have other norms.
    is_plain = family_of(str(config.get("model_type"))).has_plain_norms
    return (
        _norm_before(names[0]) if is_plain and roles in (["k", "q", "v"], ["gate", "up"]) else None
    )


def _norm_before(name: str) -> str | None:
    found = _PROJECTION.fullmatch(name)
    return f"{found[1]}{_NORMS[found[2]]}.weight" if found else None


def mark_rescalings(pool: Pool) -> None:
    """Sets `rescaling` on each weight that the file says AWQ, smoothing or a rotation changed."""
    if transforms := table(pool.quantization.get("transform_config")):
        mark_rotations(pool, transforms)
    marks = (".pre_quant_scale", ".svdquant_lora_a")
    settings = str([pool.quantization.get(key) for key in ("quant_algo", "quantized_layers")])
    is_possible = (
        "AWQ" in settings
        or "_SQ" in settings
        or any(name.endswith(marks) for name in pool.archive.entries)
    )
    for tensor in pool.tensors if is_possible else ():
        if tensor.copies:
            tensor.rescaling = tensor.rescaling or _recorded(pool, tensor.name)
    if isinstance(smoothed := pool.config.get(SMOOTHED_NORMS), list):
        for tensor in pool.tensors:
            if tensor.copies and (norm := _norm_before(tensor.name)) and norm in smoothed:
                tensor.rescaling = tensor.rescaling or Rescaling("a smoothing factor", True)


def _recorded(pool: Pool, name: str) -> Rescaling | None:
    """AWQ multiplies a weight's columns by a factor, and divides the layer's input by it."""
    module, entries = name.removesuffix(".weight"), pool.archive.entries
    layer = table(table(pool.quantization.get("quantized_layers")).get(module))
    algorithm = str(layer.get("quant_algo", pool.quantization.get("quant_algo")))
    if f"{module}.svdquant_lora_a" in entries:
        return Rescaling("a low-rank correction")
    if isinstance(factors := entries.get(f"{module}.pre_quant_scale"), Array):
        return Rescaling("an AWQ factor", True, factors)
    return Rescaling("an AWQ factor", True) if "AWQ" in algorithm or "_SQ" in algorithm else None

"""What an exporter did to a weight before quantizing it, whichever layout holds the result."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.layouts.pool import Pool, table
from fpqcli.checkpoints.tensors import Rescaling
from fpqcli.families import family_of

AWQ_FACTOR = "an AWQ factor"
_PROJECTION = re.compile(r"(.*\.)(self_attn|mlp)\.(q|k|v|o|gate|up|down)_proj\.weight")
_NORMS = {"self_attn": "input_layernorm", "mlp": "post_attention_layernorm"}
#: A layer whose input factor is not stored had it folded into the rows of this earlier one.
_FOLDED_INTO = {"o": "v", "down": "up"}
#: A key of config.json. It lists the norms into which `fpq quantize` folded a smoothing.
SMOOTHED_NORMS = "fpq_smoothed_norms"


def sole_norm(names: Sequence[str], config: Mapping[str, Any]) -> str | None:
    """The norm that feeds these weights' layers and no other, if a factor can be folded into it."""
    found = [match.groups() for name in names if (match := _PROJECTION.fullmatch(name))]
    roles = sorted(role for _, _, role in found)
    if not _has_plain_norms(config) or roles not in (["k", "q", "v"], ["gate", "up"]):
        return None
    return _norm_before(names[0])


def _has_plain_norms(config: Mapping[str, Any]) -> bool:
    """The type of a text model does not count, since the towers beside it have other norms."""
    return family_of(str(config.get("model_type"))).has_plain_norms


def _norm_before(name: str) -> str | None:
    found = _PROJECTION.fullmatch(name)
    return (
        f"{found[1]}{_NORMS[found[2]]}.weight" if found and found[3] not in _FOLDED_INTO else None
    )


def mark_rescalings(pool: Pool) -> None:
    """Sets `rescaling` on each weight that AWQ, smoothing or a rotation has changed."""
    marks = (".pre_quant_scale", ".svdquant_lora_a")
    settings = str([pool.quantization.get(key) for key in ("quant_algo", "quantized_layers")])
    is_possible = (
        "AWQ" in settings
        or "_SQ" in settings
        or pool.quantization.get("transform_config")
        or any(name.endswith(marks) for name in pool.archive.entries)
    )
    for tensor in pool.tensors if is_possible else ():
        if tensor.copies:
            tensor.rescaling = tensor.rescaling or _recorded(pool, tensor.name)
    if isinstance(smoothed := pool.config.get(SMOOTHED_NORMS), list):
        for tensor in pool.tensors:
            if tensor.copies and (norm := _norm_before(tensor.name)) and norm in smoothed:
                tensor.rescaling = tensor.rescaling or Rescaling("a smoothing factor", norm=norm)


def _recorded(pool: Pool, name: str) -> Rescaling | None:
    """AWQ multiplies a weight's columns by a factor, and divides the layer's input by it."""
    if table(pool.quantization.get("transform_config")):
        return Rescaling("a rotation")
    module = name.removesuffix(".weight")
    layer = table(table(pool.quantization.get("quantized_layers")).get(module))
    algorithm = str(layer.get("quant_algo", pool.quantization.get("quant_algo")))
    entries = pool.archive.entries
    if f"{module}.svdquant_lora_a" in entries:
        return Rescaling("a low-rank correction")
    factors = entries.get(f"{module}.pre_quant_scale")
    stored = Rescaling(AWQ_FACTOR, factors if isinstance(factors, Array) else None)
    if "AWQ" not in algorithm and "_SQ" not in algorithm:
        return stored if stored.factors else None
    found = _PROJECTION.fullmatch(name)
    if not found:
        return stored
    prefix, block, role = found.groups()
    for later, earlier in _FOLDED_INTO.items():
        if role == earlier and f"{prefix}{block}.{later}_proj.pre_quant_scale" not in entries:
            return Rescaling(AWQ_FACTOR)
    if stored.factors or role in _FOLDED_INTO or not _has_plain_norms(pool.config):
        return stored
    return Rescaling(AWQ_FACTOR, norm=_norm_before(name))

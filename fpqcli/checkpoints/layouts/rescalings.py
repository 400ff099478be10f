"""What an exporter did to a weight before quantizing it, whichever layout holds the result."""

import re

from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.layouts.pool import Pool, table
from fpqcli.checkpoints.tensors import Rescaling

AWQ_FACTOR = "an AWQ factor"
_PROJECTION = re.compile(r"(.*\.)(self_attn|mlp)\.(q|k|v|o|gate|up|down)_proj\.weight")
_NORMS = {"self_attn": "input_layernorm", "mlp": "post_attention_layernorm"}
#: A layer whose input factor is not stored had it folded into the rows of this earlier one.
_FOLDED_INTO = {"o": "v", "down": "up"}
#: Families whose norms multiply by their weight itself, not by one plus it.
_PLAIN_NORMS = ("llama", "mistral", "qwen2", "qwen3", "phi3", "granite")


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
    own = Rescaling(AWQ_FACTOR, factors if isinstance(factors, Array) else None)
    if "AWQ" not in algorithm and "_SQ" not in algorithm:
        return own if own.factors else None
    found = _PROJECTION.fullmatch(name)
    if not found:
        return own
    prefix, block, role = found.groups()
    for later, earlier in _FOLDED_INTO.items():
        if role == earlier and f"{prefix}{block}.{later}_proj.pre_quant_scale" not in entries:
            return Rescaling(AWQ_FACTOR)
    if own.factors or role in _FOLDED_INTO or pool.config.get("model_type") not in _PLAIN_NORMS:
        return own
    return Rescaling(AWQ_FACTOR, norm=f"{prefix}{_NORMS[block]}.weight")

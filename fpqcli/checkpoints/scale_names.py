"""Which weight a scale belongs to, by its name."""

import re

from fpqcli.checkpoints.tensors import TensorInfo

#: After an underscore only a stack of experts has scales. Gemma's `correct_output_scale` is none.
_JOINT = r"(^|[./]_?|((?<=proj)|(?<=w13)|(?<=w2))_)"
_INPUT = re.compile(
    _JOINT + r"(input_(global_)?scale(_2|_inv)?|scale_input|activation_scale|qscale_act)$"
)
_ACTIVATION = re.compile(
    _JOINT + r"((input|output|k|v|q|prob|pre_quant)_(global_)?scale(_2|_inv|_ub)?|scale_input"
    r"|activation_scale|qscale_act)$"
)
_WEIGHT = re.compile(
    r"(\._?weight_(global_|per_tensor_)?scale(_2|_inv)?|\.scale_weight|_weight_scale(_2)?"
    r"|\.qscale_weight|(?<=proj)_scale(s|_inv)?)$"
)
_KV = re.compile(
    r"(?:(?<=attn)\.attn)?\.(?:[kv]_proj\.)?(k|v|kv)_(?:global_)?scale$|\.([kv])_proj\.output_scale$"
)
#: Norms and gates have parameters with these names too.
_MAYBE_WEIGHT = re.compile(r"\.(scales?|global_scale)$")


def is_activation_scale(tensor: TensorInfo) -> bool:
    """Whether a tensor is the scale of an input, an output or the KV cache."""
    return tensor.kind == "auxiliary" and _before(_ACTIVATION, tensor.name) is not None


def input_owner(name: str) -> str | None:
    """The module whose input scale has this name, or None if it is no input scale."""
    return _before(_INPUT, name)


def kv_scale_of(name: str) -> tuple[str, str] | None:
    """The attention that has this KV-cache scale, and "k", "v" or "kv". None for other names."""
    found = _KV.search(name, max(0, len(name) - 32))
    return (name[: found.start()], found[1] or found[2]) if found else None


def weight_owner(name: str) -> str | None:
    """The module whose weight's scale has this name, or None if it is no such scale."""
    return _before(_WEIGHT, name)


def possible_weight_owner(name: str) -> str | None:
    """The module that would own a name such as `scale`, which norms use too."""
    return _before(_MAYBE_WEIGHT, name)


def _before(ending: re.Pattern[str], name: str) -> str | None:
    found = ending.search(name, max(0, len(name) - 32))
    return name[: found.start()] if found else None

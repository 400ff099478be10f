"""Which layers an engine joins into one matrix, and so holds in one format with one scale."""

import re
from collections.abc import Callable

from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.engines.roles import module_of
from fpqcli.results.rows import grouped

#: Projections that an engine joins into one GEMM, and so gives one format and one tensor scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("to_q", "to_k", "to_v"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
_SETS = {role: "+".join(roles) for roles in _FUSED for role in roles}


#: Their own runtimes keep the projections apart, though another engine may not.
SELDOM_FUSED = ("torchao", "comfyui")
NEVER_FUSED = ("mlx", "gguf", "transformer-engine")
#: In cross-attention the query has another input than the key and the value.
CROSS_QUERY = re.compile(r"(attn2|cross_?att\w+|encoder_attn)\.(self\.)?(q_proj|to_q|wq|query)\b")

#: LinearLayers that an engine runs as one, and so in one format.
FusedLayers = list[TensorInfo]


def fused_set(name: str) -> str | None:
    """A key that a weight shares with those it is fused with, such as `mlp.gate_proj+up_proj`."""
    parent, dot, role = module_of(name).rpartition(".")
    return f"{parent}{dot}{_SETS[role]}" if role in _SETS else None


def scale_sets(unit: FusedLayers) -> list[list[TensorInfo]]:
    """Divides a group into the layers that become one matrix with one tensor scale."""
    return list(grouped(unit, fused_name).values())


def input_ranges(
    unit: FusedLayers, amax_of: Callable[[TensorInfo], float | None]
) -> dict[TensorInfo, float]:
    """Empty if any is unknown.

    Experts get the widest range of their projection, since some saw few tokens and some none.
    """
    ranges: dict[TensorInfo, float] = {}
    for group in grouped(unit, lambda tensor: fused_name(tensor).rpartition(".")[2]).values():
        known = [amax for tensor in group if (amax := amax_of(tensor)) is not None]
        if not known:
            return {}
        ranges |= dict.fromkeys(group, max(known))
    return ranges


def fused_name(tensor: TensorInfo) -> str:
    """The name that a weight shares with those it is fused with, or else its module's."""
    return fused_set(tensor.name) or module_of(tensor.name)

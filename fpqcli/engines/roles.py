"""What a layer's name says about how inference engines treat it."""

import re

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

#: Row-parallel layers, whose weights are cut along their input axis: the columns.
_ROW_PARALLEL = re.compile(
    r"(^|[./_])(o_proj|out_proj|down_proj|fc2|dense_4h_to_h|linear_proj|wo|w2|attn_output|ffn_down)"
    r"([./_]|$)"
)
_EMBEDDING = re.compile(r"(^|[./])(\w*embed\w*|\w*_emb|token_embd|wte|wpe|shared)([./]weight)?$")
_HEAD = re.compile(r"(^|[./])(lm_head|embed_out|output_layer)([./]|$)|^(output|head)(\.weight)?$")
_ROUTER = re.compile(r"(^|[./])(router(\.\w+)?|gate|shared_expert_gate|ffn_gate_inp)([./]weight)?$")
_TASK_HEAD = re.compile(
    r"(^|\.)(classifier|score|qa_outputs|vocab_projector|predictions\.decoder)\.weight$"
)
#: Layers whose weights can have two axes, but which multiply by no matrix.
_ELEMENTWISE = re.compile(r"(norm\w*|(^|[._])ln(_\w+|[0-9]*)|_bias)\.weight$", re.IGNORECASE)
_TOWER = re.compile(
    r"(^|\.)((vision|image|video|audio|speech)_(tower|model|encoder|embed|projector|adapter)|visual"
    r"|embed_(vision|audio)|(multi_modal|mm)_projector|connector)\."
)
_EXPERTS = re.compile(r"(.*\.)?experts(?=\.)")


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def fused_set(name: str) -> str | None:
    """A key that a weight shares with those it is fused with, such as `mlp.gate_proj+up_proj`."""
    parent, dot, role = module_of(name).rpartition(".")
    return f"{parent}{dot}{_SETS[role]}" if role in _SETS else None


def is_row_parallel(name: str) -> bool:
    return _ROW_PARALLEL.search(name) is not None


def is_embedding(name: str) -> bool:
    return _EMBEDDING.search(name) is not None and not is_head(name)


def is_head(name: str) -> bool:
    return _HEAD.search(name) is not None


def is_router(name: str) -> bool:
    return _ROUTER.search(name) is not None


def is_task_head(name: str) -> bool:
    return _TASK_HEAD.search(name) is not None


def is_tower(name: str) -> bool:
    """Part of what turns images or sound into a language model's inputs."""
    return _TOWER.search(name) is not None


def is_linear_weight(name: str) -> bool:
    """Whether a matrix of this name can be one."""
    return name.endswith(".weight") and not _ELEMENTWISE.search(name[-64:])


def expert_block(name: str) -> str | None:
    """Such as `layers.3.mlp.experts`. An engine runs all of a block's experts in one format."""
    found = _EXPERTS.match(name)
    return found[0] if found else None

"""What a layer's name says about how inference engines treat it."""

import re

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

"""Tells what a layer does in its model, from its name."""

import re
from collections.abc import Mapping
from typing import Any

from fpqcli.checkpoints.numbering import layer_number

_EMBEDDING = re.compile(r"(^|[./])(\w*embed\w*|\w*_emb|token_embd|wte|wpe|shared)([./]weight)?$")
_HEAD = re.compile(r"(^|[./])(lm_head|embed_out|output_layer)([./]|$)|^(output|head)(\.weight)?$")
_ROUTER = re.compile(
    r"(^|[./])(router(\.\w+)?|gate(\.wg)?|shared_expert_gate|ffn_gate_inp)([./]weight)?$"
)
_TASK_HEAD = re.compile(
    r"(^|\.)(classifier|score|qa_outputs|vocab_projector|predictions\.decoder)\.weight$"
)
#: Layers whose weights can have two axes, but which multiply by no matrix.
_ELEMENTWISE = re.compile(r"(norm\w*|(^|[._])ln(_\w+|[0-9]*)|_bias)\.weight$", re.IGNORECASE)
_TOWER = re.compile(
    r"(^|\.)((vision|image|video|audio|speech)_(tower|model|encoder|embed|projector|adapter)|visual"
    r"|embed_(vision|audio)|(multi_modal|mm)_projector|connector)\."
)
_DRAFT = re.compile(r"(^|\.)(mtp\w*|nextn|draft\w*)\.")
#: Buffers that a model works out for itself, and that older files happen to hold.
DERIVED = re.compile(
    r"(inv_freq|rope_freqs\.weight|position_ids|\.(attn|attention)\.(masked_)?bias|_cached)$"
)
_EXPERTS = re.compile(r"(.*\.)?experts(?=\.)")


def module_of(name: str) -> str:
    """The name of the module that holds a weight."""
    return name.removesuffix(".weight")


def is_embedding(name: str) -> bool:
    """Whether this is a table of embeddings, which is looked up and not multiplied."""
    return _EMBEDDING.search(name) is not None and not is_head(name)


def is_head(name: str) -> bool:
    """Whether this is the output head of a language model."""
    return _HEAD.search(name) is not None


def is_router(name: str) -> bool:
    """Whether this is the layer that chooses each token's experts."""
    return _ROUTER.search(name) is not None


def is_task_head(name: str) -> bool:
    """Whether this is a classifier or another head that is not over the vocabulary."""
    return _TASK_HEAD.search(name) is not None


def is_tower(name: str) -> bool:
    """Whether this is part of what turns images or sound into a language model's inputs."""
    return _TOWER.search(name) is not None


def is_draft(name: str, config: Mapping[str, Any]) -> bool:
    """Whether this is part of a draft model for speculative decoding.

    DeepSeek numbers its draft layer after the last of those that `config` counts.
    """
    depth = config.get("num_hidden_layers") if config.get("num_nextn_predict_layers") else None
    is_past_end = type(depth) is int and not is_tower(name) and (layer_number(name) or 0) >= depth
    return is_past_end or _DRAFT.search(name) is not None


def is_linear_weight(name: str) -> bool:
    """Whether a matrix of this name can be a linear layer's weight."""
    return name.endswith(".weight") and not _ELEMENTWISE.search(name[-64:])


def layer_kind(name: str) -> str:
    """Says whether a weight is of "experts", an "embedding" or another "linear" layer."""
    return "experts" if expert_block(name) else "embedding" if is_embedding(name) else "linear"


def expert_block(name: str) -> str | None:
    """The module that holds an expert, such as `layers.3.mlp.experts`, or else None."""
    found = _EXPERTS.match(name)
    return found[0] if found else None

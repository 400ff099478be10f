"""Which matrices engines keep in high precision: embeddings, heads, routers and towers."""

import re
from collections.abc import Iterable, Sequence

from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo, architectures, model_config
from fpqcli.engines import roles
from fpqcli.engines.never_quantized import never_quantized
from fpqcli.settings.globs import matches
from fpqcli.settings.rules import Selection

_GENERATES_TEXT = re.compile("ForCausalLM|ForConditionalGeneration|LMHeadModel")


def has_tied_head(checkpoint: Checkpoint) -> bool:
    """Whether the output head shares its weight with the embedding."""
    config = model_config(checkpoint)
    headless = bool(config) and not any(
        roles.is_head(t.name) and is_linear(t) for t in checkpoint.tensors
    )
    return headless or bool(config.get("tie_word_embeddings"))


def is_linear(tensor: TensorInfo) -> bool:
    """Whether a tensor has the name and the shape of a linear layer's weight."""
    return len(tensor.shape or ()) == 2 and roles.is_linear_weight(tensor.name)


def reserved_layers(
    checkpoint: Checkpoint, selection: Selection, matrices: Sequence[TensorInfo]
) -> dict[str, str]:
    """The matrices that stay in high precision unless a pattern singles them out, and why."""
    reserved = {t.name: kind for t in matrices if (kind := _reserved_as(t.name))}
    reserved = dict.fromkeys(_unnamed_embeddings(checkpoint, matrices), "embedding") | reserved
    ordinary = {t.name for t in matrices} - reserved.keys()
    for name in _singled_out(selection, reserved, ordinary):
        if reserved[name] == "router" or not has_tied_head(checkpoint):
            del reserved[name]
        else:
            reserved[name] = "tied head or embedding: the two are one matrix"
    family = checkpoint.family
    for name in ordinary:
        if what := never_quantized(roles.module_of(name), family):
            reserved[name] = f"kept in high precision by engines: {what}"
    if _GENERATES_TEXT.search(architectures(checkpoint)):
        towers = set(filter(roles.is_tower, ordinary))
        towers -= _singled_out(selection, towers, ordinary - towers)
        reserved |= dict.fromkeys(towers, "vision or audio tower")
    return reserved


def _unnamed_embeddings(checkpoint: Checkpoint, matrices: Sequence[TensorInfo]) -> list[str]:
    """Where no name says which matrix is the embedding, such as CTRL's `w`, its shape does."""
    config = model_config(checkpoint)
    widths = [config[key] for key in ("hidden_size", "n_embd", "d_model") if key in config]
    names = [
        t.name
        for t in matrices
        if t.view.matrix[0] == config.get("vocab_size") and t.view.matrix[1] in widths
    ]
    return [] if any(map(roles.is_embedding, names)) else names


def _reserved_as(name: str) -> str | None:
    if roles.expert_block(name):
        return None
    if roles.is_head(name) or roles.is_task_head(name):
        return "head"
    return "embedding" if roles.is_embedding(name) else "router" if roles.is_router(name) else None


def _singled_out(selection: Selection, reserved: Iterable[str], ordinary: set[str]) -> set[str]:
    """Those that a pattern names without matching any ordinary layer."""
    rules = (rule for rule in selection.rules if rule.source and rule.formats)
    patterns = {*selection.include, *(r.match for r in rules if set(r.formats or ()) - BITS.keys())}
    named = set()
    for pattern in patterns - ordinary:
        matched = [name for name in reserved if matches(pattern, name)]
        if matched and not any(matches(pattern, name) for name in ordinary):
            named.update(matched)
    return named

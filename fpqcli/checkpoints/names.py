"""Finds a tensor under the name that another framework, wrapper or container gave it."""

import re
from collections import defaultdict
from collections.abc import Iterable

from fpqcli.checkpoints.tensors import TensorInfo

Key = tuple[str, ...]

_GGUF_TOP = {"token_embd": "embed_tokens", "output": "lm_head", "output_norm": "norm"}
_GGUF_LAYER = {
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "qkv", "q_a", "q_b", "kv_b")},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{
        f"ffn_{role}{suffix}": f"mlp.{owner}{role}_proj"
        for role in ("gate", "up", "down", "gate_up")
        for suffix, owner in (("", ""), ("_exps", "experts."), ("_shexp", "shared_expert."))
    },
}
#: These words are dropped from any place in a name.
_WRAPPERS = frozenset(
    ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_layer")
)
#: These words are dropped from the start of a name.
_PREFIXES = frozenset(
    (
        *("model", "state_dict", "model_state_dict", "model_state", "state", "app", "net"),
        *("base_model", "language_model", "transformer", "diffusion_model"),
    )
)
#: A prefix with one of these names another network, not a wrapper round the same one.
_TOWERS = re.compile("vis(ion|ual)|audio|image|(en|de)coder|draft|mtp")
_SYNONYMS = {
    "block_sparse_moe": "mlp",
    "feed_forward": "mlp",
    "router": "gate",
    "shared_experts": "shared_expert",
    "switch_mlp": "experts",
}
_EXPERT_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def key_of(name: str) -> Key:
    """Splits a name into words that are the same in every framework, wrapper and container.

    The key of an expert's weight ends in ("experts", ROLE) or ("experts", NUMBER, ROLE).
    """
    if found := re.fullmatch(r"blk\.([0-9]+)\.(\w+)\.(\w+)", name):
        name = f"layers.{found[1]}.{_GGUF_LAYER.get(found[2], found[2])}.{found[3]}"
    elif found := re.fullmatch(r"(\w+)\.(\w+)", name):
        name = f"{_GGUF_TOP.get(found[1], found[1])}.{found[2]}"
    elif found := re.fullmatch(r"block\.([0-9]+)\.mlp\.mlp([12])_weight", name):
        name = f"layers.{found[1]}.mlp.experts.{'gate_up' if found[2] == '1' else 'down'}_proj"
    elif found := re.fullmatch(r"(.*moe)\.(in|out)put_linear\.weight", name):  # Granite's stacks
        name = f"{found[1]}.experts.{'gate_up' if found[2] == 'in' else 'down'}_proj"
    words = [_SYNONYMS.get(word, word) for word in re.split(r"[./]", name) if word not in _WRAPPERS]
    while len(words) > 1 and words[0] in _PREFIXES:
        del words[0]
    if "experts" in words[-4:-1]:
        if words[-1] == "weight":
            words.pop()
        words[-1] = _EXPERT_ROLES.get(words[-1], words[-1])
    return tuple(words)


class NameIndex:
    """Looks tensors up by names from another checkpoint. An ambiguous name finds nothing."""

    def __init__(self, tensors: Iterable[TensorInfo], rivals: Iterable[TensorInfo]) -> None:
        """`rivals` are the tensors that will be looked up.

        A tensor whose key equals a rival's is never offered as a looser match for another name.
        """
        self.by_name: dict[str, TensorInfo] = {}
        self.by_key: dict[Key, list[TensorInfo]] = defaultdict(list)
        for tensor in tensors:
            self.by_name[tensor.name] = tensor
            self.by_key[key_of(tensor.name)].append(tensor)
        self.taken = {key_of(tensor.name) for tensor in rivals}
        self._by_suffix: dict[Key, list[TensorInfo]] | None = None

    def named(self, name: str) -> TensorInfo | None:
        """Returns the tensor with this name, or else the one that `find` gives for its key."""
        return self.by_name.get(name) or self.find(key_of(name))

    def find(self, key: Key) -> TensorInfo | None:
        """Returns the only tensor with this key, allowing an extra prefix on either side."""
        found = self.by_key.get(key) or self._suffixes().get(key)
        for start in range(1, len(key) - 1):
            if not found and key[start:] not in self.taken and is_wrapper(key[:start]):
                found = self.by_key.get(key[start:])
        return found[0] if found and len(found) == 1 else None

    def _suffixes(self) -> dict[Key, list[TensorInfo]]:
        if self._by_suffix is None:
            self._by_suffix = defaultdict(list)
            for key, tensors in self.by_key.items():
                for start in range(1, len(key)) if key not in self.taken else ():
                    if is_wrapper(key[:start]):
                        self._by_suffix[key[start:]] += tensors
        return self._by_suffix


def is_wrapper(prefix: Key) -> bool:
    """Whether a prefix may be ignored. One that names a network, such as `vision`, may not."""
    return not any(map(_TOWERS.search, prefix))

"""Which layers an engine joins into one matrix, and so holds in one format with one scale."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo
from fpqcli.engines.roles import module_of
from fpqcli.families.family import Family, Fusion
from fpqcli.results.rows import grouped

#: From `packed_modules_mapping` and the weight loaders in vLLM's model_executor/models/ and
#: models/. The first row that applies to a layer wins.
_FUSIONS = (
    Fusion("qkvr", "wq_du wk_dv wv_dv wr_du"),
    Fusion("fused_wqa_wkv", "wq_a wkv"),
    Fusion("fused_wkv_wgate", "wgate wkv"),
    Fusion("qkv_proj qkv", "q_proj k_proj v_proj"),
    Fusion("to_qkv", "to_q to_k to_v"),
    Fusion("to_added_qkv", "add_q_proj add_k_proj add_v_proj"),
    Fusion("qkv_proj", "wq wk wv"),
    Fusion("qkv_proj", "query key value"),
    Fusion("fused_qkv_a_proj fused_qkv_a_proj_with_mqa", "q_a_proj kv_a_proj_with_mqa"),
    Fusion("in_proj_qkvz", "in_proj_qkv in_proj_z"),
    Fusion("in_proj_ba", "in_proj_b in_proj_a"),
    Fusion("gate_up_proj", "gate_proj up_proj"),
    Fusion("gate_up_proj w13", "w1 w3"),
    Fusion("fc13 gate_up_proj", "fc3 fc1"),
)
#: Words of a module's name in a file, with what vLLM and SGLang call them. Most are Mistral's.
_RENAMED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_RENAMED |= {"wq": "q_proj", "wk": "k_proj", "wv": "v_proj", "wo": "o_proj"}
_RENAMED |= {
    "attention": "self_attn",
    "feed_forward": "mlp",
    "output": "lm_head",
    "head": "lm_head",
}
#: The layers that are fused in every model that has them.
USUALLY_FUSED = {part for row in _FUSIONS for part in row.parts.split()}

#: Their own runtimes keep the projections apart, though another engine may not.
SELDOM_FUSED = ("torchao", "comfyui")
NEVER_FUSED = ("mlx", "ollama", "gguf", "transformer-engine")
#: In cross-attention the query has another input than the key and the value.
CROSS_QUERY = re.compile(r"(attn2|cross_?att\w+|encoder_attn)\.(self\.)?(q_proj|to_q|wq|query)\b")

#: Layers that an engine runs as one, and so in one format.
FusedLayers = list[TensorInfo]


class Fusions:
    """Says which of one model's layers are fused, and what engines call them."""

    def __init__(self, modules: Iterable[str], family: Family) -> None:
        self.modules, self.family = set(modules), family
        self.rows = defaultdict[str, list[Fusion]](list)
        for row in (*family.fusions, *_FUSIONS):
            for part in row.parts.split():
                self.rows[part].append(row)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Fusions":
        """The fusions of a checkpoint that holds one model."""
        modules = (module_of(tensor.name) for tensor in checkpoint.tensors)
        return cls(modules, checkpoint.family)

    def fused_names(self, module: str) -> list[str]:
        """The names of the fused layer that a module is part of. It is empty if there is none."""
        parent, dot, role = module.rpartition(".")
        for row in self.rows.get(role, ()):
            first = row.parts.partition(" ")[0]
            if parent.endswith(row.parent) and f"{parent}{dot}{first}" in self.modules:
                return [f"{parent}{dot}{name}" for name in row.names.split()]
        return []

    def key(self, tensor: TensorInfo) -> str:
        """The name that a weight shares with those it is fused with, or else its module's."""
        module = module_of(tensor.name)
        return next(iter(self.fused_names(module)), module)

    def engine_names(self, module: str) -> Iterator[str]:
        """Yields the names other than its own by which vLLM and SGLang know a module."""
        for name in (module, *self.fused_names(module)):
            if name != module:
                yield name
            *parents, role = name.split(".")
            role = _RENAMED.get(role, role)
            for words in (parents, [_RENAMED.get(word, word) for word in parents]):
                if (renamed := ".".join([*words, role])) != name:
                    yield renamed

    def scale_sets(self, unit: FusedLayers) -> list[list[TensorInfo]]:
        """Divides a group into the layers that become one matrix with one tensor scale."""
        return list(grouped(unit, self.key).values())

    def input_ranges(
        self, unit: FusedLayers, amax_of: Callable[[TensorInfo], float | None]
    ) -> dict[TensorInfo, float]:
        """The input range to scale each layer of a group for. It is empty if any is unknown.

        Experts get the widest range of their projection, since some saw few tokens and some none.
        """
        ranges: dict[TensorInfo, float] = {}
        for group in grouped(unit, lambda tensor: self.key(tensor).rpartition(".")[2]).values():
            known = [amax for tensor in group if (amax := amax_of(tensor)) is not None]
            if not known:
                return {}
            ranges |= dict.fromkeys(group, max(known))
        return ranges

"""How an engine cuts each layer into tensor-parallel shards."""

import re

from fpqcli.engines.fusion import USUALLY_FUSED
from fpqcli.engines.roles import is_embedding, is_head, module_of

#: Row-parallel layers, whose weights are cut along their input axis: the columns.
_ROW_PARALLEL = re.compile(
    r"(^|[./_])(o_proj|out_proj|down_proj|fc2|dense_4h_to_h|linear_proj|wo(?!_a)|w2|attn_output"
    r"|ffn_down)([./_]|$)"
)
#: Every rank holds all of these: vLLM's `ReplicatedLinear`, and layers with `disable_tp`.
REPLICATED = re.compile(
    r"\.(indexer|compressor|q_a_proj|kv_a_proj_with_mqa|attn_q_a|attn_kv_a_mqa|wq_a|wkv"
    r"|wkv_a(_with_mqa)?|[fg]_a_proj|(e|h|eh)_proj|fc[12]_latent_proj|routed_expert_(up|down)_proj"
    r"|per_layer_projection|embedding_projection)\b"
)
_COLUMN_PARALLEL = re.compile(
    r"qkv|query_key_value|gate_up|[._]w?(q|kv)_b|wo_a|fc1|h_to_4h|mlp1|attn_[qkv]\b|ffn_(gate|up)"
)
KEY_OR_VALUE = re.compile(r"\.([kv]_proj|w[kv]|attn_[kv])\.")


def is_column_parallel(name: str) -> bool:
    """Whether engines cut this layer along its outputs."""
    tests = (_COLUMN_PARALLEL.search, is_head, is_embedding)
    return module_of(name).rpartition(".")[2] in USUALLY_FUSED or any(test(name) for test in tests)


def is_row_parallel(name: str) -> bool:
    """Whether engines cut this layer along its inputs."""
    return _ROW_PARALLEL.search(name) is not None

"""How an engine cuts each layer into tensor-parallel shards."""

import re

from fpqcli.engines.fusion import fused_set
from fpqcli.engines.roles import is_embedding, is_head

#: Row-parallel layers, whose weights are cut along their input axis: the columns.
_ROW_PARALLEL = re.compile(
    r"(^|[./_])(o_proj|out_proj|down_proj|fc2|dense_4h_to_h|linear_proj|wo|w2|attn_output|ffn_down)"
    r"([./_]|$)"
)

REPLICATED = re.compile(r"\.(indexer|q_a_proj|kv_a_proj_with_mqa|attn_q_a|attn_kv_a_mqa)\b")
_COLUMN_PARALLEL = re.compile(
    r"qkv|query_key_value|gate_up|[._](q|kv)_b|fc1|h_to_4h|mlp1|attn_[qkv]\b|ffn_(gate|up)"
)
KEY_OR_VALUE = re.compile(r"\.([kv]_proj|w[kv]|attn_[kv])\.")


def is_column_parallel(name: str) -> bool:
    """Whether engines cut this layer along its outputs."""
    tests = (fused_set, _COLUMN_PARALLEL.search, is_head, is_embedding)
    return any(test(name) for test in tests)


def is_row_parallel(name: str) -> bool:
    """Whether engines cut this layer along its inputs."""
    return _ROW_PARALLEL.search(name) is not None

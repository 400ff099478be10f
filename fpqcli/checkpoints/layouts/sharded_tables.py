"""A table in FP8 whose parts, `TABLE.shard_N.weight`, share one `TABLE.weight_scale`."""

import re
from dataclasses import replace
from functools import partial

from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.layouts.pool import Pool
from fpqcli.checkpoints.layouts.scaled_weights import FP8_OPTIONS, scaled_weight
from fpqcli.checkpoints.stored import Size
from fpqcli.checkpoints.tensors import TensorInfo

_SHARD = re.compile(r"(.*)\.(?:shards?|parts?|chunks?)[._][0-9]+\.weight")


def read(pool: Pool) -> None:
    """Claims each such shard that has no scale of its own. The first takes the scale's bytes."""
    scales = {
        table: s
        for table, s in pool.ending(".weight_scale")
        if s.numel == 1 and f"{table}.weight" not in pool.entries
    }
    for name in list(pool.entries) if scales else ():
        found, codes = _SHARD.fullmatch(name), pool.array(name)
        if found and found[1] in scales and codes and codes.dtype in FP8_OPTIONS:
            shared = f"{found[1]}.weight_scale"
            build = partial(_build, name, codes, scales[found[1]], shared in pool.entries)
            pool.claim(name, [name, shared], build, pool.method)
            pool.tensors[-1].arrays = codes, scales[found[1]]


def _build(name: str, codes: Array, scale: Array, is_first: bool) -> TensorInfo:
    tensor = scaled_weight(name, codes, scale)
    (copy,) = tensor.copies
    copy.scales = replace(copy.scales, array=None)  # The configuration's tiles are not for it.
    copy.size = copy.size if is_first else Size(codes.nbytes)
    return tensor

"""DeepSeek's block FP8, and its FP4 experts. `weight_scale_inv` multiplies, despite its name."""

from functools import partial

from fpqcli.checkpoints.layouts.fused_layers import weight_of_layer
from fpqcli.checkpoints.layouts.pool import Pool
from fpqcli.checkpoints.layouts.scaled_weights import (
    configured_tiles,
    could_be_codes,
)

_DEFAULT_TILE = (128, 128)


def read(pool: Pool) -> None:
    """Claims each weight that has a `weight_scale_inv` or a `scale` beside it."""
    tiles = configured_tiles(pool) or [_DEFAULT_TILE]
    found = [(name, f"{name}_scale_inv", scale) for name, scale in pool.ending("_scale_inv")]
    found += [(f"{stem}.weight", f"{stem}.scale", scale) for stem, scale in pool.ending(".scale")]
    for name, scale_name, scale in found:
        codes = pool.array(name)
        if codes and could_be_codes(codes):
            build = partial(weight_of_layer, pool, name, codes, scale, tiles=tiles)
            producer = "deepseek" if pool.method in (None, "fp8") else pool.method
            pool.claim(name, [name, scale_name], build, producer)

"""Mistral's own format, in which `qscale_weight` multiplies the codes of `weight`."""

from functools import partial

from fpqcli.checkpoints.layouts.pool import Pool
from fpqcli.checkpoints.layouts.scaled_weights import (
    configured_tiles,
    could_be_codes,
    scaled_weight,
)


def read(pool: Pool) -> None:
    """Claims each weight that has a `qscale_weight` beside it."""
    tiles = configured_tiles(pool)
    for module, scale in pool.ending(".qscale_weight"):
        name = f"{module}.weight"
        codes = pool.array(name)
        if codes and could_be_codes(codes):
            build = partial(scaled_weight, name, codes, scale, tiles=tiles)
            pool.claim(name, [name, f"{module}.qscale_weight"], build, "mistral")

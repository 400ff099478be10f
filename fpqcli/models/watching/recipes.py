"""How each operand of a layer's three products is quantized."""

from functools import lru_cache

from fpq_kernels.internal import Recipe, parse_format
from fpqcli.settings.parsing import TRAINING_RECIPE

#: Transformer Engine's NVFP4BlockScaling, from common/recipe/__init__.py. For each role, the
#: rowwise and the columnwise format. Only the operands of wgrad get the Hadamard transform.
_TRAINING = {
    "input": ("nvfp4", "nvfp4:rht"),
    "weight": ("nvfp4:2d", "nvfp4:2d"),
    "output_grad": ("nvfp4:sr", "nvfp4:rht:sr"),
}


@lru_cache(maxsize=256)
def recipe_for(fmt: str, role: str, columnwise: bool, seed: int) -> Recipe:
    """The recipe that a format, as the user named it, gives one operand."""
    spelling = _TRAINING[role][columnwise] if fmt == TRAINING_RECIPE else fmt
    return Recipe(parse_format(spelling), columnwise, seed)

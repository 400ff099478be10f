"""Recipes: a format for each operand of a linear layer's three products."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass

from fpq_kernels.internal import FormatError, parse_format
from fpqcli.checkpoints.containers.dtypes import BITS, HIGH_PRECISION
from fpqcli.errors import FpqError

#: The operands of each product. Blocks run along the axis that it sums over.
PRODUCTS = {
    "fprop": ("input", "weight"),
    "dgrad": ("output_grad", "weight"),
    "wgrad": ("output_grad", "input"),
}
DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
TRAINING_RECIPE = "nvfp4:train"
#: The format of each operand of one product. None leaves it as it is.
Pair = tuple[str | None, str | None]
#: The pairs of fprop, dgrad and wgrad.
Formats = tuple[Pair, Pair, Pair]
EXACT: Formats = ((None, None),) * 3
#: Transformer Engine's NVFP4BlockScaling, from common/recipe/__init__.py.
_TRAINING: Formats = ("nvfp4", "nvfp4:2d"), ("nvfp4:sr", "nvfp4:2d"), ("nvfp4:rht:sr", "nvfp4:rht")


@dataclass(frozen=True)
class Recipe:
    """Gives each product a pair of formats, such as `dgrad=("nvfp4:sr", "nvfp4:2d")`.

    fprop multiplies the input by the weight, dgrad the output's gradient by the weight, and wgrad
    that gradient by the input. "bfloat16" leaves an operand as it is. A product that is not given
    is that of `base`, which is a format or another recipe, or else is left as it is.
    """

    name: str
    _: KW_ONLY
    base: "str | Recipe | None" = None
    fprop: Sequence[str] | None = None
    dgrad: Sequence[str] | None = None
    wgrad: Sequence[str] | None = None

    def __post_init__(self) -> None:
        name = self.name
        is_text = isinstance(name, str) and name.isprintable() and name == name.strip()
        if not (is_text and name) or set(name) & set(",=@"):
            raise FpqError(f"a recipe's name must be text with no ',', '=' or '@', not {name!r}.")
        if _is_taken(name.lower()):
            raise FpqError(
                f"{name!r} already means something to fpq. Give the recipe another name."
            )
        if not isinstance(self.base, str | Recipe | None):
            raise FpqError(f"recipe {name}: base must be a format or a recipe, not {self.base!r}.")
        for product, operands in PRODUCTS.items():
            if (pair := getattr(self, product)) is not None:
                is_pair = isinstance(pair, list | tuple) and len(pair) == 2
                if not (is_pair and all(isinstance(each, str) for each in pair)):
                    wanted = f"two formats, for the {' and the '.join(operands)}"
                    raise FpqError(f"recipe {name}: {product} must be {wanted}, not {pair!r}.")
                spelt = tuple(_operand(each, f"recipe {name}") or "bfloat16" for each in pair)
                object.__setattr__(self, product, spelt)

    def __str__(self) -> str:
        return self.name


def cookbook(recipes: Iterable[Recipe]) -> dict[str, Formats]:
    """The formats of each recipe, by its name. One may be the base of another."""
    by_name: dict[str, Recipe] = {}
    for recipe in recipes:
        if by_name.setdefault(recipe.name.lower(), recipe) != recipe:
            raise FpqError(f"two different recipes are named {recipe.name!r}. Rename one.")

    def resolved(recipe: str | Recipe | None, within: tuple[str, ...]) -> Formats:
        if isinstance(recipe, str):
            recipe = by_name.get(recipe.strip().lower(), recipe)
        if not isinstance(recipe, Recipe):
            return formats_of(recipe or "bfloat16", {}, f"the base of recipe {within[-1]}")
        if recipe.name in within:
            raise FpqError(f"recipe {recipe.name} is its own base.")
        base = resolved(recipe.base, (*within, recipe.name))
        fprop, dgrad, wgrad = (
            (_operand(own[0], ""), _operand(own[1], "")) if own else inherited
            for own, inherited in zip((recipe.fprop, recipe.dgrad, recipe.wgrad), base, strict=True)
        )
        return fprop, dgrad, wgrad

    return {recipe.name: resolved(recipe, ()) for recipe in by_name.values()}


def formats_of(name: str, recipes: Mapping[str, Formats], where: str = "format") -> Formats:
    """The formats of a recipe's name. A plain format is the recipe with that format everywhere."""
    if name in recipes:
        return recipes[name]
    if name.strip().lower() == TRAINING_RECIPE:
        return _TRAINING
    pair = (fmt := _operand(name, where)), fmt
    return pair, pair, pair


def operand_format(formats: Formats, role: str, columnwise: bool) -> str | None:
    """The format of a tensor in one orientation, each of which goes into one product."""
    product = {"input": (0, 2), "weight": (0, 1), "output_grad": (1, 2)}[role][columnwise]
    return formats[product][list(PRODUCTS.values())[product].index(role)]


def weight_only(formats: Formats) -> Formats:
    """The same recipe with only its weights quantized."""
    return (None, formats[0][1]), (None, formats[1][1]), (None, None)


def _operand(spelling: str, where: str) -> str | None:
    if DTYPE_ALIASES.get(word := spelling.strip().lower(), word) in HIGH_PRECISION:
        return None
    try:
        return parse_format(word).name
    except FormatError as error:
        raise FpqError(f"{where}: {error}") from None


def _is_taken(word: str) -> bool:
    with suppress(FormatError):
        return bool(parse_format(word))
    return word in (*BITS, *DTYPE_ALIASES, TRAINING_RECIPE, "skip", "plan", "stored", "served")

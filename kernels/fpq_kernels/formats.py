"""Formats as data, and their one spelling: `NAME[:OPTION...]`."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import combinations
from typing import Any, Literal

from fpq_kernels.elements import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    FLOAT32_MAX,
    INPUT_DTYPES,
    UE5M3,
    Element,
)

#: A block with this height or width spans the whole matrix in that direction.
WHOLE = 0

ScaleRule = Literal["rceil", "floor", "ceil", "even", "two_level", "fp32", "pow2"]


class FormatError(ValueError):
    """A format that does not exist, or that cannot do what was asked of it."""


@dataclass(frozen=True)
class Format:
    """A quantization format: its element type, its block shape and its rule for scales."""

    name: str
    element: Element
    block_rows: int
    block_cols: int
    rule: ScaleRule
    #: Under the two_level rule, the block scale that the tensor's amax maps to.
    scale_max: float = 448.0
    #: Under the two_level rule, the type of the block scales.
    scale_element: Element = E4M3
    #: Under the two_level rule, whether each row has a tensor scale of its own.
    row_scaled: bool = False
    four_over_six: Literal["", "mae", "mse"] = ""
    #: Whether each block tries the scales around its usual one, and keeps that of least error.
    search: bool = False
    rht: bool = False
    stochastic: bool = False
    #: Bit i is set where the Hadamard transform negates element i. This is Transformer Engine's.
    hadamard_signs: int = 0b1101_0111_1110_1000

    def __str__(self) -> str:
        return self.name

    @property
    def family(self) -> str:
        """Its name without its options."""
        return self.name.partition(":")[0]

    @property
    def scale_dtype(self) -> str:
        """The name of the torch dtype of its block scales."""
        if self.rule == "two_level":
            return self.scale_element.dtype
        return "float32" if self.rule in ("fp32", "pow2") else "float8_e8m0fnu"

    @property
    def scale_bytes(self) -> int:
        """The bytes that one block scale takes."""
        return 4 if self.scale_dtype == "float32" else 1

    def encode_cap(self, dtype: str) -> float:
        """Returns what replaces an fp32 multiplier that overflows, as in Transformer Engine."""
        return FLOAT32_MAX if self.block_cols == WHOLE else INPUT_DTYPES[dtype]

    @property
    def is_one_block(self) -> bool:
        """Whether one scale covers the whole matrix."""
        return self.block_rows == WHOLE

    @property
    def has_tensor_scale(self) -> bool:
        """Whether the scales derive from an amax that a caller may fix."""
        return self.rule == "two_level" or self.is_one_block

    @property
    def has_one_amax(self) -> bool:
        """Whether every scale derives from the amax of the whole matrix."""
        return self.has_tensor_scale and not self.row_scaled

    @property
    def needs_whole_rows(self) -> bool:
        """Whether a scale depends on all of its row, and on no other."""
        return self.row_scaled or (self.block_cols == WHOLE and not self.is_one_block)

    @property
    def needs_amax_pass(self) -> bool:
        """Whether scales derive from the amax of a whole row or tensor, which is found first."""
        return self.has_tensor_scale or self.needs_whole_rows

    @property
    def has_free_scales(self) -> bool:
        """Whether the scales of one tensor can take more than 256 values."""
        return self.row_scaled or (self.scale_dtype == "float32" and not self.is_one_block)


@dataclass(frozen=True)
class Option:
    """A word that may follow a format's name, and the fields of the format that it changes."""

    name: str
    meaning: str
    #: Two options of one group are alternatives. An option that changes nothing names a default.
    group: str
    changes: Mapping[str, Any] = field(default_factory=dict)
    needs: str = ""
    excludes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Family:
    """A format's name, with its default settings and the options that it takes."""

    default: Format
    meaning: str
    #: In the order that they are written.
    options: tuple[Option, ...]


def _elements(default: Element, *others: Element) -> tuple[Option, ...]:
    return tuple(
        Option(e.name, f"{e.name.upper()} elements", "element", {"element": e} if n else {})
        for n, e in enumerate((default, *others))
    )


def _block(name: str, meaning: str, rows: int, cols: int) -> Option:
    return Option(name, meaning, "block", {"block_rows": rows, "block_cols": cols})


_TRAINING_OPTIONS = (
    Option("rht", "random Hadamard transform first", "rht", {"rht": True}, excludes=("search",)),
    Option("sr", "stochastic rounding", "sr", {"stochastic": True}, excludes=("search",)),
)


def _mx(name: str, elements: tuple[Element, ...], *more: Option) -> Family:
    rules = (
        Option("rceil", "scale rounded up, so nothing clips", "rule"),
        Option("floor", "the OCP scale rule; can clip", "rule", {"rule": "floor"}),
        Option("ceil", "floor, plus one unless amax is 2^n", "rule", {"rule": "ceil"}),
        Option("even", "floor of the rounded amax", "rule", {"rule": "even"}),
    )
    meaning = f"{elements[0].name.upper()}, an E8M0 scale per 32"
    options = (*_elements(*elements), *rules, *more, *_TRAINING_OPTIONS)
    return Family(Format(name, elements[0], 1, 32, "rceil"), meaning, options)


_NVFP4_OPTIONS = (
    Option(
        "4over6",
        "each block's amax maps to 4 or 6",
        "4over6",
        {"four_over_six": "mae", "scale_max": 256.0},
        excludes=("rht", "sr"),
    ),
    Option("mae", "choose by absolute error", "error", needs="4over6"),
    Option("mse", "choose by squared error", "error", {"four_over_six": "mse"}, "4over6"),
    Option("256", "amax maps to scale 256", "range", needs="4over6"),
    Option("448", "amax maps to scale 448, not 256", "range", {"scale_max": 448.0}, "4over6"),
    Option(
        "search",
        "each block's scale has the least error",
        "search",
        {"search": True, "scale_max": 256.0},
        excludes=("4over6", "2d", "1x32", "rowscaled"),
    ),
    Option("1x16", "blocks of 16", "block"),
    _block("2d", "16x16 tiles", 16, 16),
    _block("1x32", "blocks of 32", 1, 32),
    Option(
        "rowscaled",
        "an fp32 scale per row",
        "rowscaled",
        {"row_scaled": True},
        excludes=("2d", "rht", "sr"),
    ),
    *_TRAINING_OPTIONS,
    Option(
        "ue5m3",
        "UE5M3 block scales, of wider range",
        "scales",
        {"scale_element": UE5M3, "scale_max": UE5M3.max},
        excludes=("4over6", "search"),
    ),
)

_FP8_OPTIONS = (
    *_elements(E4M3, E5M2),
    Option("pow2", "scales are powers of two", "rule", {"rule": "pow2"}),
    _block("row", "a scale per row", 1, WHOLE),
    _block("1x128", "blocks of 128", 1, 128),
    _block("128x128", "128x128 tiles", 128, 128),
)

FAMILIES: Mapping[str, Family] = {
    family.default.name: family
    for family in (
        _mx("mxfp8", (E4M3, E5M2), _block("2d", "32x32 tiles", 32, 32)),
        _mx("mxfp6", (E2M3, E3M2)),
        _mx(
            "mxfp4",
            (E2M1,),
            Option("search", "rceil or half of it, by error", "rule", {"search": True}),
        ),
        Family(
            Format("nvfp4", E2M1, 1, 16, "two_level"),
            "E2M1, an E4M3 scale per 16, an fp32 tensor scale",
            _NVFP4_OPTIONS,
        ),
        Family(Format("fp8", E4M3, WHOLE, WHOLE, "fp32"), "E4M3, one fp32 scale", _FP8_OPTIONS),
    )
}


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence for an error message that offers the nearest choice, or else all."""
    names = list(choices)
    nearest = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."


@lru_cache(maxsize=256)
def parse_format(spelling: str) -> Format:
    """Reads a format in any letter case and option order. Its `name` is the standard spelling."""
    if not isinstance(spelling, str):
        raise TypeError(f"a format is a string such as 'nvfp4', not {type(spelling).__name__}")
    name, *words = (word.strip() for word in spelling.lower().split(":"))
    if name not in FAMILIES:
        raise FormatError(f"unknown format {name!r}. {suggest(name, FAMILIES)}")
    family = FAMILIES[name]
    known = [option.name for option in family.options]
    for word in words:
        if word not in known:
            raise FormatError(f"{name} has no option {word!r}. {suggest(word, known)}")

    options = [option for option in family.options if option.name in words]
    for a, b in combinations(options, 2):
        if a.group == b.group or a.name in b.excludes or b.name in a.excludes:
            raise FormatError(f"{name} options {a.name!r} and {b.name!r} cannot go together.")
    result = family.default
    for option in options:
        if option.needs and option.needs not in words:
            raise FormatError(f"{name} option {option.name!r} needs {option.needs!r}.")
        if option.changes:
            result = replace(result, name=f"{result.name}:{option.name}", **option.changes)
    return result


def with_search(fmt: Format) -> Format:
    """Returns the format with searched scales. Only FP4 gains from that, so others stay as is."""
    return parse_format(f"{fmt.name}:search") if fmt.element is E2M1 else fmt

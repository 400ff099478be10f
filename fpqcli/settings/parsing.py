"""Reads formats, orientations, rules and limits as a user writes them, in flags or in fpq.toml."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from fpq_kernels.internal import Format, FormatError, parse_format, suggest
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.errors import FpqError
from fpqcli.results.metrics import known_key
from fpqcli.settings.recipes import DTYPE_ALIASES, TRAINING_RECIPE
from fpqcli.settings.rules import LimitKey, Rule

#: As values of `columnwise`.
ORIENTATIONS = {"rowwise": (False,), "columnwise": (True,), "both": (False, True)}


def parse_formats(
    texts: Sequence[str], where: str, recipes: Iterable[str] = ()
) -> tuple[str, ...] | None:
    """Parses comma-separated formats, recipes or plain dtypes into their standard spellings."""
    names, own = [], {name.lower(): name for name in (TRAINING_RECIPE, *recipes)}
    for word in (word.strip().lower() for text in texts for word in text.split(",")):
        dtype = DTYPE_ALIASES.get(word, word.removeprefix("torch.").removesuffix("_x2"))
        try:
            names.append(own.get(word) or (dtype if dtype in BITS else parse_format(word).name))
        except FormatError as error:
            near_dtype = suggest(word, [*BITS, *own])
            vague = "Did you mean" not in str(error) and ":" not in word and "Did" in near_dtype
            problem = f"unknown format {word!r}. {near_dtype}" if vague else error
            raise FpqError(f"{where}: {problem}") from None
    return tuple(dict.fromkeys(names)) or None


def scaled_format(name: str) -> Format:
    """The format of this name. Raises for a plain dtype, which has no scales to measure."""
    if name in BITS:
        raise FpqError(f"{name} is a plain dtype, which only `fpq size` takes. See `fpq formats`.")
    try:
        return parse_format(name)
    except FormatError:
        problem = f"{name} is a recipe for training, for watch, emulate and `fpq eval --train`"
        advice = "For one tensor, give that operand's format, such as nvfp4:2d for a weight."
        raise FpqError(f"{problem}. {advice}") from None


def parse_orientations(text: object, where: str) -> tuple[bool, ...]:
    """Parses rowwise, columnwise or both into values of `columnwise`."""
    if (key := str(text).strip().lower()) not in ORIENTATIONS:
        raise FpqError(f"{where}: there is no orientation {text!r}. {suggest(key, ORIENTATIONS)}")
    return ORIENTATIONS[key]


def parse_rule(text: str, recipes: Iterable[str] = ()) -> Rule:
    """Parses the value of `--rule`, which is GLOB=FORMAT or GLOB=skip."""
    pattern, _, formats = text.rpartition("=")
    if not pattern:
        raise FpqError(f"--rule {text!r}: write GLOB=FORMAT, as in '*.mlp.*=nvfp4'.")
    if formats.strip().lower() == "skip":
        return Rule(pattern, skip=True, source="--rule")
    return Rule(pattern, parse_formats([formats], f"--rule {text!r}", recipes), source="--rule")


def parse_limits(
    given: Iterable[tuple[str, str, object]],
    where: str = "",
    metrics: Iterable[str] | None = None,
    names: Collection[str] = (),
) -> dict[LimitKey, float]:
    """Checks limits, each given as "min" or "max", a METRIC or METRIC@FORMAT, and a bound.

    A limit on one format comes before a wider one. `where` starts any error, or else the flag does.
    `names` are what may stand for a format, such as recipes.
    """
    limits: dict[LimitKey, float] = {}
    for side, text, bound in given:
        place, (metric, at, fmt) = where or f"--{side}", text.partition("@")
        metric = one_of(metric, metrics, place) if metrics else known_key(metric, place, "numel")
        if at and (fmt := fmt.strip()) not in names:
            fmt, *_ = parse_formats([fmt], place, ["plan", "stored", *names]) or [""]
        try:
            number = float(bound) if isinstance(bound, str | int | float) else math.nan
        except (ValueError, OverflowError):
            number = math.nan
        if math.isnan(number) or isinstance(bound, bool):
            raise FpqError(f"{place}: the limit on {metric} must be a number, not {bound!r}.")
        key = LimitKey(side, metric, fmt)
        if (earlier := limits.setdefault(key, number)) != number:
            problem = f"{key} is given twice, as {earlier:g} and as {number:g}"
            raise FpqError(f"{place}: {problem}. Keep one, or give each a format with @FORMAT.")
    return dict(sorted(limits.items(), key=lambda item: -len(item[0].format)))


def limit_flags(lows: Sequence[str], highs: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Splits the values of `--min` and `--max`, each a comma-separated list of KEY=VALUE."""
    for side, texts in (("min", lows), ("max", highs)):
        for text in (part for listed in texts for part in listed.split(",")):
            metric, equals, bound = text.partition("=")
            if not equals:
                raise FpqError(f"--{side} {text!r}: write KEY=VALUE, as in sqnr_db=20.")
            yield side, metric, bound


def one_of(text: str, choices: Iterable[str], flag: str) -> str:
    """Returns the choice that a user typed in any case, or raises with the nearest one."""
    if (word := text.strip().lower()) not in choices:
        raise FpqError(f"{flag}: there is no {text!r}. {suggest(word, choices)}")
    return word


def each_of(texts: Sequence[str], choices: Iterable[str], flag: str) -> list[str]:
    """Like `one_of`, for a flag that may be repeated or comma-separated."""
    words = (word for text in texts for word in text.split(","))
    return list(dict.fromkeys(one_of(word, choices, flag) for word in words))

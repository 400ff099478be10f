"""The keywords that the Python functions take, and their conversion to the fields of a request."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from fpqcli.errors import FpqError
from fpqcli.runtime.paths import with_expanded_paths

StrPath = str | os.PathLike[str]
OneOrMore = str | Sequence[str]


class Choosing(TypedDict, total=False):
    """The keywords of every function."""

    tensors: OneOrMore
    exclude: OneOrMore
    config: StrPath | None


class Formatting(Choosing, total=False):
    """The keywords that give tensors their formats."""

    formats: OneOrMore
    rules: Mapping[str, str]


class Listing(Formatting, total=False):
    """The keywords of `inspect` and `size`."""

    orientation: str | None
    output: StrPath | Sequence[StrPath]


class Linting(Choosing, total=False):
    """The keywords of `lint`."""

    reference: StrPath | None
    stored_scale_layout: str | None
    output: StrPath | Sequence[StrPath]
    threads: int | None


class Measuring(Listing, Linting, total=False):
    """The keywords of `stats` and `check`."""

    metrics: OneOrMore
    amax: float | None
    seed: int
    requantize: bool
    dump: StrPath | None
    weight_only: bool
    device: str


class Evaluating(Formatting, total=False):
    """The keywords of `evaluate`."""

    steps: int | None
    length: int | None
    weight_only: bool
    dump: StrPath | None
    method: str | None
    calibrate: StrPath | None
    kv_cache: str | None
    baseline: StrPath | None
    tolerance_pct: float | None
    update_baseline: bool
    dtype: Any
    seed: int
    stored_scale_layout: str | None
    output: StrPath | Sequence[StrPath]
    device: str


class Watching(TypedDict, total=False):
    """The keywords of `watch` and `WatchCallback`."""

    formats: OneOrMore
    rules: Mapping[str, str]
    config: StrPath | None
    include: OneOrMore
    exclude: OneOrMore
    every: int
    blocks: bool | int | str | None
    min: Mapping[str, float] | None
    max: Mapping[str, float] | None
    log: Any
    log_each_layer: bool
    layers: Mapping[Any, str] | None


def converted(function: str, known: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Converts a function's arguments, whose `options` may hold the keywords of `known`."""
    named = dict(arguments)
    for key in (options := named.pop("options")).keys() - known.__annotations__.keys():
        raise TypeError(f"{function}() got an unexpected keyword argument {key!r}")
    fields: dict[str, Any] = {}
    for key, value in (named | options).items():
        convert, expected = _KINDS.get(key, (_text, "a string"))
        try:
            fields |= {} if value is None else {key: convert(value)}
        except (TypeError, ValueError, AttributeError, OverflowError, RuntimeError):
            raise FpqError(f"{function}: {key} must be {expected}, not {value!r}.") from None
    return with_expanded_paths(fields)


def _text(value: Any) -> str:
    if not isinstance(text := os.fspath(value), str) or "\0" in text:
        raise TypeError
    return text


def _texts(value: Any) -> list[str]:
    return list(map(_text, [value] if isinstance(value, str | os.PathLike) else value))


def _number(value: Any) -> float:
    return float(value + 0)  # Adding zero refuses a string.


def _integer(value: Any) -> int:
    if int(value) != value:
        raise ValueError
    return int(value)


def _assignments(value: Any) -> list[str]:
    return [f"{key}={item}" for key, item in value.items()]


#: How each keyword that is not a string is converted, and what it must be.
_KINDS: dict[str, tuple[Callable[[Any], object], str]] = {
    key: (convert, expected)
    for keys, convert, expected in (
        (
            "tensors include exclude formats metrics ignore shapes engines",
            _texts,
            "a string or a list of them",
        ),
        ("rules min max", _assignments, "a dict"),
        ("path reference baseline calibrate a b", _text, "a path"),
        ("config dump tokens", lambda value: Path(_text(value)), "a path"),
        ("output text", lambda value: list(map(Path, _texts(value))), "a path or a list of them"),
        ("seed threads tp world_size steps length", _integer, "an integer"),
        ("amax tolerance_db tolerance_pct bits", _number, "a number"),
        ("requantize weight_only update_baseline force", bool, "true or false"),
        ("device size time", str, "a string"),
        ("dtype", lambda value: str(value).removeprefix("torch."), "a dtype"),
        ("every start_step blocks log log_each_layer layers", lambda value: value, "checked later"),
    )
    for key in keys.split()
}

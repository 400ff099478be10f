"""Builds a request from the keywords of a Python function, by the types of its fields."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, fields
from inspect import Parameter, signature
from pathlib import Path
from typing import Any, TypeVar, get_origin

import msgspec

from fpqcli.errors import FpqError
from fpqcli.runtime.paths import with_expanded_paths
from fpqcli.settings.recipes import Recipe
from fpqcli.workflows.request import Request

Q = TypeVar("Q", bound=Request)
F = TypeVar("F", bound=Callable[..., Any])
#: A function takes these as dicts, where a flag takes KEY=VALUE.
_DICTS = ("rules", "min", "max")
#: It takes any object that prints as one of these, such as a `torch.device` or a number of bytes.
_PRINTED = ("device", "dtype", "size", "time")


def request_from(kind: type[Q], function: str, keywords: Mapping[str, Any], **given: Any) -> Q:
    """Converts the user's `keywords`, where None is the default. `given` needs no converting."""
    known, recipes = _keyword_fields(kind), list[Recipe]()
    for key, value in keywords.items():
        if key in ("formats", "rules") and (value := _named(value, recipes)) and recipes:
            given["recipes"] = recipes
        if key not in known:
            raise TypeError(f"{function}() got an unexpected keyword argument {key!r}")
        try:
            given |= {} if value is None else {known[key].name: _converted(known[key], value)}
        except (TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise FpqError(f"{function}: {key} cannot be {value!r} ({error}).") from None
    return kind(**with_expanded_paths(given))


def with_keywords(kind: type[Request]) -> Callable[[F], F]:
    """Lists a request's options in place of a function's `**options`, for `help` and notebooks."""

    def decorate(function: F) -> F:
        shown = signature(function)
        *named, _ = shown.parameters.values()
        for key, field in _keyword_fields(kind).items():
            if key not in shown.parameters:
                default = None if key in (*_DICTS, "device") else field.default
                named.append(Parameter(key, Parameter.KEYWORD_ONLY, default=default))
        vars(function)["__signature__"] = shown.replace(parameters=named)
        return function

    return decorate


def _keyword_fields(kind: type[Request]) -> dict[str, Field[Any]]:
    """Two fields have other names than their flags."""
    by_name, flags = {f.name: f for f in fields(kind)}, {"folder": "output", "texts": "text"}
    return {flags.get(name, name): by_name[name] for name in kind.options.split()}


def _named(value: Any, found: list[Recipe]) -> Any:
    """Puts each recipe's name in its place, and adds the recipe to `found`."""
    if isinstance(value, Recipe):
        found.append(value)
        return value.name
    if isinstance(value, Mapping):
        return {key: _named(item, found) for key, item in value.items()}
    return [_named(item, found) for item in value] if isinstance(value, list | tuple) else value


def _converted(field: Field[Any], value: Any) -> Any:
    if field.type is Any:
        return value
    if field.name in _DICTS:
        value = [f"{key}={item}" for key, item in value.items()]
    elif field.name in _PRINTED:
        value = str(value).removeprefix("torch.")
    elif field.type is bool:
        value = bool(value)
    if get_origin(field.type) is Sequence:
        value = list(map(_plain, [value] if isinstance(value, str | os.PathLike) else value))
    return msgspec.convert(_plain(value), field.type, dec_hook=lambda _, text: Path(text))


def _plain(value: Any) -> Any:
    """A path as a string, and a scalar of numpy or torch as a number."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, str) and "\0" in value:
        raise ValueError("it holds a NUL")
    return value.item() if hasattr(value, "item") else value

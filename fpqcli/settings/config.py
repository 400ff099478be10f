"""fpq.toml, or [tool.fpq] in pyproject.toml. docs/configuration.md describes it."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fpq_kernels.internal import suggest
from fpqcli.errors import FileError
from fpqcli.runtime.text_files import read_text
from fpqcli.settings.parsing import parse_formats, parse_limit, parse_orientations
from fpqcli.settings.rules import Rule

VERSION = 1
_KEYS = ("version", "checkpoint", "baseline", "rule")
_RULE_KEYS = ("match", "format", "orientation", "skip", "min", "max")


@dataclass(frozen=True)
class Config:
    """The settings of one configuration file. Its paths are relative to the working directory."""

    path: Path | None = None
    checkpoint: str | None = None
    baseline: str | None = None
    rules: tuple[Rule, ...] = ()


def load_config(path: Path | None) -> Config:
    """Reads the given file, or the nearest up to the root of the working directory's repository."""
    if path is not None:
        table = _table(path)
        if table is None:
            raise FileError(path, "it has no [tool.fpq] table.")
        return _parse(path, table)
    here = Path.cwd()
    for depth, folder in enumerate((here, *here.parents)):
        for name in ("fpq.toml", "pyproject.toml"):
            file = Path(*[".."] * depth, name)
            if file.is_file() and (table := _table(file)) is not None:
                return _parse(file, table)
        if (folder / ".git").exists():
            break
    return Config()


def _table(path: Path) -> dict[str, Any] | None:
    text = read_text(path, "the configuration")
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileError(path, f"not valid TOML: {error}.") from None
    match document:
        case {"tool": {"fpq": dict(table)}} if path.name == "pyproject.toml" or len(document) == 1:
            return table
    return None if path.name == "pyproject.toml" else document


def _parse(path: Path, table: dict[str, Any]) -> Config:
    if table.get("version", VERSION) != VERSION:
        raise FileError(path, f"it is version {table['version']!r}, and this fpq reads {VERSION}.")
    for key in table.keys() & set(_RULE_KEYS):
        raise FileError(path, f'{key!r} belongs in a [[rule]]. Use match = "*" for every tensor.')
    _check_keys(table, _KEYS, path)
    rules = table.get("rule", [])
    if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
        raise FileError(path, "write each rule as a [[rule]] table, with double brackets.")
    return Config(
        path,
        _location(path, table, "checkpoint"),
        _location(path, table, "baseline"),
        tuple(_rule(rule, f"{path}, rule {n}") for n, rule in enumerate(rules, 1)),
    )


def _location(path: Path, table: dict[str, Any], key: str) -> str | None:
    if key not in table:
        return None
    value = table[key]
    if not isinstance(value, str) or not value or "\0" in value:
        raise FileError(path, f"{key} must be a path in quotes.")
    return value if value.startswith("hf://") else str(path.parent / Path(value).expanduser())


def _rule(table: dict[str, Any], where: str) -> Rule:
    _check_keys(table, _RULE_KEYS, where)
    if not isinstance(table.get("match"), str):
        raise FileError(where, 'it needs one pattern, such as match = "*.mlp.*".')
    formats = table.get("format", [])
    formats = [formats] if isinstance(formats, str) else formats
    if not isinstance(formats, list) or not all(isinstance(name, str) for name in formats):
        raise FileError(where, 'format must be a name or a list of names, such as "nvfp4".')
    if not isinstance(table.get("skip", False), bool):
        raise FileError(where, "skip must be true or false, without quotes.")
    limits = []
    for side in ("min", "max"):
        if not isinstance(bounds := table.get(side, {}), dict):
            raise FileError(where, f"{side} must be a table, such as {{ sqnr_db = 20.0 }}.")
        limits += [parse_limit(side, metric, bound, where) for metric, bound in bounds.items()]
    return Rule(
        table["match"],
        parse_formats(formats, where),
        parse_orientations(table["orientation"], where) if "orientation" in table else None,
        table.get("skip"),
        dict(limits),
        f"{where}:",
    )


def _check_keys(table: dict[str, Any], known: tuple[str, ...], where: object) -> None:
    for key in table:
        if key not in known:
            raise FileError(where, f"unknown key {key!r}. {suggest(key.lower(), known)}")

"""fpq.toml, or [tool.fpq] in pyproject.toml. docs/configuration.md describes it."""

import math
import os
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fpq_kernels.internal import suggest
from fpqcli.errors import FileError
from fpqcli.findings import Finding
from fpqcli.runtime.paths import expanded
from fpqcli.runtime.text_files import read_text
from fpqcli.settings.parsing import parse_formats, parse_limits, parse_orientations
from fpqcli.settings.rules import Rule

VERSION = 1
DEFAULT_TOLERANCE_DB = 0.05
_KEYS = (
    "version",
    "checkpoint",
    "reference",
    "baseline",
    "tolerance_db",
    "method",
    "weight_only",
    "lint",
    "rule",
)
_LINT_KEYS = ("tp", "ignore", "engine", "dump")
_RULE_KEYS = ("match", "format", "orientation", "skip", "min", "max")
_MISSPELT = ("fpq", "fpqcli", "fpq-cli", "fpq_cli")


@dataclass(frozen=True)
class LintConfig:
    """The `[lint]` table, whose keys stand for the flags of `fpq lint`."""

    tp: int = 1
    ignore: tuple[str, ...] = ()
    engine: tuple[str, ...] = ()
    dump: str | None = None


@dataclass(frozen=True)
class Config:
    """The settings of one configuration file. Its paths are relative to the working directory."""

    path: Path | None = None
    checkpoint: str | None = None
    reference: str | None = None
    baseline: str | None = None
    tolerance_db: float | None = None
    lint: LintConfig = LintConfig()
    rules: tuple[Rule, ...] = ()
    findings: tuple[Finding, ...] = ()
    #: The name of a method, and whether inputs stay in high precision. Each is None if it is not
    #: set.
    method: str | None = None
    weight_only: bool | None = None


def load_config(path: Path | None) -> Config:
    """Reads the given file, or the nearest up to the root of the working directory's repository."""
    if path is not None:
        if (table := _table(path)) is None:
            raise FileError(path, "it has no [tool.fpq] table.")
        return _parse(path, table)
    files = _nearby_files()
    for file in files:
        if (table := _table(file)) is not None:
            passed_over = (
                f"{other} also configures fpq, but only {file} was read. Merge them, or choose one "
                "with --config."
                for other in files
                if configures_fpq(other)
            )
            notes = (Finding("config-passed-over", "warning", None, text) for text in passed_over)
            return replace(_parse(file, table), findings=tuple(notes))
    return Config()


def _nearby_files() -> Iterator[Path]:
    """A link that leads nowhere counts, so that reading it fails."""
    here = Path.cwd()
    for depth, folder in enumerate((here, *here.parents)):
        files = (Path(*[".."] * depth, name) for name in ("fpq.toml", "pyproject.toml"))
        yield from (file for file in files if os.path.lexists(file) and not file.is_dir())
        if (folder / ".git").exists():
            break


def configures_fpq(path: Path) -> bool:
    """Whether this fpq.toml or pyproject.toml holds settings for fpq, be they right or wrong."""
    try:
        return _table(path) is not None
    except FileError as error:
        return path.name == "fpq.toml" or "[tool.fpq]" in str(error)


def _table(path: Path) -> dict[str, Any] | None:
    if path.is_symlink() and not path.exists():
        raise FileError(path, f"it is a link to {path.readlink()}, which does not exist.")
    text = read_text(path, "the configuration")
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileError(path, f"not valid TOML: {error}.") from None
    tools = document.get("tool")
    for name in tools if isinstance(tools, dict) else ():
        if name != "fpq" and name.lower() in _MISSPELT:
            raise FileError(path, f"fpq does not read [tool.{name}]. Name the table [tool.fpq].")
    match document:
        case {"tool": {"fpq": dict(table)}} if path.name == "pyproject.toml" or len(document) == 1:
            return table
        case {"tool": {"fpq": _}} | {"fpq": _} if path.name == "pyproject.toml":
            raise FileError(path, "write fpq's settings in one table named [tool.fpq].")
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
    tolerance = table.get("tolerance_db", 0)
    if type(tolerance) not in (int, float) or not 0 <= tolerance < math.inf:
        raise FileError(path, "tolerance_db must be a number that is zero or more, such as 0.05.")
    if (method := table.get("method")) is not None and not isinstance(method, str):
        raise FileError(path, f'method must be a name such as "gptq", not {method!r}.')
    if not isinstance(table.get("weight_only", False), bool):
        raise FileError(path, "weight_only must be true or false, without quotes.")
    return Config(
        path,
        method=method,
        weight_only=table.get("weight_only"),
        checkpoint=_location(path, table, "checkpoint"),
        reference=_location(path, table, "reference"),
        baseline=_location(path, table, "baseline"),
        tolerance_db=table.get("tolerance_db"),
        lint=_lint(path, table.get("lint", {})),
        rules=tuple(_rule(rule, f"{path}, rule {n}") for n, rule in enumerate(rules, 1)),
    )


def _lint(path: Path, table: object) -> LintConfig:
    if not isinstance(table, dict):
        raise FileError(path, "write lint's settings as a [lint] table.")
    _check_keys(table, _LINT_KEYS, f"{path}, [lint]")
    if type(tp := table.get("tp", 1)) is not int or tp < 1:
        raise FileError(path, "lint.tp must be a whole number that is 1 or more.")
    ignore, engine = (
        _names(table, "ignore", path, "unchecked"),
        _names(table, "engine", path, "vllm"),
    )
    return LintConfig(tp, ignore, engine, _location(path, table, "dump"))


def _names(table: dict[str, Any], key: str, where: object, example: str) -> tuple[str, ...]:
    names = table.get(key, [])
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise FileError(where, f'{key} must be a name or a list of names, such as "{example}".')
    return tuple(names)


def _location(path: Path, table: dict[str, Any], key: str) -> str | None:
    if key not in table:
        return None
    value = table[key]
    if not isinstance(value, str) or not value or "\0" in value:
        raise FileError(path, f"{key} must be a path in quotes.")
    return value if value.startswith("hf://") else str(path.parent / expanded(value))


def _rule(table: dict[str, Any], where: str) -> Rule:
    _check_keys(table, _RULE_KEYS, where)
    if not isinstance(table.get("match"), str):
        raise FileError(where, 'it needs one pattern, such as match = "*.mlp.*".')
    formats = _names(table, "format", where, "nvfp4")
    if not isinstance(table.get("skip", False), bool):
        raise FileError(where, "skip must be true or false, without quotes.")
    limits = []
    for side in ("min", "max"):
        if not isinstance(bounds := table.get(side, {}), dict):
            raise FileError(where, f"{side} must be a table, such as {{ sqnr_db = 20.0 }}.")
        limits += [(side, metric, bound) for metric, bound in bounds.items()]
    return Rule(
        table["match"],
        parse_formats(formats, where),
        parse_orientations(table["orientation"], where) if "orientation" in table else None,
        table.get("skip"),
        parse_limits(limits, where),
        f"{where}:",
    )


def _check_keys(table: dict[str, Any], known: tuple[str, ...], where: object) -> None:
    for key in table:
        if key not in known:
            raise FileError(where, f"unknown key {key!r}. {suggest(key.lower(), known)}")

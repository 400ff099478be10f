"""fpq.toml, or [tool.fpq] in pyproject.toml. docs/configuration.md describes it."""

import os
import tomllib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, ValidationError, convert

from fpq_kernels.internal import suggest
from fpqcli.errors import FileError, FpqError
from fpqcli.findings import Finding
from fpqcli.runtime.paths import expanded
from fpqcli.runtime.text_files import read_text
from fpqcli.settings.parsing import parse_formats, parse_limits, parse_orientations
from fpqcli.settings.recipes import PRODUCTS, Recipe, cookbook
from fpqcli.settings.rules import Rule

VERSION = 1
DEFAULT_TOLERANCE_DB = 0.05
#: For each key of a table: the type of its value, and how a message describes that.
_Keys = dict[str, tuple[Any, str]]
_PATH = Annotated[str, Meta(pattern=r"^[^\0]+$")], "a path in quotes"
_BOOL = bool, "true or false, without quotes"
_NAMES = str | list[str], "a name in quotes, or a list of names"
_KEYS: _Keys = {
    "version": (int, "1"),
    **dict.fromkeys(("checkpoint", "reference", "baseline"), _PATH),
    "tolerance_db": (Annotated[float, Meta(ge=0, lt=1e300)], "a number that is zero or more"),
    "method": (str, 'a name such as "gptq"'),
    "weight_only": _BOOL,
    "lint": (dict, "written as a [lint] table"),
    "recipe": (dict[str, dict[str, Any]], "written as a [recipe.NAME] table"),
    "rule": (list[dict[str, Any]], "written as a [[rule]] table, with double brackets"),
}
_LINT_KEYS: _Keys = {"ignore": _NAMES, "engine": _NAMES, "dump": _PATH}
_LINT_KEYS["tp"] = Annotated[int, Meta(ge=1)], "a whole number that is 1 or more"
_RULE_KEYS: _Keys = {"match": (str, "one pattern"), "format": _NAMES, "skip": _BOOL}
_RULE_KEYS["orientation"] = str, "rowwise, columnwise or both"
_RULE_KEYS |= dict.fromkeys(("min", "max"), (dict, "a table, such as { sqnr_db = 20.0 }"))
_RECIPE_KEYS: _Keys = dict.fromkeys(
    PRODUCTS, (list[str], 'two formats, as in ["nvfp4", "nvfp4:2d"]')
)
_RECIPE_KEYS["base"] = str, "a format or a recipe in quotes"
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
    recipes: tuple[Recipe, ...] = ()
    findings: tuple[Finding, ...] = ()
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
    _check(table, _KEYS, path)
    _check(lint := table.get("lint", {}), _LINT_KEYS, f"{path}, [lint]")
    for keys in (table, lint):
        for key in keys.keys() & {"checkpoint", "reference", "baseline", "dump"}:
            if not keys[key].startswith("hf://"):
                keys[key] = str(path.parent / expanded(keys[key]))
    for name, keys in (tables := table.get("recipe", {})).items():
        _check(keys, _RECIPE_KEYS, f"{path}, [recipe.{name}]")
    try:
        cookbook(recipes := tuple(Recipe(name, **keys) for name, keys in tables.items()))
    except FpqError as error:
        raise FileError(path, str(error)) from None
    numbered = enumerate(table.get("rule", ()), 1)
    rules = (_rule(rule, f"{path}, rule {n}", tables) for n, rule in numbered)
    return Config(
        path,
        **{key: table[key] for key in table.keys() - {"version", "lint", "recipe", "rule"}},
        lint=LintConfig(**lint | {key: _names(lint, key) for key in ("ignore", "engine")}),
        rules=tuple(rules),
        recipes=recipes,
    )


def _names(table: dict[str, Any], key: str) -> tuple[str, ...]:
    return (names,) if isinstance(names := table.get(key, ()), str) else tuple(names)


def _rule(table: dict[str, Any], where: str, recipes: Collection[str]) -> Rule:
    _check(table, _RULE_KEYS, where)
    if "match" not in table:
        raise FileError(where, 'it needs one pattern, such as match = "*.mlp.*".')
    limits = [(side, k, v) for side in ("min", "max") for k, v in table.get(side, {}).items()]
    return Rule(
        table["match"],
        parse_formats(_names(table, "format"), where, recipes),
        parse_orientations(table["orientation"], where) if "orientation" in table else None,
        table.get("skip"),
        parse_limits(limits, where, names=recipes),
        f"{where}:",
    )


def _check(table: dict[str, Any], known: _Keys, where: object) -> None:
    for key, value in table.items():
        if key not in known:
            raise FileError(where, f"unknown key {key!r}. {suggest(key.lower(), list(known))}")
        try:
            convert(value, known[key][0])
        except ValidationError:
            raise FileError(where, f"{key} must be {known[key][1]}.") from None

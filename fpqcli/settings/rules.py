"""Which tensors a command works on, and with which settings."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from fpq_kernels.internal import suggest
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo
from fpqcli.errors import FpqError
from fpqcli.findings import Finding

DEFAULT_FORMATS = ("mxfp8", "nvfp4")

_OPTIMIZER_STATE = re.compile(
    r"(^|[./])(optim(izer)?(_?states?)?(_dict)?|opt_state)[./]"
    r"|(^|[./])((max_)?exp_avg(_sq)?|momentum_buffer)($|[./])"
)
_NAMES_STATE = re.compile("opt|state|exp_?avg|avg_sq|momentum")

#: "min" or "max", and a metric.
LimitKey = tuple[str, str]


@dataclass(frozen=True)
class Rule:
    """Settings for the tensors that match. None leaves a setting to other rules."""

    match: str = "*"
    formats: tuple[str, ...] | None = None
    orientations: tuple[bool, ...] | None = None
    skip: bool | None = None
    limits: Mapping[LimitKey, float] = field(default_factory=dict)
    #: Where it was written. Empty for the plain flags.
    source: str = ""


class _RuleIndex(NamedTuple):
    """Rules by their place. A plan may have one for each tensor, so whole names are looked up."""

    always: list[int]
    globs: list[tuple[int, str]]
    by_name: dict[str, tuple[int, ...]]
    #: The settings that each set of rules gives.
    known: dict[tuple[int, ...], Rule]


@dataclass(frozen=True)
class Selection:
    """The tensors that a command works on, and the rules that give each its settings."""

    #: Most binding first: --rule, the plain flags, then the configuration.
    rules: Sequence[Rule] = ()
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    def choose(self, checkpoint: Checkpoint, findings: list[Finding]) -> list[TensorInfo]:
        """The tensors that are taken. Raises if there are none, and warns of idle patterns."""
        names = [tensor.name for tensor in checkpoint.tensors]
        if not names:
            raise FpqError(f"{checkpoint.label}: it holds no tensors.")
        chosen = [tensor for tensor in checkpoint.tensors if self.takes(tensor.name)]
        patterns = [("--tensor", p) for p in self.include] + [
            ("--exclude", p) for p in self.exclude
        ]
        patterns += [(rule.source, rule.match) for rule in self.rules if rule.source]
        known = set(names) if patterns else set()
        idle = [
            (flag, p)
            for flag, p in patterns
            if p not in known and not (_is_glob(p) and any(matches(p, name) for name in names))
        ]
        if not chosen:
            if self.include and ("--tensor", self.include[0]) in idle:
                hint = _pattern_hint(self.include[0], names)
                raise FpqError(
                    f"{checkpoint.label}: --tensor {self.include[0]!r} matches no tensor. {hint}"
                )
            raise FpqError(f"{checkpoint.label}: --exclude leaves no tensor.")
        for flag, pattern in idle:
            message = f"{flag} pattern {pattern!r} matches no tensor."
            findings.append(Finding("unmatched-pattern", "warning", None, message))
        return chosen

    def takes(self, name: str) -> bool:
        """Whether `--tensor` and `--exclude` take the tensor of this name."""
        if self.include and not any(matches(pattern, name) for pattern in self.include):
            return False
        return not (self.exclude and any(matches(pattern, name) for pattern in self.exclude))

    def settings(self, name: str) -> Rule:
        """A tensor's settings, each from the first matching rule that has it."""
        always, globs, by_name, known = self._index
        places = by_name.get(name, ())
        if globs:
            places += tuple([n for n, glob in globs if matches(glob, name)])
        if places not in known:
            known[places] = self._merged([self.rules[n] for n in sorted((*always, *places))])
        return known[places]

    @cached_property
    def _index(self) -> _RuleIndex:
        index = _RuleIndex([], [], {}, {})
        for n, rule in enumerate(self.rules):
            if rule.match == "*":
                index.always.append(n)
            elif _is_glob(rule.match):
                index.globs.append((n, rule.match))
            else:
                index.by_name[rule.match] = (*index.by_name.get(rule.match, ()), n)
        return index

    @staticmethod
    def _merged(rules: Sequence[Rule]) -> Rule:
        skipping = next((rule for rule in rules if rule.skip is not None), Rule())
        return Rule(
            skipping.match,
            next((rule.formats for rule in rules if rule.formats), None),
            next((rule.orientations for rule in rules if rule.orientations), None),
            skipping.skip,
            {key: bound for rule in reversed(rules) for key, bound in rule.limits.items()},
        )

    def why_not(self, tensor: TensorInfo, settings: Rule, any_axes: bool = False) -> str | None:
        """Says why a tensor can be neither measured nor quantized, or None if it can."""
        if settings.skip:
            return f"skipped by rule: {settings.match}"
        if tensor.kind == "unsupported":
            return f"unsupported: {tensor.reason} ({tensor.nbytes:,} bytes)"
        if tensor.kind == "auxiliary":
            return "quantization bookkeeping"
        if tensor.numel == 0:
            return "empty"
        if tensor.kind == "plain" and len(tensor.shape or ()) < 2 and not any_axes:
            return "fewer than two axes"
        if tensor.kind == "plain" and tensor.dtype not in HIGH_PRECISION:
            return f"not a high-precision float: {tensor.dtype}"
        name = tensor.name
        may_be_state = "opt" in name or "exp_avg" in name or "momentum" in name
        if may_be_state and _OPTIMIZER_STATE.search(name):
            # A pattern for a layer also matches that layer's optimizer state, without meaning to.
            naming = (p for p in self.include if p in ("*", name) or _NAMES_STATE.search(p))
            if not any(matches(pattern, name) for pattern in naming):
                return "optimizer state: name it with --tensor to include it"
        return None


def matches(pattern: str, name: str) -> bool:
    """Whether a name fits a glob, in which * crosses dots. A name always matches itself."""
    return pattern in ("*", name) or _compiled(pattern).match(name) is not None


def _is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(pattern))


def _pattern_hint(pattern: str, names: list[str]) -> str:
    if any(pattern in name for name in names):
        return f"A pattern must match the whole name: try '*{pattern}*'."
    nearest = suggest(pattern, names[:5000])
    return nearest if nearest.startswith("Did") else "`fpq inspect --all` lists the names."

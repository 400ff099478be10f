"""Which tensors a command works on, and with which settings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fpq_kernels.internal import suggest
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.settings.globs import GlobIndex

DEFAULT_FORMATS = ("mxfp8", "nvfp4")
#: How the name of a model's setting starts, in a finding and in a pattern that leaves it out.
SETTING = "setting:"
#: Why the state of an optimizer is skipped.
OPTIMIZER_STATE = "optimizer state: name it with --tensor to include it"

_OPTIMIZER_STATE = re.compile(
    r"(^|[./])(optim(izer)?(_?states?)?(_dict)?|opt_state)[./]"
    r"|(^|[./])((max_)?exp_avg(_sq)?|momentum_buffer)($|[./])"
)
_NAMES_STATE = re.compile("opt|state|exp_?avg|avg_sq|momentum")


class LimitKey(NamedTuple):
    """What a limit is on."""

    #: "min" or "max".
    side: str
    metric: str
    #: The only format, or family of formats, that it applies to. It is empty for all.
    format: str = ""

    def __str__(self) -> str:
        return f"{self.side} {self.metric}{'@' * bool(self.format)}{self.format}"

    def covers(self, name: str) -> bool:
        """Whether it is on a row of this format. A variant's method follows a plus sign."""
        fmt = name.partition("+")[0]
        return self.format in ("", name, fmt, fmt.partition(":")[0])


@dataclass(frozen=True)
class Rule:
    """Settings for the tensors that match. None leaves a setting to other rules."""

    match: str = "*"
    formats: tuple[str, ...] | None = None
    orientations: tuple[bool, ...] | None = None
    skip: bool | None = None
    #: The most binding first.
    limits: Mapping[LimitKey, float] = field(default_factory=dict)
    #: Where it was written. Empty for the plain flags.
    source: str = ""

    @property
    def quantizes(self) -> bool:
        """Whether it gives a format that is no plain dtype."""
        return any(name not in HIGH_PRECISION for name in self.formats or ())

    def limits_for(self, fmt: str) -> dict[LimitKey, float]:
        """The limits on a row of this format: for each side of a metric, the first that applies."""
        found: dict[tuple[str, str], LimitKey] = {}
        for key in self.limits:
            if key.covers(fmt):
                found.setdefault(key[:2], key)
        return {key: self.limits[key] for key in found.values()}


@dataclass(frozen=True)
class Selection:
    """The tensors that a command works on, and the rules that give each its settings."""

    #: Most binding first: --rule, the plain flags, then the configuration.
    rules: Sequence[Rule] = ()
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    #: What the user should know about the configuration that the rules came from.
    findings: Sequence[Finding] = ()

    def choose(self, checkpoint: Checkpoint, findings: list[Finding]) -> list[TensorInfo]:
        """The tensors that are taken. Raises if there are none, and warns of idle patterns."""
        names = [tensor.name for tensor in checkpoint.tensors]
        if not names:
            raise FpqError(f"{checkpoint.label}: it holds no tensors.")
        chosen = [tensor for tensor in checkpoint.tensors if self.takes(tensor.name)]
        idle = [("--tensor", self.include[n]) for n in self._included.unmatched(names)]
        idle += [("--exclude", self.exclude[n]) for n in self._excluded.unmatched(names)]
        if any(rule.source for rule in self.rules):
            unused = (self.rules[n] for n in self._index.unmatched(names))
            idle += [(rule.source, rule.match) for rule in unused]
        if not chosen:
            if self.include and ("--tensor", self.include[0]) in idle:
                hint = _pattern_hint(self.include[0], names)
                raise FpqError(
                    f"{checkpoint.label}: --tensor {self.include[0]!r} matches no tensor. {hint}"
                )
            raise FpqError(f"{checkpoint.label}: --exclude leaves no tensor.")
        findings += self.findings
        for flag, pattern in (pair for pair in idle if not pair[1].startswith(SETTING)):
            message = f"{flag} pattern {pattern!r} matches no tensor."
            findings.append(Finding("unmatched-pattern", "warning", None, message))
        return chosen

    def takes(self, name: str) -> bool:
        """Whether `--tensor` and `--exclude` take the tensor of this name."""
        if self.include and not self._included.matching(name):
            return False
        return not (self.exclude and self._excluded.matching(name))

    def covers(self, name: str) -> bool:
        """Whether a gate is to judge this: it is taken, and no rule skips it."""
        return self.takes(name) and not self.settings(name).skip

    def settings(self, name: str) -> Rule:
        """A tensor's settings, each from the first matching rule that has it."""
        if (found := self._by_name.get(name)) is None:
            places = self._index.matching(name)
            if places not in self._by_places:
                self._by_places[places] = self._merged([self.rules[n] for n in places])
            found = self._by_name[name] = self._by_places[places]
        return found

    def settings_of_any(self, *names: str) -> Rule:
        """The settings of something that has several names, any of which a rule may match."""
        places = sorted({n for name in names for n in self._index.matching(name)})
        return self._merged([self.rules[n] for n in places])

    def rules_for(self, name: str) -> list[Rule]:
        """The rules that match a tensor, the most binding first."""
        return [self.rules[n] for n in self._index.matching(name)]

    @cached_property
    def _index(self) -> GlobIndex:
        return GlobIndex([rule.match for rule in self.rules])

    @cached_property
    def _included(self) -> GlobIndex:
        return GlobIndex(self.include)

    @cached_property
    def _excluded(self) -> GlobIndex:
        return GlobIndex(self.exclude)

    @cached_property
    def _by_places(self) -> dict[tuple[int, ...], Rule]:
        return {}

    @cached_property
    def _by_name(self) -> dict[str, Rule]:
        return {}

    @staticmethod
    def _merged(rules: Sequence[Rule]) -> Rule:
        skipping = next((rule for rule in rules if rule.skip is not None), Rule())
        limits: dict[LimitKey, float] = {}
        for rule in rules:
            limits |= {key: bound for key, bound in rule.limits.items() if key not in limits}
        return Rule(
            skipping.match,
            next((rule.formats for rule in rules if rule.formats), None),
            next((rule.orientations for rule in rules if rule.orientations), None),
            skipping.skip,
            limits,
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
        if tensor.kind == "plain" and not any_axes and tensor.is_vector:
            stacked = len(tensor.shape or ()) > 1
            return "a stack of norms or biases" if stacked else "fewer than two axes"
        if tensor.kind == "plain" and tensor.dtype not in HIGH_PRECISION:
            return f"not a high-precision float: {tensor.dtype}"
        name = tensor.name
        may_be_state = "opt" in name or "exp_avg" in name or "momentum" in name
        if may_be_state and _OPTIMIZER_STATE.search(name):
            # A pattern for a layer also matches that layer's optimizer state, without meaning to.
            naming = (self.include[n] for n in self._included.matching(name))
            if not any(p in ("*", name) or _NAMES_STATE.search(p) for p in naming):
                return OPTIMIZER_STATE
        return None


def _pattern_hint(pattern: str, names: list[str]) -> str:
    if any(pattern in name for name in names):
        return f"A pattern must match the whole name: try '*{pattern}*'."
    nearest = suggest(pattern, names[:5000])
    return nearest if nearest.startswith("Did") else "`fpq inspect --all` lists the names."

"""What `fpq eval` is asked to do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fpqcli.errors import FpqError
from fpqcli.models.text.corpus import Corpus
from fpqcli.results.metrics import QUALITY, TRAINING
from fpqcli.runtime.devices import require_gpu
from fpqcli.settings.parsing import limit_flags, one_of, parse_limits
from fpqcli.workflows.evaluate.gate import DEFAULT_TOLERANCE_PCT, QualityGate, load_quality_baseline
from fpqcli.workflows.request import VERDICT_SUFFIXES, Texts
from fpqcli.workflows.writing_request import WritingRequest

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_NOT_FOR_TRAINING = ("reference", "dump", "method", "calibrate", "kv_cache", "baseline")


@dataclass(frozen=True, kw_only=True)
class EvalRequest(WritingRequest):
    """The options of `fpq eval`."""

    options = (
        "path texts column tokens steps length formats rules tensors exclude weight_only reference "
        "train dump method calibrate kv_cache min max baseline tolerance_pct update_baseline "
        "dtype seed "
        "stored_scale_layout output config device"
    )
    suffixes = VERDICT_SUFFIXES

    texts: Sequence[Path] = ()
    tokens: Path | None = None
    steps: int | None = None
    length: int | None = None
    seed: int = 0
    reference: str | None = None
    train: bool = False
    dtype: str = "float32"
    min: Texts = ()
    max: Texts = ()
    baseline: str | None = None
    tolerance_pct: float | None = None
    update_baseline: bool = False
    device: str = "auto"

    def __post_init__(self) -> None:
        for name in _NOT_FOR_TRAINING if self.train else ():
            if getattr(self, name):
                raise FpqError(
                    f"--{name.replace('_', '-')} cannot go with --train, which compares recipes."
                )
        super().__post_init__()

    @cached_property
    def arithmetic(self) -> str:
        """The name of the dtype that the models run in."""
        name = one_of(self.dtype, [*_DTYPES.values(), *_DTYPES], "--dtype")
        return _DTYPES.get(name, name)

    @cached_property
    def text(self) -> Corpus | None:
        """The text to run, if any was given."""
        for flag, value, least in (("--steps", self.steps, 1), ("--length", self.length, 2)):
            if value is not None and value < least:
                raise FpqError(f"{flag} must be {least} or more, not {value}.")
        if self.texts and self.tokens:
            raise FpqError("pass --text or --tokens, not both.")
        if self.compute.required_gpu:
            require_gpu(self.compute.required_gpu)
        self.protect(filter(None, [self.tokens]))
        return self.open_text(self.texts) if self.texts else None

    @cached_property
    def gate(self) -> QualityGate:
        """The limits and the baseline. Those of the configuration are for `check`."""
        metrics = [metric.name for metric in (TRAINING if self.train else QUALITY)]
        limits = parse_limits(limit_flags(self.min, self.max), metrics=metrics, names=self.cookbook)
        if self.baseline == "":
            raise FpqError("--baseline is empty. Is a shell variable unset?")
        if self.baseline is None:
            if self.update_baseline or self.tolerance_pct is not None:
                flag = "--update-baseline" if self.update_baseline else "--tolerance-pct"
                raise FpqError(f"{flag} needs --baseline FILE.")
            if not limits and any(file.suffix.lower() == ".xml" for file in self.output):
                raise FpqError(
                    "no limit was given, so the gate could not fail. Set --max or --baseline."
                )
            return QualityGate(limits)
        tolerance = DEFAULT_TOLERANCE_PCT if self.tolerance_pct is None else self.tolerance_pct
        if not 0 <= tolerance < math.inf:
            raise FpqError(f"--tolerance-pct must be zero or more, and finite, not {tolerance}.")
        path = Path(self.baseline)
        old = load_quality_baseline(path, self.update_baseline)
        self.protect([path])
        self.protect([], *[path] * self.update_baseline)
        return QualityGate(limits, path, old, tolerance, self.update_baseline)

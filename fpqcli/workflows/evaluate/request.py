"""What `fpq eval` is asked to do."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fpqcli.engines.servers import Server
from fpqcli.errors import FpqError
from fpqcli.models.text.corpus import Corpus
from fpqcli.quantizing.methods import NEAREST
from fpqcli.quantizing.methods.method import Method
from fpqcli.results.metrics import QUALITY, TRAINING
from fpqcli.results.rows import SERVED
from fpqcli.runtime.devices import require_gpu
from fpqcli.settings.parsing import limit_flags, one_of, parse_limits
from fpqcli.workflows.evaluate.gate import DEFAULT_TOLERANCE_PCT, QualityGate, load_quality_baseline
from fpqcli.workflows.request import VERDICT_SUFFIXES, Texts
from fpqcli.workflows.writing_request import WritingRequest

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_NOT_FOR_TRAINING = ("reference", "dump", "method", "calibrate", "kv_cache", "baseline", "server")


@dataclass(frozen=True, kw_only=True)
class EvalRequest(WritingRequest):
    """The options of `fpq eval`."""

    options = (
        "path others texts column tokens steps length formats rules tensors exclude weight_only "
        "reference explain server served_model train dump method calibrate kv_cache min max "
        "baseline tolerance_pct update_baseline dtype seed stored_scale_layout output config device"
    )
    suffixes = VERDICT_SUFFIXES

    #: Further checkpoints to run beside the one at `path`.
    others: Texts = ()
    texts: Sequence[Path] = ()
    tokens: Path | None = None
    seed: int = 0
    reference: str | None = None
    explain: bool = False
    server: str | None = None
    served_model: str | None = None
    train: bool = False
    dtype: str = "float32"
    min: Texts = ()
    max: Texts = ()
    baseline: str | None = None
    tolerance_pct: float | None = None
    update_baseline: bool = False

    def __post_init__(self) -> None:
        for name in _NOT_FOR_TRAINING if self.train else ():
            if getattr(self, name):
                raise FpqError(
                    f"--{name.replace('_', '-')} cannot go with --train, which compares recipes."
                )
        if self.others and (self.train or self.server):
            raise FpqError(f"--{'train' if self.train else 'server'} takes one model, not several.")
        super().__post_init__()

    @property
    def usual_method(self) -> Method:
        """With no inputs to learn from, a format's name means its own rounding, as in training."""
        return super().usual_method if self.inputs.are_known else NEAREST

    @cached_property
    def stored_names(self) -> list[str]:
        """What the rows of the checkpoints are called: "stored" for one, or else their names."""
        if not self.others:
            return ["stored"]
        paths = [self.path or "", *self.others]
        if len(set(map(os.path.realpath, paths))) < len(paths):
            raise FpqError("a checkpoint is named twice.")
        names = [Path(path).name for path in paths]
        return names if all(names) and len(set(names)) == len(names) else paths

    @cached_property
    def engine(self) -> Server | None:
        """The server to compare with the checkpoint. Nothing is sent to it yet."""
        if self.server is None and self.served_model is not None:
            raise FpqError("--served-model needs --server URL.")
        return None if self.server is None else Server(self.server, self.served_model)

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
        flags = list(limit_flags(self.min, self.max))
        names = [*self.cookbook, *self.stored_names, SERVED]
        names += [key.partition("@")[2].strip() for _, key, _ in flags if "+" in key]
        limits = parse_limits(flags, metrics=metrics, names=names)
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

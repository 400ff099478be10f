"""Decides in which formats each tensor is measured, and against which original."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from fpq_kernels.internal import Backend, parse_format
from fpqcli.checkpoints.containers.dtypes import BITS, HIGH_PRECISION
from fpqcli.checkpoints.pairing import Original, Reference
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo, conv1d_weights
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.cases import Case, decoded, own_values
from fpqcli.results.report import Skipped
from fpqcli.results.rows import orientation_name
from fpqcli.settings.parsing import scaled_format
from fpqcli.settings.rules import DEFAULT_FORMATS, OPTIMIZER_STATE, Rule, Selection

#: The rows of a tensor that tell apart the ways in which its original might be arranged.
_SAMPLE_ROWS = 128
UNPAIRED = "unpaired"


@dataclass(frozen=True)
class Subject:
    """What is measured: a checkpoint, the tensors chosen from it, and any reference."""

    checkpoint: Checkpoint
    selection: Selection
    reference: Checkpoint | None = None
    requantize: bool = False
    amax: float | None = None
    seed: int = 0

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoint, and its reference if it has one."""
        return [self.checkpoint, *filter(None, [self.reference])]

    @property
    def is_local(self) -> bool:
        """Whether no file comes from the Hub, whose connection a forked child could not share."""
        return not any(checkpoint.label.startswith("hf://") for checkpoint in self.checkpoints)

    def confirm_unchanged(self) -> None:
        """Raises if any file has changed since it was opened."""
        for checkpoint in self.checkpoints:
            checkpoint.confirm_unchanged()


@dataclass
class CaseList:
    """The cases to measure, and what was left out and why."""

    #: For each tensor that has any.
    cases: list[list[Case]] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    #: Floating tensors that the user did not rule out, but that have no case.
    unmeasured: list[TensorInfo] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    #: Where names and shapes left several originals open: all of them.
    arrangements: dict[TensorInfo, list[Original]] = field(default_factory=dict)
    #: The pairing with the reference, if there is one.
    reference: Reference | None = None

    def require_readable(self, source: str) -> None:
        """Raises if there is nothing to measure and some chosen tensor could not be read."""
        unread = [finding for finding in self.findings if finding.code == "unsupported"]
        if unread and not self.cases:
            more = f" {len(unread) - 1:,} more cannot be read either." * (len(unread) > 1)
            problem = f"{unread[0].name}: {unread[0].message}{more}"
            raise FpqError(f"{source}: nothing was measured. {problem} `fpq inspect` lists them.")


def find_cases(subject: Subject, backend: Backend[Any]) -> CaseList:
    """Lists each chosen tensor's cases. It reads data only to settle an ambiguous pairing."""
    return _CaseFinder(subject, backend).run()


class _CaseFinder:
    def __init__(self, subject: Subject, backend: Backend[Any]) -> None:
        self.subject, self.backend = subject, backend
        self.result = CaseList(findings=list(subject.checkpoint.findings))
        self.findings = self.result.findings
        self.conv1d = conv1d_weights(subject.checkpoint.tensors)
        self.reference = None
        if subject.reference is not None:
            self.reference = Reference(
                subject.checkpoint, subject.reference, partial(decoded, backend)
            )
        self.result.reference = self.reference

    def run(self) -> CaseList:
        selection, result = self.subject.selection, self.result
        tensors = selection.choose(self.subject.checkpoint, result.findings)
        # A rule may keep a tensor in a plain dtype, as a plan does. --format cannot measure one.
        for name in (n for rule in selection.rules if not rule.source for n in rule.formats or ()):
            scaled_format(name)
        for tensor in tensors:
            settings = selection.settings(tensor.name)
            compared = self.reference is not None and not tensor.in_quantized_file
            if reason := selection.why_not(tensor, settings, any_axes=compared):
                self.skip(tensor, reason)
                if tensor.kind == "unsupported" and not settings.skip:
                    self.warn("unsupported", tensor, f"fpq cannot read it: {tensor.reason}.")
            elif cases := (self.quantized if tensor.copies else self.plain)(tensor, settings):
                result.cases.append(cases)
                continue
            ruled_out = selection.why_not(tensor, settings, any_axes=True)
            if tensor.kind == "plain" and ruled_out in (None, OPTIMIZER_STATE):
                result.unmeasured.append(tensor)
            elif (
                tensor.kind == "auxiliary" and tensor.dtype in HIGH_PRECISION and not settings.skip
            ):
                result.unmeasured += [tensor] * (tensor.numel > 0)
        self.check_amax()
        self.check_reference()
        return result

    def plain(self, tensor: TensorInfo, settings: Rule) -> list[Case]:
        values = own_values(tensor)
        assert values is not None
        if values.dtype == "float64":
            message = "float64 values are rounded to float32 before they are measured."
            self.note("float64", tensor, message)
        cases, formats = [], settings.formats
        if tensor.in_quantized_file:
            if not formats:
                self.skip(tensor, "left in high precision: pass --format to simulate it")
        elif self.reference is not None:
            # Only the blocks matter, for summing in.
            fmt = replace(parse_format("mxfp8"), name=tensor.dtype)
            if case := self.paired(Case(tensor, fmt, False, "stored", values, values.planes)):
                cases.append(case)
            else:
                self.skip(tensor, f"{UNPAIRED}: not in the reference")
        else:
            formats = formats or DEFAULT_FORMATS
        scaled = [name for name in formats or () if name not in BITS]
        if formats and not scaled and (tensor.in_quantized_file or self.reference is None):
            self.skip(tensor, f"left in high precision: a rule gives it {formats[0]}")
        for name in () if tensor.is_vector else scaled:
            for columnwise in settings.orientations or (False,):
                cases.append(
                    self.simulated(
                        Case(tensor, scaled_format(name), columnwise, "simulated", values)
                    )
                )
        if tensor in self.conv1d and scaled and not settings.orientations:
            message = (
                "it is [in, out], so --orientation columnwise gives the blocks that a GEMM uses."
            )
            self.note("input-first", tensor, message)
        if tensor.view.parts > 1 and any(case.origin == "simulated" for case in cases):
            message = "it is taken for a stack of experts, each with its own tensor scale."
            if tensor.input_first and not settings.orientations:
                message += " Its input axis is the rows: exporters use --orientation columnwise."
            self.note("stack-of-experts", tensor, message)
        return cases

    def quantized(self, tensor: TensorInfo, settings: Rule) -> list[Case]:
        orientations = settings.orientations or (tensor.copies[0].columnwise,)
        copies = [c for c in tensor.copies if c.columnwise in orientations] or [tensor.copies[0]]
        cases = [Case(tensor, c.format, c.columnwise, "stored", c, c) for c in copies]
        original, is_lost = own_values(tensor), tensor.rescaling is not None
        exported, factors = original, None
        if original is None and self.reference and (paired := self.paired(cases[0])):
            assert isinstance(paired.basis, Original)
            original, is_lost = paired.basis, self.reference.is_lost(tensor)
            exported, factors = (
                self.reference.as_exported(tensor, original),
                self.reference.column_factors(tensor),
            )
        if original and tensor.rescaling and is_lost:
            message = (
                f"{tensor.rescaling.what} was folded into it and is lost, so its error is unknown."
            )
            self.warn("transform-lost", tensor, message)
        elif exported:
            cases = [replace(case, basis=exported, column_factors=factors) for case in cases]

        have = {(case.format.name, case.columnwise) for case in cases}
        # Without a format, an orientation that is not stored is simulated in the stored format.
        names = settings.formats or (copies[0].format.name,)
        for name, columnwise in ((n, o) for n in names if n not in BITS for o in orientations):
            if (name, columnwise) in have or (
                not settings.formats and len(copies) == len(orientations) > 1
            ):
                continue
            fmt = scaled_format(name) if settings.formats else copies[0].format
            if original or self.subject.requantize:
                case = Case(tensor, fmt, columnwise, "simulated", original or copies[0])
                cases.append(
                    self.simulated(case if original else replace(case, origin="requantized"))
                )
            else:
                wanted = f"{orientation_name(columnwise)} {name}"
                advice = f"{wanted} needs --reference, or --requantize to use the decoded values"
                self.skip(tensor, f"already {copies[0].format}: {advice}")
        return cases

    def simulated(self, case: Case) -> Case:
        amax = self.subject.amax if case.format.has_tensor_scale else None
        if amax is None and self.subject.seed == case.seed:
            return case
        return replace(case, amax=amax, seed=self.subject.seed)

    def paired(self, case: Case) -> Case | None:
        """The case with its original as the basis."""
        assert self.reference is not None
        tensor = case.tensor
        if len(originals := self.reference.originals(tensor)) > 1:
            self.result.arrangements[tensor] = [
                self.reference.as_exported(tensor, o) for o in originals
            ]
        candidates = [replace(case, basis=found) for found in originals]
        if not candidates:
            self.warn("unpaired", tensor, f"{self.reference.why_unpaired(tensor)}.")
            return None
        best = min(candidates, key=self.sample_error) if len(candidates) > 1 else candidates[0]
        if partner := self.reference.guessed_partner(tensor):
            message = f"it is compared with {partner}, the nearest name in the reference."
            self.note("paired-by-guess", tensor, message)
        if isinstance(best.basis, Original) and best.basis.how:
            message = f"its original is rearranged to match: {best.basis.how}."
            self.note("rearranged", tensor, message)
        return best

    def sample_error(self, case: Case) -> float:
        rows, cols = case.tensor.view.matrix
        window = slice(0, min(rows, _SAMPLE_ROWS)), slice(0, cols)
        x = case.scan(0, self.backend).window(window)
        return self.backend.measure(x, case.recipe(0).for_window(*window)).errors.error

    def check_amax(self) -> None:
        if self.subject.amax is None:
            return
        cases = [case for group in self.result.cases for case in group]
        if not any(case.amax is not None for case in cases):
            raise FpqError("--amax needs a simulated format with a tensor scale: nvfp4 or fp8.")
        if others := sorted({case.format.name for case in cases if case.amax is None}):
            message = f"--amax does not apply to {', '.join(others)}."
            self.findings.append(Finding("amax-ignored", "info", None, message))

    def check_reference(self) -> None:
        findings, reference = self.findings, self.reference
        if reference is None:
            if any(not case.has_error for group in self.result.cases for case in group):
                message = "error metrics need the original: --reference ORIGINAL supplies them."
                findings.append(Finding("no-original", "info", None, message))
            return
        if any(tensor.values is None for tensor in reference.used):
            message = "the reference is quantized too, so errors are against its decoded values."
            findings.append(Finding("quantized-reference", "warning", None, message))
        selection = self.subject.selection
        for tensor in reference.left_over():
            name = tensor.name
            if selection.takes(name) and not selection.why_not(tensor, selection.settings(name)):
                self.warn("unpaired-reference", tensor, "it is in the reference only.")

    def skip(self, tensor: TensorInfo, reason: str) -> None:
        self.result.skipped.append(Skipped(tensor, reason))

    def note(self, code: str, tensor: TensorInfo, message: str) -> None:
        self.findings.append(Finding(code, "info", tensor.name, message))

    def warn(self, code: str, tensor: TensorInfo, message: str) -> None:
        self.findings.append(Finding(code, "warning", tensor.name, message))

"""`fpq quantize` decides what to write, checks the destination, and then writes it whole."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fpqcli.checkpoints.containers.folders import LocalFolder
from fpqcli.checkpoints.opening import find_folder
from fpqcli.checkpoints.tensors import Checkpoint, model_config
from fpqcli.checkpoints.writing.model_folder import Companions, find_companions, why_not_replaceable
from fpqcli.errors import FileError, FpqError
from fpqcli.findings import Finding
from fpqcli.quantizing.assignment import Assignment, assign
from fpqcli.quantizing.decoding import OLD_FILES, PROVENANCE, no_longer_quantized
from fpqcli.quantizing.loadable import engine_verdicts
from fpqcli.quantizing.manifest import manifest_of
from fpqcli.quantizing.saved_work import resumable_folder
from fpqcli.quantizing.writer import needed_bytes, write_checkpoint
from fpqcli.results.report import CommandReport
from fpqcli.runtime.drafts import Destination
from fpqcli.runtime.paths import expanded
from fpqcli.runtime.progress import Stages, silently
from fpqcli.settings.plan_file import is_weight_only_plan
from fpqcli.workflows.writing_request import CalibratingRequest


@dataclass(frozen=True, kw_only=True)
class QuantizeRequest(CalibratingRequest):
    """The options of `fpq quantize`. `folder` is its `--output`."""

    options = (
        "folder path formats method dump calibrate column steps length kv_cache weight_only "
        "engines requantize tensors exclude rules force config device threads"
    )

    folder: Path
    requantize: bool = False
    force: bool = False

    def __post_init__(self) -> None:
        if self.cache_format == "nvfp4":
            raise FpqError(
                "--kv-cache: a checkpoint can declare only fp8. `fpq eval` simulates nvfp4."
            )
        if self.cache_format and self.calibrate is None:
            raise FpqError(
                "--kv-cache needs --calibrate FILE, since a dump holds no keys or values."
            )
        if self.folder.suffix.lower() == ".gguf":
            problem = f"{self.folder}: `fpq quantize` writes a folder, and no GGUF file"
            raise FpqError(
                f"{problem}. Write NVFP4 with --output DIR, and then run llama.cpp's "
                f"`convert_hf_to_gguf.py DIR --outfile {self.folder}`."
            )
        super().__post_init__()


def run_quantize(request: QuantizeRequest, stage: Stages = silently) -> CommandReport:
    """Writes the quantized checkpoint, and reports on the layers that it holds."""
    checkpoint, inputs = request.open(request.path), request.inputs
    ranks, task = request.compute.ranks, (checkpoint.label, request.chosen_method.name)
    if ranks.rank:
        request.run_calibration(_assignment(request, checkpoint), None, stage)
        ranks.gather(None, task)  # This rank ends here, since rank 0 alone writes.
    findings = _about_plan(request)
    companions = _companions(checkpoint, request.folder, findings)
    for name in OLD_FILES if request.requantize else ():
        companions.files.pop(name, None)
    objection = partial(why_not_replaceable, companions.files)
    destination = Destination(request.folder, request.force, objection)
    read = [*checkpoint.inputs, *(inputs.dump.paths if inputs.dump else ())]
    with destination.claimed(read), resumable_folder(destination.target) as saved:
        assignment = _assignment(request, checkpoint)
        if assignment.needs_calibration:
            foreseen = manifest_of(assignment.foreseen())
            engine_verdicts(foreseen, request.chosen_engines, [])
            destination.require_space(
                needed_bytes(foreseen, companions) + _bytes_to_save(assignment, saved)
            )
        request.run_calibration(assignment, saved, stage)
        ranks.gather(None, task)
        manifest = manifest_of(assignment)
        quantizes_inputs = any(group.scheme.activations for group in assignment.groups)
        findings += no_longer_quantized(checkpoint, quantizes_inputs, bool(assignment.cache_scales))
        assignment.layers.findings += findings
        engines = engine_verdicts(manifest, request.chosen_engines, assignment.layers.findings)
        destination.require_space(needed_bytes(manifest, companions))
        with destination.staged() as draft, stage("wrote", "elements") as progress:
            try:
                write_checkpoint(manifest, companions, draft, request.threads, progress)
            finally:
                # A file that shrank would explain any other error.
                checkpoint.confirm_unchanged()
                if inputs.dump:
                    inputs.dump.confirm_unchanged()
            written = sum(file.stat().st_size for file in draft.glob("*.safetensors"))
    report = manifest.report()
    report.extra |= {"output": str(request.folder), "model_bytes": written}
    report.extra |= {"method": assignment.method.name, "engines": engines}
    report.extra["calibration"] = manifest.config.get(PROVENANCE, {}).get("calibration")
    return report


def _assignment(request: QuantizeRequest, checkpoint: Checkpoint) -> Assignment:
    how = {"weight_only": request.is_weight_only, "requantize": request.requantize}
    return assign(checkpoint, request.selection, request.chosen_method, request.inputs, **how)


def _bytes_to_save(assignment: Assignment, saved: Path) -> int:
    """What the codes that a method chooses take on the disk, less what an earlier run saved."""
    groups = assignment.groups if assignment.method.solve else ()
    codes = sum(
        t.numel // g.scheme.format.element.codes_per_byte for g in groups for t in g.tensors
    )
    return max(0, codes - sum(file.stat().st_size for file in saved.glob("*/*.npz")))


def _about_plan(request: QuantizeRequest) -> list[Finding]:
    plan, quantizes_inputs = (
        request.configuration.path,
        request.inputs.are_known and not request.is_weight_only,
    )
    if not (quantizes_inputs and plan and is_weight_only_plan(plan)):
        return []
    message = (
        "the plan is for inputs in high precision, but these are calibrated and quantized. "
        "Pass --weight-only, or plan without it."
    )
    return [Finding("weight-only-plan", "warning", None, message)]


def _companions(checkpoint: Checkpoint, output: Path, findings: list[Finding]) -> Companions:
    """Only a configuration marks the folder of a file as a model's."""
    folder, member = find_folder(checkpoint.label, [])
    target = Path(os.path.realpath(expanded(output)))
    whole = folder.path.resolve() if isinstance(folder, LocalFolder) and not member else None
    if whole and target.is_relative_to(whole):
        raise FileError(output, "fpq never writes into its input. Name a folder outside it.")
    if not model_config(checkpoint):
        message = "the input has no config.json, so the one written has only quantization_config."
        findings.append(Finding("no-model-config", "warning", None, message))
        if member:
            return Companions()
    weights = {file.label for file in checkpoint.archive.files}
    companions = find_companions(folder, weights, with_folders=not member)
    if companions.left_out:
        message = (
            f"folders with weights of their own are not copied: {', '.join(companions.left_out)}."
        )
        findings.append(Finding("not-copied", "info", None, message))
    return companions

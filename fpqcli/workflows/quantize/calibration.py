"""Gives `quantize` and `eval` an assignment, with whatever a calibration chooses for it."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fpq_kernels.internal import E4M3
from fpqcli.checkpoints.dumps import Dump
from fpqcli.checkpoints.tensors import Checkpoint
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.quantizing.assignment import Assignment, assign
from fpqcli.quantizing.ready import CacheScales, Provider
from fpqcli.runtime.devices import require_gpu
from fpqcli.runtime.paths import expanded
from fpqcli.runtime.progress import Stages
from fpqcli.settings.rules import Selection
from fpqcli.workflows.writing_request import WritingRequest


@dataclass
class Calibrated:
    """An assignment, the bytes that were chosen for it, and the scales of its KV cache."""

    assignment: Assignment
    provider: Provider | None = None
    #: By the number of a block: the name of its attention in the checkpoint, and the scales.
    cache: dict[int, tuple[str, CacheScales]] | None = None


@contextmanager
def calibrated(
    request: WritingRequest,
    checkpoint: Checkpoint,
    selection: Selection,
    dump: Dump | None,
    stage: Stages,
    output: Path | None,
) -> Iterator[Calibrated]:
    """Runs any calibration. With no `output`, the model is only to be simulated.

    The work is kept beside `output` until the block ends normally, so that a run can resume.
    """
    method = request.chosen_method
    assigned = partial(
        assign,
        checkpoint,
        selection,
        method=method,
        weight_only=request.is_weight_only,
        requantize=getattr(request, "requantize", False),
        simulated=output is None,
    )
    if method == "gptq" and not (dump or request.calibrate):
        raise FpqError(
            "the method gptq needs the layers' inputs. Pass --calibrate FILE or --dump DIR."
        )
    assignment = assigned(dump)
    if not assignment.groups or (request.calibrate is None and method != "gptq"):
        yield Calibrated(assignment)
        return
    if request.compute.required_gpu:
        require_gpu(request.compute.required_gpu)

    from fpqcli.workflows.quantize.calibration_run import run_calibration, smoothed_norms

    with _work_folder(output) as root:
        work = run_calibration(request, checkpoint, assignment, dump, root, stage)
        records = work.records.values()
        if dump is None:
            found = assignment.layers.findings
            assignment = assigned(
                {name: amax for r in records for name, amax in r["amaxes"].items()}
            )
            assignment.layers.findings += (f for f in found if f.code == "resumed")
        assignment.norms = smoothed_norms(work, checkpoint)
        for name, why in (pair for record in records for pair in record["fallbacks"].items()):
            message = f"{why}, so its scales were searched in place of GPTQ."
            assignment.layers.findings.append(Finding("gptq-fallback", "warning", name, message))
        cache = {
            number: (own[0], CacheScales(*(amax / E4M3.max or 1.0 for amax in own[1:])))
            for number, record in work.records.items()
            if (own := record.get("cache"))
        }
        yield Calibrated(assignment, work.weight, cache or None)


@contextmanager
def _work_folder(output: Path | None) -> Iterator[Path]:
    if output is None:
        with tempfile.TemporaryDirectory(prefix="fpq-") as scratch:
            yield Path(scratch)
        return
    target = expanded(output).resolve()
    root = target.with_name(f".{target.name}.fpq-resume")
    try:
        yield root
    except BaseException:
        with suppress(OSError):
            if not any(root.glob("*/*.json")):
                shutil.rmtree(root)
        raise
    shutil.rmtree(root, ignore_errors=True)

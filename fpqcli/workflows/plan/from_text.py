"""Predicts each layer's damage as its share of the KL divergence on a text. It needs torch."""

import glob
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fpqcli.checkpoints.names import Key, key_of
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo
from fpqcli.errors import FileError
from fpqcli.findings import Finding
from fpqcli.models.streaming.comparing import TokenFigures, compare
from fpqcli.models.streaming.model import StreamedModel, plain_model
from fpqcli.models.text.sequences import ABSENT
from fpqcli.quantizing.assignment import assign
from fpqcli.quantizing.simulation import simulated_model
from fpqcli.runtime.progress import Stages
from fpqcli.settings.rules import Rule, Selection
from fpqcli.workflows.plan.candidates import Candidates
from fpqcli.workflows.writing_request import WritingRequest


def kl_shares(
    request: WritingRequest,
    source: Checkpoint,
    candidates: Candidates,
    offered: Mapping[str, Sequence[TensorInfo]],
    stage: Stages,
    findings: list[Finding],
) -> dict[tuple[TensorInfo, str], float]:
    """Simulates each format on all the layers that are `offered` it, and splits that KL among them.

    A method chooses a layer's bytes by the original's inputs, so they are the same in any plan.
    """
    original, models, ids = plain_model(source, request.compute.device), [], None
    with ExitStack() as scratch:
        for name, tensors in offered.items():
            patterns = [glob.escape(tensor.name) for tensor in tensors]
            selection, method = (
                Selection([Rule(formats=(name,))], patterns),
                candidates.method_of(name),
            )
            assignment = assign(
                source,
                selection,
                method,
                request.inputs,
                weight_only=candidates.weight_only,
                simulated=True,
            )
            folder = Path(scratch.enter_context(TemporaryDirectory(prefix="fpq-")))
            request.run_calibration(assignment, folder, stage)
            findings += (f for f in assignment.layers.findings if f.code == "gptq-fallback")
            models.append(simulated_model(name, assignment, original))
            ids = assignment.calibration_ids
        assert ids is not None
        with stage("explained", "blocks") as progress:
            (_, *outcomes), _ = compare([original, *models], None, ids, progress, True)
    damages: dict[tuple[TensorInfo, str], float] = {}
    for (name, tensors), outcome in zip(offered.items(), outcomes, strict=True):
        if not np.isfinite(kl := float(outcome.kl[ids != ABSENT].mean())):
            raise FileError(source.label, f"in {name} it gives NaN or Inf. Leave that format out.")
        shares = _scaled_shares(original, outcome, kl)
        damages |= {(t, candidates.written(name).name): shares[key_of(t.name)] for t in tensors}
    return damages


def _scaled_shares(model: StreamedModel, outcome: TokenFigures, kl: float) -> Counter[Key]:
    """A share below zero is chance, which no other plan would repeat. The rest sum to `kl`."""
    keys, shares = (
        {layer.name: key_of(layer.source.name) for layer in model.linears},
        Counter[Key](),
    )
    for (name, _), share in outcome.shares.items():
        shares[keys[name]] += share
    total = (+shares).total()
    return Counter({key: share * kl / total for key, share in (+shares).items()})

"""What an export's config.json says of how it was made. It holds no path and no text."""

import hashlib
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from fpqcli.checkpoints.layouts.pool import table
from fpqcli.checkpoints.tensors import Checkpoint, model_config
from fpqcli.models.text.sequences import ABSENT, digest_of
from fpqcli.quantizing.assignment import Assignment
from fpqcli.quantizing.decoding import PROVENANCE


def provenance_of(assignment: Assignment) -> dict[str, Any]:
    """The record to write."""
    inputs, ids = assignment.inputs, assignment.calibration_ids
    calibration: dict[str, Any] | None = None
    if ids is not None:
        calibration = {"source": "text" if inputs.text else "self", "sha256": digest_of(ids)}
        calibration |= {"text_sha256": inputs.text.digest} if inputs.text else {}
        calibration |= {"sequences": len(ids), "tokens": int((ids != ABSENT).sum())}
    elif inputs.dump:
        tokens = max((recording.tokens for recording in assignment.recordings.values()), default=0)
        seen = sorted((name, r.tokens, r.amax) for name, r in inputs.dump.layers.items())
        digest = hashlib.sha256(repr(seen).encode()).hexdigest()
        calibration = {"source": "dump", "sha256": digest, "tokens": tokens}
    made = {"version": version("fpqcli"), "method": assignment.method.name}
    return {"schema_version": 1, **made, "calibration": calibration}


def recorded(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """The record that a checkpoint has. It is empty if fpq did not write it."""
    return table(model_config(checkpoint).get(PROVENANCE))

"""Drives the writer directly, with bytes and scales that a test has chosen."""

import shutil

from fpqcli.checkpoints.opening import open_checkpoint
from fpqcli.checkpoints.writing.model_folder import Companions
from fpqcli.quantizing.assignment import assign
from fpqcli.quantizing.manifest import manifest_of
from fpqcli.quantizing.writer import write_checkpoint
from fpqcli.settings.rules import Rule, Selection


def write_nvfp4(source, folder, provider=lambda _: None, inputs=None, cache_scales=()):
    assignment = assign(open_checkpoint(source), Selection([Rule(formats=("nvfp4",))]))
    assignment.provider, assignment.cache_scales = provider, list(cache_scales)
    if inputs:
        tensors = {tensor.name: tensor for tensor in assignment.source.tensors}
        assignment.set_input_ranges({tensors[name]: amax for name, amax in inputs.items()})
    manifest = manifest_of(assignment)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    write_checkpoint(manifest, Companions(), folder, None, lambda *_: None)

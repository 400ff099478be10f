"""Drives the writer directly, with bytes and scales that a test has chosen."""

import shutil

from fpqcli.checkpoints.opening import open_checkpoint
from fpqcli.checkpoints.writing.model_folder import Companions
from fpqcli.quantizing.assignment import assign
from fpqcli.quantizing.manifest import manifest_of
from fpqcli.quantizing.writer import write_checkpoint
from fpqcli.settings.rules import Rule, Selection


def write_nvfp4(source, folder, provider=None, inputs=None, cache_scales=None):
    assignment = assign(open_checkpoint(source), Selection([Rule(formats=("nvfp4",))]), inputs)
    manifest = manifest_of(assignment, cache_scales)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    write_checkpoint(manifest, Companions(), folder, None, lambda *_: None, provider)

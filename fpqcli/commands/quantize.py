"""`fpq quantize`."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from fpqcli.checkpoints.containers.folders import LocalFolder
from fpqcli.checkpoints.dumps import open_dump
from fpqcli.checkpoints.opening import find_folder
from fpqcli.checkpoints.tensors import Checkpoint, model_config
from fpqcli.checkpoints.writing.model_folder import Companions, find_companions, why_not_replaceable
from fpqcli.commands import options as o
from fpqcli.commands.capture import Folder, Force
from fpqcli.commands.running import guarded, set_up
from fpqcli.errors import FileError
from fpqcli.findings import Finding
from fpqcli.render.files.writers import Outputs
from fpqcli.render.terminal.progress import ProgressBar
from fpqcli.render.terminal.quantize import show_quantized
from fpqcli.runtime.drafts import Destination
from fpqcli.settings.plan_file import is_weight_only_plan

Format = Annotated[
    list[str] | None,
    o.option("--format", metavar="FORMAT", help="nvfp4, mxfp8 or mxfp4. Or a plan, with --config."),
]


@guarded
def quantize(
    output: Folder,
    path: o.Location = None,
    formats: Format = None,
    dump_folder: o.DumpFolder = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    rules: o.Rules = None,
    force: Force = False,
    everything: o.Everything = False,
    as_json: o.Json = False,
    config: o.ConfigFile = None,
    threads: o.Threads = None,
    debug: o.Debug = False,
) -> None:
    """Write a compressed-tensors checkpoint. Without --dump it is weight-only."""
    # Imported here, so that --help works without the C++ kernels.
    from fpqcli.workflows.quantize.manifest import manifest_of
    from fpqcli.workflows.quantize.writer import needed_bytes, write_checkpoint

    setup = set_up(config, include, exclude, Outputs(), formats, rules)
    checkpoint = setup.open(path)
    dump = None if dump_folder is None else open_dump(dump_folder)
    export = manifest_of(checkpoint, setup.selection, dump)
    if dump and setup.config.path and is_weight_only_plan(setup.config.path):
        message = (
            "the plan is for inputs in high precision, but --dump quantizes them. Leave out "
            "--dump, or plan without --weight-only."
        )
        export.layers.findings.append(Finding("weight-only-plan", "warning", None, message))
    companions = _companions(checkpoint, output, export.layers.findings)
    destination = Destination(output, force, partial(why_not_replaceable, companions.files))
    destination.check([*checkpoint.inputs, *(dump.paths if dump else ())])
    destination.require_space(needed_bytes(export, companions))
    with destination.staged() as draft, ProgressBar(sys.stderr, "wrote") as progress:
        try:
            write_checkpoint(export, companions, draft, threads, progress)
        finally:
            # A file that shrank would explain any other error.
            setup.confirm_unchanged()
        written = sum(file.stat().st_size for file in draft.glob("*.safetensors"))
    setup.opened.clear()  # the result stands now, whatever becomes of the input
    report = export.report()
    report.extra |= {"output": str(output), "model_bytes": written}
    setup.finish(report, as_json, everything, lambda s, _: show_quantized(s, report, everything))


def _companions(checkpoint: Checkpoint, output: Path, findings: list[Finding]) -> Companions:
    """Only a configuration marks the folder of a file as a model's."""
    folder, member = find_folder(checkpoint.label, [])
    target = Path(os.path.realpath(output.expanduser()))
    whole = folder.path.resolve() if isinstance(folder, LocalFolder) and not member else None
    if whole and target.is_relative_to(whole):
        raise FileError(output, "fpq never writes into its input. Name a folder outside it.")
    if not model_config(checkpoint):
        message = "the input has no config.json, so the one written has only quantization_config."
        findings.append(Finding("no-model-config", "warning", None, message))
        if member:
            return Companions()
    weights = {file.label for file in checkpoint.archives[0][1].files}
    companions = find_companions(folder, weights, with_folders=not member)
    if companions.left_out:
        message = (
            f"folders with weights of their own are not copied: {', '.join(companions.left_out)}."
        )
        findings.append(Finding("not-copied", "info", None, message))
    return companions

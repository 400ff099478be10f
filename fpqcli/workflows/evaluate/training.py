"""`fpq eval --train` compares recipes on a language model, with the next-token loss."""

from functools import partial

from fpqcli.checkpoints.tensors import Checkpoint
from fpqcli.engines.roles import is_head, is_router, is_tower
from fpqcli.errors import FileError
from fpqcli.findings import Finding
from fpqcli.models.job import memory_of, require_not_out_of_memory
from fpqcli.models.language_model import next_token_loss, whole_model
from fpqcli.models.linear_layers import find_layers
from fpqcli.models.streaming.model import streamed_models
from fpqcli.models.streaming.variants import Variant
from fpqcli.results.report import CommandReport
from fpqcli.runtime.memory import require_memory
from fpqcli.runtime.progress import Stages
from fpqcli.workflows.evaluate.request import EvalRequest
from fpqcli.workflows.evaluate.text import chosen_tokens
from fpqcli.workflows.recipes.request import CompareRequest
from fpqcli.workflows.recipes.workflow import run_comparison

_SEQUENCES = 8
#: Each weight has four gradients in fp32 beside it.
_GRADIENT_BYTES = 16
_SHARED = ("formats", "rules", "recipes", "config", "weight_only", "seed", "min", "max")


def training_report(request: EvalRequest, checkpoint: Checkpoint, stage: Stages) -> CommandReport:
    """Each sequence is a batch. The head and the routers stay wide unless `--tensor` names them."""
    if any(tensor.copies or tensor.kind == "unsupported" for tensor in checkpoint.tensors):
        raise FileError(checkpoint.label, "it is quantized. Pass its original to --train.")
    (streamed,) = streamed_models(
        [(Variant.plain(checkpoint), request.arithmetic)], request.compute.device
    )
    dtype, device = streamed.context.dtype, streamed.context.device
    needed = sum(tensor.numel for tensor in checkpoint.tensors) * (dtype.itemsize + _GRADIENT_BYTES)
    advice = "Call fpqcli.compare_recipes in a job that shards the model."
    require_memory(needed, memory_of(device), "--train", advice)
    findings: list[Finding] = list(checkpoint.findings)
    steps = request.steps or (None if request.tokens else _SEQUENCES)
    tokens, text = chosen_tokens(request, streamed, steps, stage, findings)
    model = whole_model(checkpoint.label, dtype).to(device)
    everything = find_layers(model)
    wide = [
        name.removesuffix(".weight")
        for name in (*everything.names, *everything.unattached)
        if is_tower(name) or (not request.tensors and (is_head(name) or is_router(name)))
    ]
    shared = {key: getattr(request, key) for key in _SHARED}
    compared = CompareRequest(**shared, include=request.tensors, exclude=[*request.exclude, *wide])

    try:
        report = run_comparison(
            compared, model, partial(next_token_loss, model), tokens, stage, request.compute.ranks
        )
    except RuntimeError as error:
        require_not_out_of_memory(error, device)
        raise
    report.source, report.inputs = checkpoint.label, [checkpoint]
    report.backend = "cpu" if device == "cpu" else "triton"
    report.findings += findings
    report.extra |= {"text": text, "dtype": request.arithmetic}
    return report

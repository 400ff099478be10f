"""The options of `fpq eval`. Its logic is in `workflows/evaluate`."""

from fpqcli.commands.options import Flag
from fpqcli.commands.running import Display, command, run_and_show
from fpqcli.render.terminal.evaluate import show_eval
from fpqcli.render.terminal.recipes import show_recipes
from fpqcli.workflows.evaluate.request import EvalRequest
from fpqcli.workflows.evaluate.workflow import run_eval


@command(
    EvalRequest,
    path=Flag("", "MODEL", "A language model's folder, or hf://org/model. It may be quantized."),
    others=Flag("", "[MORE]...", "Further checkpoints of the same original, for one table."),
    method=Flag("--method", "METHODS", "nearest, search or gptq. Several are compared."),
    kv_cache=Flag("--kv-cache", "FORMAT", "Quantize the KV cache too: fp8 or nvfp4."),
    explain=Flag("--explain", None, "Split the KL among the layers, weights, inputs and cache."),
    server=Flag("--server", "URL", "Compare a running engine with the checkpoint that it serves."),
    served_model=Flag("--served-model", "NAME", "The model's name there, if it serves several."),
    texts=Flag("--text", "FILE", "The text to run. Repeatable. Default: sampled from the model."),
    tokens=Flag("--tokens", "FILE", "Or token ids, [sequences, length], in a .npy file."),
    weight_only=Flag("--weight-only", None, "Leave the inputs in high precision."),
    reference=Flag("--reference", "ORIGINAL", "Run MODEL as it is stored, against this."),
    train=Flag("--train", None, "Compare training recipes. Default: mxfp8,nvfp4:train."),
    min=Flag("--min", "KEY=VALUE", "Fail a variant below this. Repeatable."),
    max=Flag("--max", "KEY=VALUE", "Fail a variant above this, as in kl_mean=0.1. Repeatable."),
    baseline=Flag("--baseline", "FILE", "Fail a variant that is gone, or worse than it was."),
    tolerance_pct=Flag("--tolerance-pct", "PERCENT", "How far kl_mean may rise. Default: 5."),
    update_baseline=Flag("--update-baseline", None, "Write the baseline from this run."),
    dtype=Flag("--dtype", "DTYPE", "The arithmetic: float32 (default), bfloat16 or float16."),
    seed=Flag("--seed", "N", "For sampling the text. Default: 0."),
)
def eval(request: EvalRequest, display: Display) -> None:
    """Run a language model and its quantized variants, and say how much worse they are."""
    run_and_show(run_eval, request, show_recipes if request.train else show_eval, display)

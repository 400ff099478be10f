"""What keeps transformers from loading a written checkpoint, whatever its configuration says."""

from collections.abc import Iterator, Mapping

from fpq_kernels.internal import E4M3, Format
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo, architectures, model_config
from fpqcli.engines.roles import expert_block
from fpqcli.findings import Finding

#: Engines need one scale for each block in these exporters' files, and pad and swizzle them later.
NEED_COMPACT_SCALES = ("modelopt", "compressed-tensors", "quark")


def loading_notes(
    checkpoint: Checkpoint, formats: Mapping[TensorInfo, Format]
) -> Iterator[Finding]:
    """Warns of what transformers would misread in a checkpoint with these formats."""
    if problem := _expert_problem(checkpoint, formats):
        message = f"transformers 5.27 {problem}. Load it in an engine."
        yield Finding("experts-need-engine", "warning", None, message)
    if not (kind := architectures(checkpoint)):
        return
    if "ForCausalLM" not in kind and "LMHeadModel" not in kind:
        message = (
            "this is no causal language model, and transformers may rename its layers and then "
            "misread them with no error. Load it with output_loading_info=True, and see that no "
            "key is missing or unexpected."
        )
        yield Finding("may-be-renamed", "warning", None, message)
    config = model_config(checkpoint)
    dtype = config.get("dtype") or config.get("torch_dtype") or next(iter(formats)).dtype
    if dtype != "bfloat16":
        message = (
            f"the model is {dtype}, but transformers decodes its weights to bfloat16. Load it "
            "with dtype=torch.bfloat16."
        )
        yield Finding("load-as-bfloat16", "warning", None, message)


def _expert_problem(checkpoint: Checkpoint, formats: Mapping[TensorInfo, Format]) -> str | None:
    """transformers decodes all experts by one scheme as it stacks them, with no tensor scale."""
    used = {fmt for tensor, fmt in formats.items() if expert_block(tensor.name)}
    if not all(fmt.name.startswith("mxfp4") for fmt in used):
        return "misreads all NVFP4 and MXFP8 experts"
    left = any(
        len(t.shape or ()) == 2 and t.name.endswith(".weight") and expert_block(t.name)
        for t in checkpoint.tensors
        if t not in formats
    )
    # Its FP8 path lets a weight with no scale through.
    if left and any(fmt.element is not E4M3 for fmt in formats.values()):
        return "cannot load experts that stay in high precision beside FP4 layers"
    return None

"""What keeps transformers from loading a written checkpoint, whatever its configuration says."""

from collections.abc import Iterator, Mapping

from fpq_kernels.internal import E4M3, Format
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo, architectures, model_config
from fpqcli.engines.roles import expert_block
from fpqcli.findings import Finding

#: Engines need one scale for each block in these exporters' files, and pad and swizzle them later.
NEED_COMPACT_SCALES = ("modelopt", "compressed-tensors", "quark")


def loading_notes(checkpoint: Checkpoint, weight_dtype: str) -> Iterator[Finding]:
    """Warns of what transformers might misread once weights of this dtype are quantized."""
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
    dtype = config.get("dtype") or config.get("torch_dtype") or weight_dtype
    if dtype != "bfloat16":
        message = (
            f"the model is {dtype}, but transformers decodes its weights to bfloat16. Load it "
            "with dtype=torch.bfloat16."
        )
        yield Finding("load-as-bfloat16", "warning", None, message)


def expert_problem(checkpoint: Checkpoint, formats: Mapping[TensorInfo, Format]) -> str | None:
    """transformers decodes all experts by one scheme as it stacks them, even those that stay."""
    if (stacks := checkpoint.family.stacks) and stacks.is_always_split:
        return None
    left = any(
        len(t.shape or ()) == 2 and t.name.endswith(".weight") and expert_block(t.name)
        for t in checkpoint.tensors
        if t not in formats
    )
    # Its FP8 path lets a weight with no scale through.
    if left and any(fmt.element is not E4M3 for fmt in formats.values()):
        return "transformers cannot load experts that stay in high precision beside FP4 layers"
    return None

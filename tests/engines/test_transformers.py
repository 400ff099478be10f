"""Every causal architecture that transformers builds tiny is quantized, loaded and run.

    python tests/engines/test_transformers.py

with `tests` on the path prints what happened, as fpqcli/families/engine_support.py lists it.
"""

import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

import fpqcli
from support.oracle import sqnr_db
from support.tiny import logits_of, tiny_model

FORMATS = ("nvfp4", "mxfp4", "mxfp8", "fp8:row")
QUICK = ("llama", "falcon", "mamba")


def outcomes(kind, folder):
    """For each fmt: fpq's verdict, and whether the export loads whole and computes rightly."""
    if (model := tiny_model(kind)) is None:
        return
    model.save_pretrained(original := folder / "model")
    (config := folder / "fpq.toml").touch()
    auto = transformers.AutoModelForCausalLM
    for fmt in FORMATS:
        how = {"config": config, "force": True}
        try:
            written = fpqcli.quantize(original, output=folder / "q", formats=fmt, **how)
            fpqcli.quantize(
                folder / "q", output=folder / "d", formats="bfloat16", requantize=True, **how
            )
            expected = logits_of(auto.from_pretrained(folder / "d"))
        except Exception:
            continue  # There is no export, or nothing to hold it to.
        try:
            # gpt-oss's own layout otherwise needs a GPU's kernels.
            is_own = (kind, fmt) == ("gpt_oss", "mxfp4")
            decoding = (
                {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if is_own else {}
            )
            loaded, info = auto.from_pretrained(folder / "q", output_loading_info=True, **decoding)
            error, harm = (torch.dist(x, expected) for x in (logits_of(loaded), logits_of(model)))
            works = not any(info.values()) and (
                error < harm / 2 or sqnr_db(expected, logits_of(loaded)) > 35
            )
        except Exception:
            works = False
        yield fmt, written.document["engines"][0], bool(works)


@pytest.mark.parametrize(
    "kind", [k if k in QUICK else pytest.param(k, marks=pytest.mark.exhaustive) for k in CAUSAL]
)
def test_what_quantize_says_of_transformers_is_what_a_load_and_a_forward_pass_show(kind, tmp_path):
    if not (found := list(outcomes(kind, tmp_path))):
        pytest.skip("it cannot be built tiny, or has nothing that fpq quantizes")
    for fmt, verdict, works in found:
        assert verdict["loads"] in (works, None), (fmt, verdict)
        assert verdict["loads"] is not None or kind not in QUICK


if __name__ == "__main__":
    kinds = defaultdict(list)
    for kind in CAUSAL:
        with tempfile.TemporaryDirectory() as folder:
            results = list(outcomes(kind, Path(folder)))
        kinds[
            str([(fmt, works, *verdict["reasons"][:1]) for fmt, verdict, works in results])
        ].append(kind)
    for result, names in kinds.items():
        print(result, " ".join(sorted(names)), sep="\n")

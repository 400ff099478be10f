"""SmolLM2, against transformers with compressed-tensors."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

from support.cli import fpq
from support.quality import evaluated, figures, loaded, log_probabilities


@pytest.mark.exhaustive
def test_smollm2_has_the_figures_of_the_independent_path():
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    try:
        files = ["*.json", "merges.txt", "model.safetensors"]
        model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    Path("text.txt").write_text(topics["import"])
    ids = np.array(
        AutoTokenizer.from_pretrained(model)(topics["class"])["input_ids"][:512]
    ).reshape(4, 128)
    np.save("ids.npy", ids)
    exact = log_probabilities(loaded(model), ids)
    for folder, flags in (
        ("weights", []),
        ("both", ["--calibrate", "text.txt", "--steps", 1, "--method", "search"]),
    ):
        fpq("quantize", model, "--format", "nvfp4", *flags, "--output", folder)
        theirs = loaded(folder)
        theirs(torch.tensor(ids[:1, :2]))  # The first call decodes the weights.
        expected = figures(exact, log_probabilities(theirs, ids), ids)
        found = evaluated(folder, "--reference", model)["stored"]
        room = (0.15 if flags else 0.01) * expected["kl_mean"]
        assert found["kl_mean"] == pytest.approx(expected["kl_mean"], abs=room)
        assert found["perplexity"] == pytest.approx(
            expected["perplexity"], rel=0.1 if flags else 0.01
        )

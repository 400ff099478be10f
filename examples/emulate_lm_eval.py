"""Scores a language model on a task with lm-eval, exactly and in simulated formats.

    pip install lm-eval accelerate
    python examples/emulate_lm_eval.py HuggingFaceTB/SmolLM2-135M-Instruct

The task is made here, so nothing but the model is downloaded. Any of lm-eval's own can replace it.
"""

import json
import sys
import tempfile
from pathlib import Path

import lm_eval
from lm_eval.models.huggingface import HFLM

import fpqcli

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
}

model, scores = HFLM(sys.argv[1], dtype="float32", device="cpu"), {}
with tempfile.TemporaryDirectory() as folder:
    data = Path(folder, "capitals.json")
    data.write_text(json.dumps([{"country": c, "city": city} for c, city in CAPITALS.items()]))
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": folder},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_target": " {{city}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    }
    for fmt in ("bfloat16", "mxfp8", "nvfp4"):
        with fpqcli.emulate(model.model, fmt, exclude="lm_head"):
            found = lm_eval.simple_evaluate(model, tasks=[task], bootstrap_iters=0)
        scores[fmt] = {
            key: found["results"]["capitals"][f"{key},none"] for key in ("perplexity", "acc")
        }
        print(fmt, scores[fmt])

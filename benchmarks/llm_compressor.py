"""llm-compressor's best NVFP4 recipe, for benchmarks/plan.py. It runs in an environment of its own.

    python benchmarks/llm_compressor.py MODEL IDS.npy OUTPUT

The last word that it prints is the seconds from loading the model to having saved it.
"""

import sys
import time

import numpy as np
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, ids_file, output = sys.argv[1:]
ids = np.load(ids_file)
scheme = preset_name_to_scheme("NVFP4", ["Linear"])
scheme.weights.observer = "nvfp4_expanded_imatrix"
start = time.perf_counter()
# It calibrates in fp32 as fpq does, since a CPU without AMX multiplies bf16 far more slowly.
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
oneshot(
    model=model,
    processor=AutoTokenizer.from_pretrained(folder),
    dataset=Dataset.from_dict({"input_ids": ids, "attention_mask": np.ones_like(ids)}),
    recipe=GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head"], actorder="static"),
    max_seq_length=ids.shape[1],
    num_calibration_samples=len(ids),
)
model.save_pretrained(output, save_compressed=True)
print(time.perf_counter() - start)

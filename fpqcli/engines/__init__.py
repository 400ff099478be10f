"""What transformers, vLLM, SGLang, TensorRT-LLM and llama.cpp do with a checkpoint that they load.

The facts come from the source of transformers 5.27, vLLM 0.36.0, SGLang 1.0.1, and the main
branches of the other two in 2026. Each table names the files that it was read from.
"""

#: The name that `--engine` takes, and the one that messages use.
ENGINES = {
    "transformers": "transformers",
    "vllm": "vLLM",
    "sglang": "SGLang",
    "trtllm": "TensorRT-LLM",
    "llama.cpp": "llama.cpp",
}

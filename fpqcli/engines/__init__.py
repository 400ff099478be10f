"""What transformers, vLLM, SGLang and TensorRT-LLM do with a checkpoint that they load."""

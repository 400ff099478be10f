"""The layouts in which `fpq quantize` writes a model. Each is one file, and one entry below."""

from fpqcli.quantizing.targets import compressed_tensors, gpt_oss

#: A model is written in the first that suits it. The last suits every model.
TARGETS = [gpt_oss.TARGET, compressed_tensors.TARGET]

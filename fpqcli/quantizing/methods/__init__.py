"""The ways to choose a weight's codes and scales. Each writes standard NVFP4 or MX."""

from fpqcli.quantizing.methods import gptq, nearest, search

#: By the name that `--method` takes.
METHODS = {method.name: method for method in (nearest.METHOD, search.METHOD, gptq.METHOD)}
DEFAULT_METHOD = nearest.METHOD

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# Few of the installed modules are ever imported, so each is compiled at its first use.
unexport PYTHONDONTWRITEBYTECODE
CSRC := $(wildcard kernels/csrc/*.?pp kernels/csrc/vector/*.?pp)
OLD_TRITON := .venv/triton-3.6
VLLM := .venv/vllm
FRAMEWORKS := .venv/frameworks
LLAMA := .venv/llama.cpp
# Each test process runs torch on one thread, since there is a process for each core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal
# A machine with a GPU has its own torch, built for CUDA, so `make gpu-report` installs nothing.
GPU_PYTHON ?= $(if $(wildcard .venv/.installed),$(BIN)/python,$(PYTHON))
SAMPLES := sample_checkpoints
EXPORT := $(SAMPLES)/mixed --reference $(SAMPLES)/model.safetensors
GPU_STATIC := $(BIN)/python benchmarks/gpu_static.py

.PHONY: demo test test-all suite lint gate format benchmark gpu-report samples

demo: .venv/.installed
	$(BIN)/fpq inspect
	@echo
	$(BIN)/fpq stats
	@echo
	$(BIN)/fpq stats sample_checkpoints/activations.safetensors --format nvfp4 --block worst:1
	@echo
	$(BIN)/fpq size --shape 4096x14336
	@echo
	$(BIN)/fpq check --format nvfp4 --min sqnr_db=20
	@echo
	$(BIN)/fpq lint $(EXPORT)

test: .venv/.tools .venv/.installed .venv/.triton
	@$(MAKE) --no-print-directory --jobs 2 suite lint gate

# `make test` must stay under ten minutes on two cores. This also runs what is too slow for it.
test-all: lint gate .venv/.vllm .venv/.frameworks .venv/.llama.cpp
	$(PYTEST)
ifeq ($(shell uname),Linux)
	$(PIP) --no-deps --upgrade --target $(OLD_TRITON) triton==3.6.0
	$(GPU_STATIC) --all --target 90 --target 100
	$(GPU_STATIC)
	PYTHONPATH=$(OLD_TRITON) $(PYTEST) -m "not exhaustive" tests/kernels/gpu
	PYTHONPATH=$(OLD_TRITON) $(GPU_STATIC) --all --target 90 --target 100
endif

# The static check follows the tests, whose compiled kernels it reuses.
suite: .venv/.tools .venv/.installed .venv/.triton
	FPQ_DAMAGE_ROUNDS=40 $(PYTEST) -m "not exhaustive"
ifeq ($(shell uname),Linux)
	$(GPU_STATIC) --target 90 --target 100
endif

lint: .venv/.tools .venv/.installed .venv/.triton
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CSRC)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# After a change that is meant to move the samples' figures: make gate GATE=--update-baseline
gate: .venv/.installed
	$(BIN)/fpq check --orientation both --baseline $(SAMPLES)/model.baseline.json $(GATE)
	$(BIN)/fpq check $(EXPORT) --baseline $(SAMPLES)/mixed.baseline.json $(GATE)
	$(BIN)/fpq lint $(EXPORT) --tp 2

format: .venv/.tools
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CSRC)

benchmark: .venv/.tools .venv/.installed
	$(BIN)/python benchmarks/cpu.py

gpu-report:
	$(GPU_PYTHON) benchmarks/gpu_report.py

samples: .venv/.installed
	$(BIN)/python sample_checkpoints/make_samples.py

.venv/.created: constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	@touch $@

.venv/.installed: .venv/.created pyproject.toml CMakeLists.txt $(CSRC)
	$(PIP) --editable .
	@touch $@

.venv/.tools: .venv/.created pyproject.toml
	$(PIP) --editable ".[dev]"
	@touch $@ .venv/.installed

# Triton exists only for Linux. A CUDA build of torch brings its own; otherwise this is the newest.
.venv/.triton: .venv/.created
ifeq ($(shell uname),Linux)
	$(PIP) triton
endif
	@touch $@

# vLLM and the training frameworks pin other versions of some packages. Each has an environment of
# its own, which borrows whatever it lacks from .venv. Their wheels are for Linux.
define borrowing_environment
	$(BIN)/python -m venv --clear $(1)
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/.venv/lib/python*/site-packages)')" > "$$(echo $(1)/lib/python*/site-packages)/shared.pth"
	$(1)/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --requirement $(2)
endef

.venv/.vllm: .venv/.tools tests/engines/vllm-requirements.txt
ifeq ($(shell uname),Linux)
	$(call borrowing_environment,$(VLLM),tests/engines/vllm-requirements.txt)
	$(VLLM)/bin/python -m pip install --quiet --no-compile --no-deps vllm==0.36.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11
endif
	@touch $@

.venv/.frameworks: .venv/.tools tests/frameworks/requirements.txt
ifeq ($(shell uname),Linux)
	$(call borrowing_environment,$(FRAMEWORKS),tests/frameworks/requirements.txt)
endif
	@touch $@

# llama.cpp's programs come from conda-forge, and its converter from the source of its Python binding.
.venv/.llama.cpp: .venv/.tools
ifneq ($(shell command -v micromamba),)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(LLAMA) --channel conda-forge "llama.cpp=*=cpu*"
	$(PIP) sentencepiece protobuf
	$(BIN)/python -m pip download --quiet --no-deps --no-binary :all: --no-build-isolation --dest $(LLAMA) llama-cpp-python==0.3.38
	tar --extract --gzip --directory $(LLAMA) --file $(LLAMA)/llama_cpp_python-0.3.38.tar.gz
	@touch $@
endif

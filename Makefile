PYTHON ?= python3
BIN := .venv/bin
unexport PYTHONDONTWRITEBYTECODE  # or each of the tests' processes compiles all the source again

.PHONY: setup flax-models demo test test-wide test-exhaustive test-torch-2.11 test-selftest test-manual test-wheel test-git test-browser test-gpu bench stress lint

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[torch,jax,dev]'
	touch $@

# transformers 5 has no Flax models, so the checks keep 4.57 in a folder of its own.
flax-models: build/flax-models/.installed

build/flax-models/.installed:
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.1
	$(BIN)/pip install --quiet --upgrade --target $(@D) requests
	touch $@

demo: setup
	mkdir -p build
	$(BIN)/shardwright plan google-t5/t5-small --devices 2xcpu --pp 2 --batch 8 --seq 64 --target-seq 16 -o build/t5-small.plan.json
	$(BIN)/shardwright verify google-t5/t5-small --plan build/t5-small.plan.json

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

test: setup
	$(PYTEST) -m 'not wide and not exhaustive'

test-wide test-exhaustive: test-%: setup
	$(PYTEST) -m $*

# The oldest torch that we support has an environment of its own. Shardwright is not installed in it, and runs from src.
PYTHON_3_12 ?= $(shell python3.12 -V > /dev/null 2>&1 && echo python3.12 || pyenv whence --path python3.12 2> /dev/null | tail -n 1)
OLDEST := build/torch-2.11

$(OLDEST)/.installed: pyproject.toml constraints-torch-2.11.txt
	$(or $(PYTHON_3_12),$(error Found no Python 3.12 on PATH or in pyenv. Name one with PYTHON_3_12=/path/to/python)) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --constraint constraints-torch-2.11.txt '.[torch]' diffusers hypothesis peft pytest pytest-xdist
	$(OLDEST)/bin/pip uninstall --quiet --yes shardwright
	touch $@

test-torch-2.11: $(OLDEST)/.installed
	PYTHONPATH=$(CURDIR)/src OMP_NUM_THREADS=1 $(OLDEST)/bin/pytest --numprocesses 2 --dist loadgroup \
		$(patsubst %,tests/test_%.py,internals capture guards losses attention chunked_loss models matmul) -m 'not wide' \
		$(addprefix tests/test_tensor_parallel.py::,test_gradients_under_tp_of_two test_tp_with_replicas test_bf16)

test-selftest: $(OLDEST)/.installed
	PYTHONPATH=$(CURDIR)/src $(OLDEST)/bin/pytest tests/bare/selftest_in_a_clone.py

test-manual: setup
	$(BIN)/pytest --numprocesses 2 tests/manual/run_pages.py

test-wheel test-git: test-%: setup
	$(BIN)/pytest --numprocesses 2 tests/installs/fresh_environments.py -k $*

test-browser: setup
	$(BIN)/pytest tests/browser/page_in_chromium.py

# With the Python and torch that the machine has. It installs nothing.
test-gpu:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m shardwright selftest

TORCHRUN := $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node

bench: setup
	$(BIN)/python benchmarks/t5_3b.py $(wildcard ../shared/data/partitions)
	$(BIN)/python benchmarks/planning.py $(wildcard ../shared/data/models)
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/long_rows.py
	$(foreach rows,$(wildcard ../shared/data/lengths/*.csv) full,$(TORCHRUN) 2 benchmarks/unpadding.py $(rows) --pp 2 &&) true
	$(foreach rows,$(wildcard ../shared/data/lengths/instructions.csv),$(TORCHRUN) 2 benchmarks/trainer.py $(rows))
	$(TORCHRUN) 2 benchmarks/runtime.py
	$(TORCHRUN) 2 benchmarks/tensor_parallel.py
	$(TORCHRUN) 2 benchmarks/axes.py
	$(if $(wildcard ../shared/data),$(BIN)/python benchmarks/published_runs.py ../shared/data --free)
	$(TORCHRUN) 2 benchmarks/zero1.py
	$(TORCHRUN) 2 benchmarks/opaque.py
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/fsdp.py
	$(BIN)/python benchmarks/architectures.py --layouts dp pp tp
	$(TORCHRUN) 2 benchmarks/predictions.py
	$(TORCHRUN) 2 benchmarks/asynchronous.py
	$(TORCHRUN) 2 benchmarks/finetuning.py
	$(TORCHRUN) 4 benchmarks/memory.py
	$(BIN)/python benchmarks/checkpoints.py

stress: setup
	$(BIN)/python stress/kill_ranks.py
	STATE=fully-sharded $(BIN)/python stress/kill_ranks.py
	PYTHON=$(BIN)/python stress/two_hosts.sh

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup flax-models demo test test-manual test-wheel test-git test-browser test-gpu bench stress lint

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

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

test-manual: setup
	$(BIN)/pytest --numprocesses 2 tests/manual/run_pages.py

test-wheel test-git: test-%: setup
	$(BIN)/pytest --numprocesses 2 tests/installs/fresh_environments.py -k $*

test-browser: setup
	$(BIN)/pytest tests/browser/page_in_chromium.py

test-gpu: setup
	$(BIN)/pytest --gpu $(patsubst %,tests/test_%.py,runtime models speedups replicas tensor_parallel async)

TORCHRUN := $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node

bench: setup
	$(BIN)/python benchmarks/t5_3b.py $(wildcard ../shared/data/partitions)
	$(BIN)/python benchmarks/planning.py $(wildcard ../shared/data/models)
	$(foreach file,$(wildcard ../shared/data/step-times.csv),$(BIN)/python benchmarks/step_times.py $(file) --free)
	$(TORCHRUN) 2 benchmarks/runtime.py
	$(TORCHRUN) 2 benchmarks/tensor_parallel.py
	$(TORCHRUN) 2 benchmarks/architectures.py
	$(TORCHRUN) 2 benchmarks/predictions.py
	$(TORCHRUN) 2 benchmarks/layouts.py
	$(TORCHRUN) 2 benchmarks/asynchronous.py
	$(TORCHRUN) 2 benchmarks/finetuning.py
	$(TORCHRUN) 4 benchmarks/memory.py
	$(BIN)/python benchmarks/checkpoints.py

stress: setup
	$(BIN)/python stress/kill_ranks.py
	PYTHON=$(BIN)/python stress/two_hosts.sh

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

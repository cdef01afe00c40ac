# Every target sets up what it needs. torch is pinned for development only.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
NATIVE := rank0util/observe/native

.PHONY: demo lint test test-integration test-trainers test-versions test-gpu test-chaos bench bench-gpu

$(READY): setup.cfg setup.py $(wildcard $(NATIVE)/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

demo: export RANK0UTIL_CACHE_DIR := build/demo/cache
demo: export OMP_NUM_THREADS := 1
demo: $(READY)
	rm -rf build/demo
	$(BIN)/python examples/make_dataset.py build/demo/data
	$(BIN)/rank0util precompute -- examples/train_ddp.py build/demo/data
	$(BIN)/torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
		examples/train_ddp.py build/demo/data

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(CC) -O2 -Wall -Wextra -Werror -shared -fPIC $(NATIVE)/*.c -o /dev/null

# The tests start hundreds of interpreters, and many of them wait for other processes.
test: $(READY)
	$(BIN)/python -m compileall -q rank0util tests
	$(BIN)/pytest -q -n 3 --dist worksteal

test-versions:
	tests/versions.sh

test-chaos: $(READY)
	$(BIN)/python -m tests.call.chaos 1000

test-integration: $(READY)
	tests/integration/install.sh $(VENV)
	$(BIN)/pytest -q -rs -n 2 --dist loadfile tests/integration

test-trainers: $(READY)
	tests/trainers/install.sh
	$(BIN)/pytest -q -rs tests/trainers

bench: $(READY)
	tests/trainers/install.sh deepmd mace nequip
	$(BIN)/pip install --quiet "$(TORCH)" lightning torch_geometric
	$(BIN)/python benchmarks/run.py $(ONLY)

bench-gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py

test-gpu: $(READY)
	$(BIN)/pytest -q -rs tests/gpu

PYTHON ?= python3
BIN := .venv/bin
PYTEST := CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -p no:cacheprovider

.PHONY: demo test lint test-engine test-layers test-gpu test-slow benchmark

demo: .venv/installed
	$(BIN)/oneshot train --dataset demo

# Two targets run at a time, the longest first. Passive waiting keeps idle threads off the other's core.
test: .venv/installed
	OMP_WAIT_POLICY=passive $(MAKE) -j 2 test-layers test-engine test-gpu lint

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-layers: .venv/installed
	$(PYTEST) -m "not slow" --ignore=tests/engine --ignore=tests/cli

test-engine: .venv/installed
	$(PYTEST) -m "not slow" tests/engine tests/cli

# The simulated GPU changes PyTorch for the whole process.
test-gpu: .venv/installed
	OMP_NUM_THREADS=1 $(PYTEST) tests/gpu

test-slow: .venv/installed
	$(PYTEST) -m slow

benchmark: .venv/installed
	$(BIN)/python -m benchmarks.speed

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@

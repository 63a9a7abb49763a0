# Each target sets up .venv on first use. REQUIREMENTS adds pins, as in: make test REQUIREMENTS=torch==2.15.0
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow lint gpu

demo: $(VENV)/.base
	$(BIN)/ddpm-hf demo

test: $(VENV)/.dev
	$(PYTEST) -m "not slow and not pretrained"

test-slow: $(VENV)/.dev
	$(PYTEST) -m "slow or pretrained"

gpu: $(VENV)/.dev
	$(BIN)/pytest -m gpu
	$(BIN)/python benchmarks/gpu.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: setup.cfg | $(BIN)/pip
	$(BIN)/pip install $(REQUIREMENTS) -e .
	touch $@

$(VENV)/.dev: setup.cfg | $(BIN)/pip
	$(BIN)/pip install $(REQUIREMENTS) -e '.[dev]'
	touch $@ $(VENV)/.base

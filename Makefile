# Every target sets up what it needs in a virtual environment. A torch that $(PYTHON) already has is kept.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
WORKERS ?= auto
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(WORKERS) --maxprocesses 8

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: setup demo test test-slow test-long lint

setup: $(READY)

$(READY): pyproject.toml tools/make_env.py
	$(PYTHON) tools/make_env.py $(VENV) dev
	touch $@

demo: $(READY)
	$(BIN)/portable-sampling info
	$(BIN)/portable-sampling check --quick
	$(BIN)/python docs/examples/generate.py

test: $(READY)
	$(PYTEST) -m "not slow"

test-slow: $(READY)
	$(PYTEST) -m slow

test-long: $(READY)
	$(PYTEST) -m long

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy portable_sampling backends conformance
	$(BIN)/lint-imports

include $(wildcard tools/*.mk)

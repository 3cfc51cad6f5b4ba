# Each target sets up what it needs in .venv. PYTHON picks the interpreter (3.11 or later).
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

.PHONY: demo test lint benchmark gpu

demo: .venv/demo
	$(BIN)/xlm demo

test: .venv/dev
	$(BIN)/pytest

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/dev
	$(BIN)/python -m benchmarks.step

# Installs nothing: it uses the GPU machine's own torch, numpy, safetensors, transformers and pytest.
gpu:
	$(PYTHON) -m pytest tests/gpu
	$(PYTHON) -m benchmarks.step

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo .venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$(@F)]'
	touch $@

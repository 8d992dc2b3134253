PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: validate test lint bench

validate: .venv/core
	$(BIN)/sde-sim validate --out results

test: .venv/dev
	$(BIN)/python -m pytest

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: setup.cfg | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/dev: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	touch $@

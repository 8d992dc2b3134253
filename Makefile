PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: validate test lint bench gpu

validate: .venv/core
	$(BIN)/sde-sim validate --out results

test: .venv/dev
	$(BIN)/python -m pytest

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/bench
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/growth.py

# Everything that needs a GPU. With RUN=python3 it uses that interpreter's packages and installs nothing.
RUN ?= $(BIN)/python
gpu: export PYTHONPATH := $(CURDIR):$(PYTHONPATH)
gpu: $(if $(filter $(BIN)/python,$(RUN)),.venv/bench)
	$(RUN) -m pytest -k cuda
	$(RUN) benchmarks/speed.py --device cuda
	$(RUN) benchmarks/growth.py --device cuda
	$(RUN) validation/large_d.py --device cuda

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: setup.cfg | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/dev: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev,torch,cluster]"
	touch $@

.venv/bench: .venv/dev
	$(INSTALL) ".[bench]"
	touch $@

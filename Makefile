PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test quick lint gpu tutorials

demo: $(VENV)/.base
	$(BIN)/mnn-torch demo

test: lint
	$(BIN)/pytest -q -n auto
	$(BIN)/pytest -q -n auto tests/devices

quick: $(VENV)/.dev
	$(BIN)/pytest -q -n auto -m "not slow"
	$(BIN)/pytest -q -m "not slow" tests/devices

tutorials: $(VENV)/.dev
	MNN_TORCH_PRETRAINED=1 $(BIN)/pytest -q tests/docs/test_tutorials.py

gpu: $(VENV)/.gpu
	$(BIN)/python -m scripts.gpu_report $(if $(DEVICE),--device $(DEVICE))

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.gpu: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[gpu]"
	touch $@ $(VENV)/.base

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@ $(VENV)/.base

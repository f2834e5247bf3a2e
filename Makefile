PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint notebooks

demo: $(VENV)/installed
	$(BIN)/python notebooks/demo.py

test: lint
	$(BIN)/python -m pytest -q -n 2

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# FLAGS=--inplace keeps the new outputs.
notebooks: $(VENV)/installed
	$(BIN)/pip install -q -e '.[notebooks]'
	$(BIN)/jupyter-execute $(FLAGS) notebooks/*.ipynb

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.[test,lint]'
	touch $@

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-optimised lint notebooks

demo: $(VENV)/installed
	$(BIN)/python notebooks/demo.py

test: lint
	$(BIN)/python -m pytest -q -n 2

# The hard inputs again, compiled as a user's are: XLA's optimisations change the rounding.
HARD := awkward_data casting cg columns density distances failures inputs kernels memory nystrom tune user_code
test-optimised: $(VENV)/installed
	JAXKERN_TEST_OPTIMISED=1 $(BIN)/python -m pytest -q -n 2 $(HARD:%=tests/test_%.py)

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

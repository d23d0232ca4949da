PYTHON ?= python3
PYTHON_3_12 ?= python3.12
BIN := .venv/bin
COMPAT_VENV ?= .venv-torch-2.11

.PHONY: install demo docs test test-torch-2.11 constraints

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

# Build the manual in build/docs. Any warning, such as a broken link, fails the build.
docs: install
	$(BIN)/zensical build --clean --strict

test: install docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest

$(COMPAT_VENV)/installed: requirements-torch-2.11.txt
	$(PYTHON_3_12) -m venv $(COMPAT_VENV)
	$(COMPAT_VENV)/bin/pip install --quiet --requirement $<
	touch $@

# The tests that benchmarks/gpu.sh relies on, on CPU ranks with Python 3.12 and torch 2.11.
test-torch-2.11: $(COMPAT_VENV)/installed
	PYTHONPATH=$(CURDIR)/src $(COMPAT_VENV)/bin/pytest tests/kernels/test_kernels.py \
		tests/parallel/test_data_parallel.py tests/parallel/test_resharding.py tests/training/test_engine.py

# Resolve the newest version of every dependency, and pin those.
constraints:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip freeze --exclude-editable > constraints.txt

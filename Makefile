# Python 3.14, for which every extra has a build; or else the default Python. The search runs outside this
# directory, where a version manager does not insist on `.python-version`.
PYTHON ?= $(shell cd / && for name in python$(shell cat .python-version) python3; do \
	$$name -c 'import sys; print(sys.executable)' 2>/dev/null && break; done)
BIN := .venv/bin
# Python compiles the few modules that are used far sooner than pip would compile them all.
INSTALL := $(BIN)/pip install --quiet --no-compile --editable
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint

demo: .venv/installed
	$(BIN)/points demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "not optimized and not slow"
	$(BIN)/pytest -n 2 --dist worksteal -m optimized

test-slow: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not optimized and slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) ".[dev]"
	touch $@

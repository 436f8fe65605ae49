# Every target first makes the virtual environment that it needs.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4

.PHONY: quickstart test outside lint bench

quickstart: .venv/with-core
	$(BIN)/python examples/quickstart.py

test: .venv/with-test
	$(PYTEST)

outside: .venv/with-outside
	$(PYTEST) tests/outside

lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/with-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(SUITES)

.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter-out core,$*),[$*])"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

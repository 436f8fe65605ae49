# Every target first makes the virtual environment that it needs.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4

.PHONY: quickstart test outside lint docs bench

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

docs: .venv/with-test
	$(BIN)/python docs/reference.py

bench: .venv/bench/installed
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE .venv/bench/bin/python -m benchmarks $(SUITES)

# An environment of its own, since torchvision needs another torch than the tests pin.
.venv/bench/installed: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv .venv/bench
	.venv/bench/bin/python -m pip install --quiet --editable ".[bench]"
	touch $@

.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter-out core,$*),[$*])"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

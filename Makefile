BIN := .venv/bin
# Tests start hundreds of processes, which would each compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint format reference

test: lint
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

lint: .venv/dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev-installed
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

reference: .venv/dev-installed
	cd tests && ../$(BIN)/python -m support.surface

.venv/dev-installed: pyproject.toml
	test -x $(BIN)/pip || python3 -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

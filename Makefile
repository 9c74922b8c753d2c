BIN := .venv/bin
FLOORS := .venv/floors
EXTRAS := pdf,office,qdrant,otel,sentry,mcp,postgres,dask,langgraph
FLOOR_TESTS := tests/commands tests/retrieval tests/store/test_credentials.py \
  tests/providers/test_budget.py tests/observe/test_exporters.py tests/audit/test_verify.py \
  tests/fleet/test_cluster.py tests/fleet/test_mcp.py
# Tests start hundreds of processes, which would each compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint format reference floors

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

# The oldest version that pyproject.toml allows of each dependency, under the newest test tools.
floors: .venv/dev-installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(FLOORS)
	$(BIN)/uv pip install --quiet --python $(FLOORS) --resolution lowest-direct --editable '.[$(EXTRAS)]'
	$(BIN)/uv pip install --quiet --python $(FLOORS) \
	  anthropic hypothesis ollama openai pexpect pyte pytest pytest-xdist python-docx
	$(FLOORS)/bin/pytest --numprocesses 2 --dist loadfile $(FLOOR_TESTS)

.venv/dev-installed: pyproject.toml
	test -x $(BIN)/pip || python3 -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

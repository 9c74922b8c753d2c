BIN := .venv/bin
JS := .venv/js/node_modules/.bin
FLOORS := .venv/floors
EXTRAS := pdf,office,qdrant,otel,sentry,mcp,postgres,dask,langgraph
FLOOR_TESTS := tests/commands tests/retrieval tests/store/test_credentials.py \
  tests/providers/test_budget.py tests/observe/test_exporters.py tests/audit/test_verify.py \
  tests/fleet/test_cluster.py tests/fleet/test_mcp.py
# Tests start hundreds of processes, which would each compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint lint-js format reference floors

test: lint
	$(BIN)/pytest --numprocesses auto --dist loadgroup --cov

lint: .venv/dev-installed lint-js
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-js: .venv/dev-installed
ifeq ($(shell command -v npm),)
	@echo "Skipped the checks of the viewer's JavaScript: npm is not installed."
else
	test -x $(JS)/tsc || npm install --silent --prefix .venv/js @biomejs/biome@2.6.11 typescript@5.9
	$(JS)/biome check --error-on-warnings
	$(JS)/tsc --project jsconfig.json
endif

format: .venv/dev-installed
	test ! -x $(JS)/biome || $(JS)/biome check --write
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

reference: .venv/dev-installed
	cd tests && ../$(BIN)/python -m support.surface

# The oldest version that pyproject.toml allows of each dependency, under the newest test tools.
floors: .venv/dev-installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(FLOORS)
	$(BIN)/uv pip install --quiet --python $(FLOORS) --resolution lowest-direct --editable '.[$(EXTRAS)]'
	$(BIN)/uv pip install --quiet --python $(FLOORS) \
	  anthropic build hypothesis ollama openai pexpect playwright pyte pytest pytest-cov pytest-xdist \
	  python-docx
	$(FLOORS)/bin/pytest --numprocesses 2 --dist loadgroup $(FLOOR_TESTS)

.venv/dev-installed: pyproject.toml
	test -x $(BIN)/pip || python3 -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

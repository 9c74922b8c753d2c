BIN := .venv/bin
JS := .venv/js/node_modules/.bin
FLOORS := .venv/floors
EXTRAS := pdf,office,qdrant,otel,sentry,mcp,postgres,dask,langgraph
FLOOR_TESTS := tests/commands_work tests/search_finds_it \
  tests/secrets_stay_out/test_credentials_are_told_from_other_text.py \
  tests/limits_hold/test_budgets_are_never_passed.py \
  tests/runs_can_be_inspected/test_traces_reach_other_tools.py \
  tests/files_can_be_trusted/test_any_edit_is_caught.py \
  tests/tasks_run_once/test_on_a_cluster.py \
  tests/agents_run_as_defined/test_mcp_works_both_ways.py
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
	  python-docx python-pptx
	$(FLOORS)/bin/pytest --numprocesses 2 --dist loadgroup $(FLOOR_TESTS)

.venv/dev-installed: pyproject.toml
	test -x $(BIN)/pip || python3 -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

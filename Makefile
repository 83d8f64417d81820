PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: demo test test-slow lint docs

demo: $(VENV)/examples.installed
	$(BIN)/python examples/supervised/digits.py

test: $(VENV)/dev.installed
	$(PYTEST) -m "not slow"

# The slow tests, and then the stages as users run them: without the bounds checks that the other tests turn on.
test-slow: $(VENV)/dev.installed
	$(PYTEST) -m slow
	BATCHWIRE_UNCHECKED=1 $(PYTEST) tests/stages tests/released/test_draws.py

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/dev.installed
	$(BIN)/mkdocs build

$(VENV)/%.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@

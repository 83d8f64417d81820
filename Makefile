PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: demo test test-slow test-newest test-lowest lint docs

demo: $(VENV)/examples.installed
	$(BIN)/python examples/supervised/digits.py

test: $(VENV)/dev.installed
	$(PYTEST) -m "not slow"

# The slow tests, and then the stages as users run them: without the bounds checks that the other tests turn on.
test-slow: $(VENV)/dev.installed
	$(PYTEST) -m slow
	BATCHWIRE_UNCHECKED=1 $(PYTEST) tests/stages tests/released/test_draws.py

# All tests on the newest Python for which every dependency has a wheel, with today's release of each.
test-newest:
	rm -f .venv-newest/dev.installed
	$(MAKE) test test-slow VENV=.venv-newest PYTHON=python3.14 PIP_OPTIONS="--upgrade --upgrade-strategy eager"

# All tests with each `name>=version` of pyproject.toml at that very version.
# The last `datasets` that allows so old a pyarrow cannot read a CSV file with pandas 3.
test-lowest:
	mkdir -p .venv-lowest
	grep -oE '[a-z0-9-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > .venv-lowest/lowest.txt
	$(MAKE) test test-slow VENV=.venv-lowest PYTHON=python3.11 PIP_OPTIONS="--constraint .venv-lowest/lowest.txt 'pandas<3'"

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/dev.installed
	$(BIN)/mkdocs build

$(VENV)/%.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install $(PIP_OPTIONS) --editable ".[$*]"
	touch $@

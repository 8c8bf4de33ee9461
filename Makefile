PYTHON ?= python3
VENV ?= .venv
DEMO ?= build/demo
PYTEST = $(VENV)/bin/pytest --dist=loadgroup

.PHONY: demo test test-slow test-long test-faults test-architectures lint install

demo: install
	@test -f $(DEMO)/recipe.yaml || $(VENV)/bin/tunelathe init $(DEMO) > /dev/null
	@$(VENV)/bin/tunelathe run $(DEMO)/recipe.yaml

test: install
	$(PYTEST) --numprocesses=2 -m "not slow"

# Three, since the two that run clusters spend much of their time waiting.
test-slow: install
	$(PYTEST) --numprocesses=3 -m "slow and not long"

test-long: install
	$(PYTEST) -m long

test-faults: install
	ALL_FAULTS=1 $(VENV)/bin/pytest tests/flows/test_faults.py

test-architectures: install
	ARCHITECTURES=all $(VENV)/bin/pytest --quiet --capture=no tests/models/test_architectures.py

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tunelathe needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo "Installing into $(VENV); this takes a few minutes the first time."
	@test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	@PYTHONWARNINGS=ignore $(VENV)/bin/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	@touch $@

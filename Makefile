PYTHON ?= python3
VENV ?= .venv
DEMO ?= build/demo
TRITON_VERSION = 3.7.1
TRITON = build/triton-$(TRITON_VERSION)
# Tests compare float32's numbers, so only those of `make test-gpu` are shown a GPU.
PYTEST = CUDA_VISIBLE_DEVICES= $(VENV)/bin/pytest --dist=loadgroup --no-loadscope-reorder
IS_SHALLOW = $(filter true,$(shell git rev-parse --is-shallow-repository))
LONG_SHARE ?= $(if $(IS_SHALLOW),0x$(shell git rev-parse --short HEAD),$(or $(shell git rev-list --count HEAD),0))

.PHONY: demo test test-slow test-long test-faults test-architectures test-gpu test-cubins lint install

demo: install
	@test -f $(DEMO)/recipe.yaml || $(VENV)/bin/tunelathe init $(DEMO) > /dev/null
	@$(VENV)/bin/tunelathe run $(DEMO)/recipe.yaml

test: install
	$(PYTEST) --numprocesses=3 -m "not slow"

# With a fifth of the long tests, so that five commits in a row run them all. A shallow clone goes by the commit's hash.
# It takes three processes, since the two that run clusters spend much of their time waiting.
test-slow: install
	$(PYTEST) --numprocesses=3 -m slow --long-share=$(LONG_SHARE)

test-long: install
	$(PYTEST) -m long

test-faults: install
	ALL_FAULTS=1 CUDA_VISIBLE_DEVICES= $(VENV)/bin/pytest tests/flows/test_faults.py

test-architectures: install
	ARCHITECTURES=all CUDA_VISIBLE_DEVICES= $(VENV)/bin/pytest --quiet --capture=no tests/models/test_architectures.py

test-gpu: install
	$(VENV)/bin/pytest tests/gpu

test-cubins: install $(TRITON)/installed
	PYTHONPATH=$(TRITON) TRITON_CACHE_DIR=$(abspath $(TRITON))/cache $(VENV)/bin/python -m tests.train.cubins $(CUBINS)

# The version that goes with torch's in constraints.txt. It stays out of the environment, since torch acts on finding it.
$(TRITON)/installed: | install
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps --upgrade --target $(TRITON) triton==$(TRITON_VERSION)
	@touch $@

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

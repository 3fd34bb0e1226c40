PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
BENCH := .tools/bench
WEED := .tools/seaweedfs/bin/weed

.PHONY: demo setup test test-integrations test-install test-s3 soak bench lint

demo: .venv/.runtime
	$(BIN)/milepost run charlm runs/demo --steps 600

setup: .venv/.development

test: setup
	$(BIN)/pytest --numprocesses 3 --dist worksteal --ignore tests/integrations

test-integrations: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal tests/integrations

test-install: setup
	PYTHON=$(PYTHON) tests/install.sh

test-s3: setup | $(WEED)
	$(BIN)/python tests/s3/with_seaweedfs.py $(WEED) $(BIN)/pytest tests/s3

soak: setup
	$(BIN)/python -m tests.soak.soak

bench: $(BENCH)/.installed
	$(BENCH)/bin/python -m benchmarks --json benchmarks/results.json
	$(BENCH)/bin/python -m benchmarks.chart benchmarks/results.json docs/images/performance.png

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(WEED):
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/seaweedfs --channel conda-forge seaweedfs=4.18

# The peers bring JAX and much else, so they have an environment of their own.
$(BENCH)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/.development: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/.runtime

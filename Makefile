# Every target does its own set-up. docs/development.md describes them.

PYTHON ?= python3
WORKERS ?= 5
BIN := $(CURDIR)/.venv/bin
LAB := $(BIN)/python -m tests.lab
# Cluster tests mostly wait, so more workers than cores pay off.
PYTEST := $(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadgroup $(PYTEST_ARGS)

.PHONY: check unit test test-matrix test-vm test-newest demo bench prepare venv lock

check: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

unit: venv
	$(PYTEST) --numprocesses=2 tests/unit

test: venv
	$(LAB) prepare trixie incumbent browser conda apptainer
	$(PYTEST) --ignore=tests/vm

test-matrix: prepare
	$(PYTEST) --matrix tests/cluster tests/browser

test-vm: venv
	$(LAB) prepare vm
	$(PYTEST) --numprocesses=2 tests/vm

test-newest: venv
	$(LAB) prepare trixie forky
	$(PYTEST) --site=forky -m core tests/cluster
	$(PYTEST) --site=forky --numprocesses=2 tests/vm

demo: venv
	$(LAB) run --copy docs/examples/demo -- bash demo.sh

bench: venv
	$(LAB) prepare trixie incumbent
	$(BIN)/python -m tests.benchmarks.compare $(MEASURES)

# All that CI downloads, side by side.
prepare: venv
	$(LAB) prepare trixie incumbent browser conda apptainer bookworm oldest 9.6.1 vm

venv: .venv/installed

# Byte-compiled, because the cluster's user can write no .pyc file.
.venv/installed: requirements.lock pyproject.toml | .venv/bin/uv
	umask 022 && $(BIN)/uv pip install --quiet --python .venv --compile-bytecode \
		--requirement requirements.lock --editable .
	touch $@

# Made from the interpreter's real path, which means the same Python inside the cluster.
.venv/bin/uv:
	@$(PYTHON) -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "Python 3.11 or newer with venv is missing (Debian: python3-venv)." >&2; exit 1; }
	umask 022; test -x $(BIN)/pip || \
		"$$($(PYTHON) -c 'import os, sys; print(os.path.realpath(sys._base_executable))')" -m venv .venv
	umask 022 && $(BIN)/pip install --quiet --constraint requirements.lock uv

lock: | .venv/bin/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --python-version=3.11 \
		--no-header --no-annotate --output-file=requirements.lock $(LOCK_ARGS)

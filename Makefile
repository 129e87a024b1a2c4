# Every target does its own set-up. All but `check`, `unit` and `lock` need root and Debian.
# docs/development.md describes them.

PYTHON ?= python3
WORKERS ?= 5
BIN := $(CURDIR)/.venv/bin
LAB := $(BIN)/python -m tests.lab
# Cluster tests mostly wait, so more workers than cores pay off.
PYTEST := $(BIN)/pytest -ra --numprocesses=$(WORKERS) --dist=worksteal $(PYTEST_ARGS)

.PHONY: check unit test test-slow test-matrix test-vm demo bench prepare venv lock

check: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

unit: venv
	$(BIN)/pytest tests/unit $(PYTEST_ARGS)

test: venv
	$(LAB) prepare trixie incumbent browser
	$(PYTEST) -m "not slow" --ignore=tests/vm

test-slow: venv
	$(LAB) prepare trixie browser conda
	$(PYTEST) -m slow

test-matrix: venv
	$(LAB) prepare trixie bookworm oldest vm
	$(PYTEST) -m core tests/cluster --site=bookworm --snakemake=oldest
	$(PYTEST) -m core --site=overmemorykill -k "not no_failure_is_retried" \
		tests/cluster/test_lab.py tests/cluster/test_oom.py tests/cluster/test_two_nodes.py
	$(MAKE) test-vm

test-vm: venv
	$(LAB) prepare vm
	$(PYTEST) --numprocesses=2 tests/vm

demo: venv
	$(LAB) run --copy docs/examples/demo -- bash demo.sh

bench: venv
	$(LAB) prepare trixie incumbent
	$(BIN)/python -m tests.benchmarks.compare

# What `test` and `test-matrix` download, side by side.
prepare: venv
	$(LAB) prepare trixie bookworm vm oldest incumbent browser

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

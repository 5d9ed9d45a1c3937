PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

TOOLS := .tools
HOSTED := $(wildcard examples/*/requirements.txt tests/projects/*/requirements.txt)
export PATH := $(PATH):$(CURDIR)/$(TOOLS)/bin

.PHONY: run fleet test lint soak bench compiled tools lock clean

run: $(INSTALLED)
	@$(BIN)/python examples/tour.py $(ARGS)

fleet: tools compiled
	@$(BIN)/python -m tests.fleet

test: lint compiled
	$(BIN)/pytest -n 4 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: compiled
	$(BIN)/python -m tests.soak $(ARGS)

bench: compiled
	$(BIN)/python -m bench $(ONLY)

# As an installed package is, even where PYTHONDONTWRITEBYTECODE is set.
compiled: $(INSTALLED)
	@$(BIN)/python -m compileall -q src

# The outside programs, and the hosted apps' packages, without which some tests skip.
tools: $(TOOLS)/installed

lock: $(INSTALLED)
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes \
		--custom-compile-command 'make lock' --group dev pyproject.toml -o requirements-dev.txt

clean:
	rm -rf .venv $(TOOLS) .demo dist .mypy_cache .ruff_cache .pytest_cache .hypothesis .import_linter_cache

$(INSTALLED): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --require-hashes -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

$(TOOLS)/installed: Makefile $(HOSTED) | $(INSTALLED)
	rm -rf $(TOOLS)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(TOOLS) --channel conda-forge \
		minio-server etcd litestream jq zstd nodejs
	$(BIN)/pip wheel --quiet --wheel-dir $(TOOLS)/wheels $(addprefix -r ,$(HOSTED)) radicale
	touch $@

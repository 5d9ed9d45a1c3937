PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

TOOLS := .tools
HOSTED := $(wildcard examples/*/requirements.txt tests/projects/*/requirements.txt)
export PATH := $(PATH):$(CURDIR)/$(TOOLS)/bin

# The newest Python, with its SQLite, and the newest Caddy. These tests run on them too.
NEWEST := .newest
ON_NEWEST := \
	tests/e2e/box/test_schedules.py::test_a_tick_wakes_a_sleeper_with_the_contracts_headers \
	tests/e2e/box/test_data.py::test_a_box_is_recovered_on_an_empty_machine \
	tests/e2e/box/test_https.py::test_certificates_on_demand_http2_and_a_websocket \
	tests/e2e/box/test_https.py::test_caddy_takes_its_ports_from_systemd_or_says_that_it_is_too_old \
	tests/e2e/box/test_warm.py::test_instances_share_sound_libraries_and_nothing_of_each_others \
	tests/e2e/box/test_versions.py \
	tests/contract/test_snapshots.py \
	tests/contract/test_virtual_tables.py

.PHONY: run fleet quick test test-newest lint soak bench compiled tools lock clean

run: $(INSTALLED)
	@$(BIN)/python examples/tour.py $(ARGS)

fleet: tools compiled
	@$(BIN)/python -m tests.e2e.fleet

quick: lint
	$(BIN)/pytest -q -n 2 -m "not slow" tests/unit tests/simulation --ignore tests/simulation/engine

test: lint compiled
	$(BIN)/pytest -n 5 --maxschedchunk 1

test-newest: $(NEWEST)/installed
	$(NEWEST)/bin/python -m compileall -q src
	PATH="$(CURDIR)/$(NEWEST)/bin:$$PATH" $(NEWEST)/bin/python -m pytest -n 2 $(ON_NEWEST)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: compiled
	$(BIN)/python -m tests.simulation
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
	rm -rf .venv $(TOOLS) $(NEWEST) .demo dist .mypy_cache .ruff_cache .pytest_cache .hypothesis .import_linter_cache

$(INSTALLED): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --require-hashes -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

$(TOOLS)/installed: Makefile tests/projects/generate.sh $(HOSTED) | $(INSTALLED)
	rm -rf $(TOOLS)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(TOOLS) --channel conda-forge \
		minio-server etcd litestream zstd nodejs
	$(BIN)/pip wheel --quiet --use-pep517 --wheel-dir $(TOOLS)/wheels $(addprefix -r ,$(HOSTED))
	tests/projects/generate.sh $(CURDIR)/$(TOOLS)
	touch $@

$(NEWEST)/installed: pyproject.toml requirements-dev.txt
	rm -rf $(NEWEST)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(NEWEST) --channel conda-forge python pip caddy
	$(NEWEST)/bin/pip install --quiet --require-hashes -r requirements-dev.txt
	$(NEWEST)/bin/pip install --quiet --no-deps --editable .
	touch $@

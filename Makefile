# Every target sets up what it needs. It takes make, and the Python that .python-version names.
# That is not 3.15, for which orjson has no wheel yet.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PINNED := .venv/.pinned
READY := .venv/.ready
PACKAGES := cli core hook mongo projector reader review rollup source store
# Tests wait for servers much of the time, so more of them run at once than there are cores.
WORKERS ?= 3
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile
# Extra arguments for the target's program, as in: make test ARGS="-k lease"
ARGS ?=

.PHONY: demo setup test test-slow test-versions test-sharded lint bench soak soak-rollups

demo: $(READY)
	$(BIN)/truetally demo $(ARGS)

setup: $(READY)

test: $(READY)
	$(PYTEST) $(ARGS)

test-slow: $(READY)
	$(PYTEST) -m slow --timeout 1800 $(ARGS)

test-versions: $(READY)
	for version in 7.0 8.0 newest; do \
		echo "MongoDB $$version"; \
		TRUETALLY_TEST_MONGODB=$$version $(PYTEST) $(ARGS) || exit; \
	done

# The other tests need no server, or start their own.
test-sharded: $(READY)
	for key in project hashed; do \
		TRUETALLY_TEST_SERVER=sharded TRUETALLY_TEST_SHARD_KEY=$$key $(PYTEST) \
			--timeout 900 tests/integration tests/acceptance $(ARGS) || exit; \
	done

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(PACKAGES:%=-p truetally.%)
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/pip install --quiet --requirement benchmarks/requirements.txt
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(READY)
	$(BIN)/python -m tests.soak $(ARGS)

soak-rollups: $(READY)
	$(BIN)/python -m tests.soak.rollups $(ARGS)

$(BIN)/pip:
	@command -v $(PYTHON) >/dev/null || { echo "Install $(PYTHON), or name it: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv .venv

$(PINNED): requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@

# A strict install links each file under truetally/, where type checkers and editors find it.
# A folder's time changes when it gains or loses a file, and the links are then made again.
$(READY): $(PINNED) pyproject.toml $(shell find $(PACKAGES) -type d -not -name __pycache__)
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable . \
		--config-settings editable_mode=strict
	touch $@

# Every target sets up what it needs. It takes Python 3.11 or later, and make.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PACKAGES := cli core hook mongo projector reader review rollup source store
# Extra arguments for the target's program, as in: make test ARGS="-k lease"
ARGS ?=

.PHONY: demo setup test test-slow test-versions test-sharded lint bench soak

demo: $(READY)
	$(BIN)/truetally demo $(ARGS)

setup: $(READY)

test: $(READY)
	$(BIN)/pytest $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -m slow --timeout 1800 $(ARGS)

test-versions: $(READY)
	for version in 7.0 8.0 newest; do \
		echo "MongoDB $$version"; \
		TRUETALLY_TEST_MONGODB=$$version $(BIN)/pytest $(ARGS) || exit; \
	done

test-sharded: $(READY)
	for key in project hashed; do \
		TRUETALLY_TEST_SERVER=sharded TRUETALLY_TEST_SHARD_KEY=$$key $(BIN)/pytest $(ARGS) || exit; \
	done

# mypy cannot follow the mapping of folders to truetally.*, so it reads them through a link.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p .cache/mypy-path && ln -sfn ../.. .cache/mypy-path/truetally
	MYPYPATH=.cache/mypy-path $(BIN)/mypy $(PACKAGES:%=-p truetally.%)
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/pip install --quiet --requirement benchmarks/requirements.txt
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(READY)
	$(BIN)/python -m tests.soak $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Truetally needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

$(READY): requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	test -x $(BIN)/truetally || $(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: run test gpu-test quick lint

# The main job: upstream, patches, build, model, matrix, table. ARGS go to `forkctl run`.
run: $(VENV)/.installed
	$(BIN)/forkctl run $(ARGS)

# Everything, against real llama.cpp. It is compiled first, so that no test's time limit has to cover that.
test: lint
	$(BIN)/forkctl build cpu cpu:stock
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

# Everything that needs a GPU: the patches against stock and the CPU, the operation tests, and compute-sanitizer.
BUILDS ?= cuda-test,cuda:stock
gpu-test: $(VENV)/.installed-dev
	TEST_GPU_BUILDS=$(BUILDS) $(BIN)/python -m pytest tests/patches $(ARGS)

# For daily work: no compiling and no downloads.
quick: lint
	$(BIN)/python -m pytest -q -m "not slow" $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	git ls-files "*.c" "*.cpp" "*.h" "*.cu" "*.cuh" | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "forkctl needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@

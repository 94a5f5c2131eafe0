# Every target sets up what it needs, from Python 3.11+ and make alone. For example:
#   make test PYTEST_ARGS="tests/stats -x" WORKERS=0
#   make test VENV=.venv-3.13 PYTHON=python3.13

VENV ?= .venv
PYTEST_ARGS ?=
# nproc counts the cores that this process may use, unless OMP_NUM_THREADS overrides it.
WORKERS ?= $(shell env -u OMP_NUM_THREADS nproc 2>/dev/null || echo auto)

BIN := $(VENV)/bin
EVERYTHING := $(addprefix $(VENV)/.installed-,test spark models)
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --maxprocesses 8 --dist loadfile --no-loadscope-reorder
export PATH := $(abspath $(BIN)):$(PATH)
export MLFLOW_DISABLE_TELEMETRY := true
export DO_NOT_TRACK := 1
export MLFLOW_MODEL_CATALOG_URI :=

.PHONY: help demo ui quick test test-heavy test-all bench lint format mutations compatibility
.NOTPARALLEL:

help:
	@echo "make demo     watch a model drift, correct it and replace it, in mlruns/"
	@echo "make ui       open mlruns/ in the MLflow UI"
	@echo "make quick    run the tests that need no store, and a few that do"
	@echo "make test     run those, and those on SQLite, with a kill sweep, a server and a browser"
	@echo "make test-all also run test-heavy: other databases, Spark, deep models, simulations, all kills"
	@echo "make bench    run the benchmarks"
	@echo "make mutations, make compatibility   the further checks of CI"
	@echo "make lint     check formatting, style, types and layers"
	@echo "make format   fix formatting and style"

demo ui: $(VENV)/.installed-demo
	$(BIN)/mlflow-conformal $@

quick: $(VENV)/.installed-test
	$(PYTEST) -m "quick and not heavy" $(PYTEST_ARGS)

test: $(VENV)/.installed-test
	$(PYTEST) -m "not heavy" $(PYTEST_ARGS)

test-heavy: $(EVERYTHING)
	$(PYTEST) -m heavy $(PYTEST_ARGS)

test-all: $(EVERYTHING) test test-heavy

bench: $(VENV)/.installed-test $(VENV)/.installed-spark
	$(BIN)/python -m tests.benchmarks

mutations: $(VENV)/.installed-test
	$(BIN)/python scripts/mutations.py

compatibility:
	bash scripts/compatibility.sh

lint: $(VENV)/.installed-lint
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

EXTRAS_demo := drift
EXTRAS_test := drift,test
EXTRAS_spark := spark
EXTRAS_models := test-models
EXTRAS_lint := lint

# With pip, whose settings can name a CPU build of PyTorch. uv does not read them, and would fetch CUDA.
$(VENV)/.installed-models: export UV := false

$(VENV)/.installed-%: pyproject.toml constraints.txt
	@sh scripts/install.sh $(VENV) $(EXTRAS_$*)
	@touch $@

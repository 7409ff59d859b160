# Each target installs what it needs into $(VENV), at the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Wheels only: a missing one fails at once, where a source build would take minutes and need a compiler.
INSTALL := $(BIN)/python -m pip install --quiet --only-binary :all: --constraint constraints.txt --editable
# Each core has a worker, which BLAS's spinning threads would slow. Without cached bytecode, every subprocess compiles.
# Work stealing keeps a module on one worker, so that its fixtures are built and its kernels compiled once.
PYTEST := OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses auto --dist worksteal

.PHONY: demo install test test-quick lint bench catalogue

demo: install
	$(BIN)/steelyard demo

install: $(VENV)/.installed

# make test ARGS="tests/expressions -k units"
test: $(VENV)/.installed-dev
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null || \
		echo "Chromium is missing, so the browser tests of the report will be skipped." \
		"On Debian: sudo apt-get install chromium fonts-noto-cjk. Elsewhere, put chromium on PATH."
	$(PYTEST) $(ARGS)

test-quick: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow" $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench ARGS="files parquet"
bench: install
	$(BIN)/python benchmarks/run.py $(ARGS)

# Add new sentences to the Chinese catalogue, with an empty msgstr to fill in, and drop those no longer used.
# Babel warns of f-strings among the values that fill a sentence; it still finds the sentence.
catalogue: install
	$(BIN)/pybabel --quiet extract --no-location --project steelyard --output-file $(VENV)/messages.pot src
	$(BIN)/pybabel --quiet update --no-wrap --no-fuzzy-matching --ignore-obsolete --ignore-pot-creation-date \
		--locale zh --input-file $(VENV)/messages.pot --output-file src/steelyard/locales/zh/messages.po

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' || \
		{ echo "steelyard needs Python 3.15 or later. Name one, as in: make PYTHON=python3.15"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	@touch $(VENV)/.installed $@

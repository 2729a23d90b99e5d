# Needs only Python 3.11 or later. Each target installs what it uses into .venv.

PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint check revision bench install

demo: .venv/.installed
	$(BIN)/postbus demo

# The tests start many processes, and each would compile the package again without its bytecode.
test: install
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 3

test-slow: install
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint test

# Freezes the changes to the schema's source into the unreleased revision.
revision: install
	$(BIN)/python -m tests.migrations.freeze

# As in: make bench PARTS="peers growth" DSN=postgresql://... ARGS="--quick --json results.json"
bench: .venv/bench/.installed
	@.venv/bench/bin/python benchmarks/run.py $(PARTS) $(if $(DSN),--dsn '$(DSN)') $(ARGS)

.venv/bench/.installed: pyproject.toml constraints.txt benchmarks/requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12))' || \
		{ echo "The peers need Python 3.12 or later. Name one, as in: make bench PYTHON=python3.13" >&2; exit 1; }
	$(PYTHON) -m venv .venv/bench
	.venv/bench/bin/pip install --quiet --disable-pip-version-check -c constraints.txt \
		-r benchmarks/requirements.txt -e '.[assistant,embedded,server]' httpx
	@touch $@

install: .venv/.installed-dev

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Postbus needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.installed: EXTRAS := embedded
.venv/.installed-dev: EXTRAS := assistant,autogen,embedded,server,dev
.venv/.installed .venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[$(EXTRAS)]'
	@touch .venv/.installed $@

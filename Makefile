PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test test-slow test-clients lint constraints

serve: .venv/.installed
	@exec $(BIN)/guiderail serve $(ARGS)

test: .venv/.installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow' $(ARGS)

# Packaging, the console, killed processes, heavy clients, and whatever else needs a server or an install of its own.
test-slow: .venv/.installed
	$(BIN)/pytest -m slow $(ARGS)

# Other people's clients, and generated requests. They need Linux.
test-clients: .venv/.installed .venv-clients/.installed
	$(BIN)/pytest tests/clients $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what is installed, so that any build of torch fits: without the local part of its version, or its CUDA libraries.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//; /^cuda-/d' > constraints.txt

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Guiderail needs Python 3.11 or later")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@

.venv-clients/.installed: tests/clients/requirements.txt
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --requirement $<
	.venv-clients/bin/pip install --no-deps sglang==1.0.1
	@touch $@

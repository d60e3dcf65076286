PYTHON ?= python3
BIN := .venv/bin
# The development environment alone pins torch.
INSTALL := $(BIN)/pip install --quiet torch==2.13.0 --editable
SERVE_EXTRA := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),[cuda])

.PHONY: serve test lint

serve: .venv/serve.stamp
	@exec $(BIN)/ekiden serve $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/serve.stamp: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.$(SERVE_EXTRA)'
	@touch $@

.venv/test.stamp: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[test]'
	@touch $@

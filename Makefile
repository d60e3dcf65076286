PYTHON ?= python3
BIN := .venv/bin
# The development environment alone pins torch.
INSTALL := $(BIN)/pip install --quiet torch==2.13.0 --editable
SERVE_EXTRA := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),[cuda])

.PHONY: namespaces serve test lint browser

serve: .venv/serve.stamp
	@exec $(BIN)/ekiden serve $(ARGS)

test: lint browser namespaces
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The console's tests take the system's Chromium if there is one, and otherwise Playwright's own.
browser: .venv/test.stamp
	@{ command -v chromium || command -v google-chrome; } >/dev/null || \
		{ [ "$$(id -u)" = 0 ] && apt-get update -qq && \
			DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium >/dev/null; } || \
		$(BIN)/playwright install --only-shell chromium

# One test makes hosts out of network namespaces. Without root, it is skipped.
namespaces: browser
	@command -v ip >/dev/null || [ "$$(id -u)" != 0 ] || \
		{ apt-get update -qq && apt-get install -qq --no-install-recommends iproute2 >/dev/null; } || true

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/serve.stamp: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.$(SERVE_EXTRA)'
	@touch $@

.venv/test.stamp: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[test]'
	@touch $@

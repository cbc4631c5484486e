PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick test-slow lint bench

demo: .venv/.core
	$(BIN)/mcbm demo --out mcbm-demo

test: .venv/.test node_modules/.installed
	$(MAKE) -j 2 lint test-quick

test-quick: .venv/.test
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: .venv/.test
	$(BIN)/pytest -n 2 --dist loadfile -m slow

lint: .venv/.test node_modules/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run lint

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/.test .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[$*]'
	touch $@ .venv/.core

node_modules/.installed: package.json
	npm install --no-package-lock --no-audit --no-fund
	touch $@

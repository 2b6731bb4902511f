PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint

run: .venv/installed
	$(BIN)/worldreel serve $(ARGS)

test: lint
	$(BIN)/pytest $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet torch==2.13.0 -e '.[dev]'
	touch $@

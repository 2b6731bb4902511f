PYTHON ?= python3
BIN := .venv/bin
# Tests that use a GPU would share it, and its memory, between workers. Others often wait, so three fill two cores.
WORKERS ?= $(if $(shell command -v nvidia-smi),0,3)

# Python compiles the modules that it imports, which is a fraction of what pip would. It must be let to keep them.
INSTALL := $(BIN)/pip install --quiet --no-compile torch==2.13.0
PYTEST := $(BIN)/pytest --dist loadgroup --no-loadscope-reorder
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow lint pytest

run: .venv/installed
	$(BIN)/worldreel serve $(ARGS)

test: lint pytest

pytest: .venv/installed-dev
	$(PYTEST) --numprocesses $(WORKERS) -m "not slow" $(ARGS)

# Browsers and paced streams need a core to spare.
test-slow: .venv/installed-dev .venv/tools
	PATH="$$PATH:$(CURDIR)/.venv/tools/bin" $(PYTEST) --numprocesses 2 -m slow $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv --upgrade-deps .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) -e .
	touch $@

# spandrel is the upscaler's oracle. Its other architectures need torchvision, whose builds each fit one build of torch.
.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) -e '.[dev]'
	$(INSTALL) --no-deps spandrel==0.4.2
	touch $@ .venv/installed

# Apart, because they would hold back our own dependencies.
.venv/tools: | $(BIN)/pip
	$(PYTHON) -m venv --without-pip $@
	$(BIN)/pip --python $@/bin/python install --quiet --no-compile schemathesis openapi-python-client || { rm -r $@; false; }

-include rehearsal/rehearse.mk benchmarks/gpu-table.mk

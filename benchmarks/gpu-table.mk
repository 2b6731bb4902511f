# `make gpu-table` times Worldreel beside the peer. With WHEELS=FOLDER it needs no network:
# `make gpu-wheels WHEELS=FOLDER` fills that folder, on any machine with the same Python and platform.
TABLE_VENV ?= .venv/gpu-table
# "===" takes the plain release, which on Linux is the CUDA build, and never a "+cpu" one.
TABLE_TORCH ?= torch===2.13.0
OFFLINE = $(if $(WHEELS),PIP_NO_INDEX=1 PIP_FIND_LINKS="$(abspath $(WHEELS))")

.PHONY: gpu-table gpu-wheels

gpu-table: $(TABLE_VENV)/installed
	$(OFFLINE) $(TABLE_VENV)/bin/python benchmarks/gpu_table.py $(ARGS)

gpu-wheels: $(TABLE_VENV)/bin/pip
	$(if $(WHEELS),,$(error name a folder for them, as in WHEELS=wheels))
	$< download --quiet --dest "$(WHEELS)" setuptools $(TABLE_TORCH) '.[flash]'
	$< download --quiet --dest "$(WHEELS)" --no-deps --requirement benchmarks/peer-requirements.txt

$(TABLE_VENV)/bin/pip:
	$(PYTHON) -m venv $(TABLE_VENV)

$(TABLE_VENV)/installed: pyproject.toml | $(TABLE_VENV)/bin/pip
	$(OFFLINE) $(TABLE_VENV)/bin/pip install --quiet --no-compile $(TABLE_TORCH) -e '.[flash]'
	touch $@

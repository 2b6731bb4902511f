# `make rehearse` runs every case, and `make rehearse ARGS="h100x4-exact --kernels"` one.
REHEARSAL_VENV ?= .venv/cuda

.PHONY: rehearse

rehearse: $(REHEARSAL_VENV)/installed
	$(REHEARSAL_VENV)/bin/python -m rehearsal $(ARGS)

# "===" takes the plain release, which on Linux is the CUDA build, and never a "+cpu" one.
$(REHEARSAL_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv --upgrade-deps $(REHEARSAL_VENV)
	$(REHEARSAL_VENV)/bin/pip install --quiet --no-compile torch===2.13.0 fa3-fwd==0.0.3 -e .
	touch $@

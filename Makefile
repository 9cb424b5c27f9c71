PYTHON ?= python3
# One known torch for development. For another, such as your CUDA version's: make TORCH=torch==2.11.0
TORCH ?= torch==2.13.0
VENV := .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8
TRITON_TESTS := tests/kernels tests/sim
# What depends on Triton's version: the simulator, and whether the kernels compile.
NEWEST_TESTS := tests/sim $(wildcard tests/kernels/test_*compile*.py)
# The releases between those two compile the kernels for Hopper, and try their launcher.
BETWEEN := 3.7 3.8
BETWEEN_TESTS := $(wildcard tests/kernels/test_*compile*.py) -k "hopper or spill or descriptors"

.PHONY: demo test lint notebooks package clean

demo: $(VENV)/installed
	$(BIN)/fp8lab demo

test: $(VENV)/installed $(foreach release,oldest $(BETWEEN) newest,$(VENV)/triton-$(release)/installed)
	$(PYTEST) $(addprefix --ignore ,$(TRITON_TESTS))
	PYTHONPATH=$(abspath $(VENV))/triton-oldest $(PYTEST) $(TRITON_TESTS)
	PYTHONPATH=$(abspath $(VENV))/triton-newest $(PYTEST) $(NEWEST_TESTS)
	for release in $(BETWEEN); do \
		PYTHONPATH=$(abspath $(VENV))/triton-$$release $(PYTEST) $(BETWEEN_TESTS) || exit; \
	done

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# WRITE=1 stores their outputs too.
notebooks: $(VENV)/notebooks
	OMP_NUM_THREADS=1 $(BIN)/python scripts/run_notebooks.py $(if $(WRITE),--write)

package:
	PYTHON=$(PYTHON) TORCH=$(TORCH) scripts/check_install.sh

clean:
	rm -rf $(VENV)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[kernels,dev]"
	touch $@

$(VENV)/notebooks: $(VENV)/installed
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[notebooks]"
	touch $@

# torch pins its own Triton, so those that the kernels are tested on lie beside the environment.
$(VENV)/triton-3.%/installed: TRITON = $(subst -,==,$(notdir $(@D))).*
$(VENV)/triton-oldest/installed: TRITON := triton==3.6.*
$(VENV)/triton-newest/installed: TRITON := triton
$(VENV)/triton-%/installed: $(VENV)/installed
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) "$(TRITON)"
	touch $@

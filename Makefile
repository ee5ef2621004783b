# Each target sets up what it needs in $(VENV). JAX takes a requirement, such as JAX=jax==0.10.2.
PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest
EXTRA := test
NNX_TESTS := tests/nnx jaxops/nnx docs/layers.md docs/loops.md
# Flax NNX can hold JAX back from its newest release. NNX=no leaves it and its tests out.
ifeq ($(NNX),no)
  EXTRA := test-without-nnx
  PYTEST += $(addprefix --ignore=,$(NNX_TESTS))
endif
CXX_SOURCES := $(shell find ffi -name '*.cc' -o -name '*.cu' -o -name '*.h')

.PHONY: api demo test test-quick test-long test-nnx test-slow test-pretrained test-accelerators compile-accelerators compile-tpu bench \
	lint format test-native test-install clean

demo: $(VENV)/installed
	$(BIN)/python examples/train_lm.py $(ARGS)

test: $(VENV)/installed
	$(PYTEST) -q -n 2 --dist worksteal $(ARGS)

test-quick: $(VENV)/installed
	$(PYTEST) -q -n 2 --dist worksteal --cases=2 --hypothesis-profile=few $(ARGS)

test-long: $(VENV)/installed
	$(PYTEST) -q -n 2 --dist worksteal -m long $(ARGS)

test-nnx: $(VENV)/installed
	$(PYTEST) -q -n 2 --dist worksteal -m 'not accelerator' $(NNX_TESTS) $(ARGS)

test-slow: $(VENV)/installed
	$(PYTEST) -m slow $(ARGS)

test-pretrained: $(VENV)/installed
	$(BIN)/python -m pip install --quiet torch transformers
	$(PYTEST) -m pretrained $(ARGS)

test-accelerators: $(VENV)/installed
	$(PYTEST) -q -n 2 --dist worksteal -m 'accelerator and not slow' --hypothesis-profile=few $(ARGS)

compile-accelerators: $(VENV)/installed
	bash .ci/accelerators $(BIN)/python
	bash .ci/cuda $(BIN)/python

# For those who already have libtpu: PYTHON must import it.
compile-tpu:
	bash tests/backends/pallas/compile_tpu.sh $(PYTHON)

bench: $(VENV)/installed
	$(BIN)/python -m bench $(ARGS)

api: $(VENV)/installed
	$(BIN)/python tools/api_page.py

lint: $(VENV)/installed $(VENV)/linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/linters
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_SOURCES)

test-native: $(VENV)/installed
	bash .ci/native $(BIN)/python

test-install: $(VENV)/installed
	bash .ci/install $(BIN)/python

clean:
	rm -rf $(VENV) build

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml ffi/CMakeLists.txt $(CXX_SOURCES) | $(BIN)/python
	@echo "Installing jaxops and building its kernels, which takes a minute or two"
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRA)]' '$(JAX)'
	@touch $@

# Pinned, since each release formats and warns a little differently.
$(VENV)/linters: Makefile | $(BIN)/python
	$(BIN)/python -m pip install --quiet clang-format==23.1.5 mypy==2.5.0 ruff==0.17.8
	@touch $@

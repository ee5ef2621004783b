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

# What JAX's versions differ in: the form of jaxprs, transformations and sharding, private names, and XLA's faults.
VERSION_TESTS := README.md tests/ir tests/amp tests/frozen tests/dispatch tests/testing tests/backends/native \
	tests/backends/pallas/test_lower_steps.py tests/diagnose/test_control_flow.py tests/tuning/test_device_check.py \
	$(addprefix tests/fusion/test_,convnets.py custom_rules.py fusion.py mutants.py near_misses.py nesting.py tiling.py) \
	$(addprefix tests/ops/,test_sharding.py test_transformations.py attention/test_borrowed.py attention/test_real_batches.py linear/test_xla_products.py) \
	tests/optim/test_placement.py tests/optim/test_skipping.py
IN_PARALLEL := $(PYTEST) -q -n 2 --dist worksteal
ON_THE_CPU := -m 'not (slow or pretrained or accelerator)'

.PHONY: api demo test test-long test-full test-versions test-nnx test-slow test-pretrained test-outside \
	test-accelerators compile-accelerators compile-tpu bench lint format test-native test-install clean

demo: $(VENV)/installed
	$(BIN)/python examples/train_lm.py $(ARGS)

test: $(VENV)/installed
	$(IN_PARALLEL) --cover=pairs $(ARGS)

test-long: $(VENV)/installed
	$(IN_PARALLEL) --cover=pairs -m 'long and not accelerator' $(ARGS)

test-full: $(VENV)/installed
	$(IN_PARALLEL) -m 'not (slow or pretrained)' $(ARGS)

test-versions: $(VENV)/installed
	$(IN_PARALLEL) --cover=values $(ON_THE_CPU) --programs=24 $(VERSION_TESTS) $(ARGS)

test-nnx: $(VENV)/installed
	$(IN_PARALLEL) --cover=pairs $(ON_THE_CPU) $(NNX_TESTS) $(ARGS)

test-slow: $(VENV)/installed
	$(PYTEST) -m slow $(ARGS)

test-pretrained: $(VENV)/installed
	$(BIN)/python -m pip install --quiet torch transformers
	$(PYTEST) -m pretrained $(ARGS)

# The libraries bring many packages, so they get an environment of their own.
test-outside: VENV := .venv-outside
test-outside:
	$(MAKE) VENV=$(VENV) $(VENV)/installed
	$(VENV)/bin/python -m pip install --quiet -r tests/outside/requirements.txt
	@# It would bring TensorFlow, which its models don't need.
	$(VENV)/bin/python -m pip install --quiet --no-deps keras-hub==0.32.0
	$(VENV)/bin/python -m pytest -q -n 2 --dist worksteal tests/outside/test_outside.py $(ARGS)

test-accelerators: $(VENV)/installed
	$(IN_PARALLEL) --cover=values -m 'accelerator and not slow' --hypothesis-profile=few $(ARGS)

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

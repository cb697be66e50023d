PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# Each worker compiles on one core. Tests of a file share their compiled models.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist loadfile
ON_DEVICE := tests/gpu tests/compilers/conformance
export ORT_DISABLE_TELEMETRY := 1
export OPENVINO_TELEMETRY_OPTOUT := 1
# llama-cpp-python builds only the libraries that its bindings load.
export CMAKE_ARGS ?= -DLLAVA_BUILD=OFF -DLLAMA_OPENSSL=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/.ci/llama.cmake

.PHONY: demo test test-slow test-long test-triton test-gpu test-versions lint bench

demo: $(VENV)/.torch
	@# Status 1 means that a fault was found, which is what the demo is for.
	$(BIN)/tensortap check examples/events.py; test $$? -eq 1

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.dev $(VENV)/.gguf
	$(PYTEST) -m "slow and not long" --dist worksteal

test-long: $(VENV)/.dev $(VENV)/.gguf
	$(PYTEST) -m long --dist worksteal

test-triton: $(VENV)/.dev
	TEST_DEVICE=interpreter $(PYTEST) --dist load $(ON_DEVICE) -k "inductor or not conformance"

# In the environment of $(PYTHON), which must have the dependencies, pytest-xdist and transformers.
test-gpu: export PYTHONPATH := $(CURDIR)/src
test-gpu:
	TEST_DEVICE=cuda OMP_NUM_THREADS=1 $(PYTHON) -m pytest --numprocesses auto --maxprocesses 8 $(ON_DEVICE)
	$(PYTHON) -m benchmarks.on_gpu

test-versions:
	tests/versions.sh

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra that has been installed.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[$*]"
	@touch $@

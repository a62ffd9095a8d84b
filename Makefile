# Every target sets up what it needs in .venv. Requires Python 3.10+, make and a C compiler.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: build demo test lint bench soak gpu-bundle gpu-check

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q cmake ninja 'scikit-build-core>=1.0' \
		'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-crt==13.0.*' 'nvidia-nvml-dev==13.0.*'
	$(BIN)/pip install -q --no-build-isolation -C cmake.define.RAYQUOTA_WERROR=ON -e '.[dev]'
	touch $@

build: $(VENV)/.installed
	cmake --build build/editable
	python -m compileall -q rayquota

demo: build
	python examples/demo.py

test: build
	pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: build
	ruff check .
	ruff format --check .
	mypy

# Real vLLM and xfuser need 10 GB and their own torch, so they get a second environment.
# It uses the libraries that `build` makes.
ENGINES := .venv-engines
.PHONY: test-engines

$(ENGINES)/.installed: pyproject.toml
	$(PYTHON) -m venv $(ENGINES)
	$(ENGINES)/bin/pip install -q -C wheel.cmake=false -C build-dir=build/engines \
		-e '.[vllm,xfuser]' 'vllm==0.34.*' 'xfuser==0.7.*' 'ray[serve]' pytest
	touch $@

test-engines: build $(ENGINES)/.installed
	PATH="$(abspath $(ENGINES))/bin:$$PATH" $(ENGINES)/bin/pytest -v tests/engines

# PEER is the path of HAMi-core's library, to measure it too. TABLES picks among the tables.
bench: build
	cmake --build build/editable --target benchmark_calls
	python -m benchmarks $(if $(PEER),--peer '$(PEER)') $(TABLES)

soak: build
	python -m benchmarks.cluster --soak 10

# For a GPU machine with no network: make the bundle elsewhere, and copy it with the checkout.
BUNDLE ?= build/gpu-bundle/bundle.tar.xz
GPU_PYTHON ?= 3.12
REPORT ?= build/gpu-check.md

gpu-bundle:
	$(PYTHON) tests/hardware/bundle.py $(BUNDLE) $(GPU_PYTHON)

# REHEARSE=1 runs it on a simulated card.
gpu-check: $(if $(wildcard $(BUNDLE)),,build)
	$(PYTHON) tests/hardware/check.py --bundle $(BUNDLE) --report $(REPORT) \
		$(if $(REHEARSE),--rehearse)

# Each target makes the virtual environment that it needs. PYTHON picks the interpreter, and
# PINS any versions, as in PINS=jax==0.11.2.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Published models need older versions of PyTorch and of Hugging Face's libraries than the rest.
MODELS_VENV ?= $(VENV)-models
# XLA's GPU compiler runs without a GPU. Only its plugin is installed, and none of CUDA's libraries.
CUDA_VENV ?= $(VENV)-cuda
CUDA_JAX = 0.12.2
# Without these, page faults dominate the time of every contender with a large output.
ALLOCATOR = MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000 MALLOC_ARENA_MAX=1

.PHONY: demo test thorough peers lint docs examples notebooks bench package bench-models traffic accelerator

demo: $(VENV)/examples.installed
	$(BIN)/python examples/quickstart.py $(if $(IMAGE),"$(IMAGE)")

test: $(VENV)/test.installed
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

thorough: $(VENV)/test.installed
	XLA_FLAGS= $(BIN)/pytest -n auto --maxprocesses 8 -m hypothesis --hypothesis-profile=thorough

peers: $(VENV)/test.installed $(VENV)/peers.installed $(MODELS_VENV)/models.installed
	$(BIN)/pytest -n auto --maxprocesses 8 tests/peers
	$(MODELS_VENV)/bin/pytest -n auto --maxprocesses 4 tests/published

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/test.installed $(VENV)/examples.installed $(VENV)/docs.installed
	$(BIN)/mkdocs build --strict
	$(BIN)/pytest -n auto --maxprocesses 8 tests/manual

examples: demo
	$(BIN)/python examples/resnet.py
	$(BIN)/python examples/slide.py

notebooks: $(VENV)/examples.installed $(VENV)/docs.installed
	$(BIN)/jupyter execute $(ARGS) notebooks/*.ipynb

# The first install brings the dependencies, and the second replaces tilepool alone.
package:
	set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; \
	$(PYTHON) -m venv "$$folder/venv"; cd "$$folder"; \
	sed -n '/^```python/,/^```$$/{/^```/!p;}' "$(CURDIR)/README.md" > example.py; test -s example.py; \
	venv/bin/pip wheel --quiet --no-deps "$(CURDIR)"; \
	venv/bin/pip install --quiet tilepool-*.whl; venv/bin/python example.py; \
	venv/bin/pip install --quiet --force-reinstall --no-deps "git+file://$(CURDIR)"; \
	venv/bin/python example.py

bench: $(VENV)/test.installed $(VENV)/examples.installed $(VENV)/peers.installed
	$(ALLOCATOR) $(BIN)/python -m benchmarks $(ARGS)

bench-models: $(MODELS_VENV)/models.installed
	$(MODELS_VENV)/bin/python -m benchmarks.models --page docs/models.md
	$(ALLOCATOR) $(MODELS_VENV)/bin/python -m benchmarks.rois

# With the packages that PYTHON already has, and no network.
accelerator: export JAX_DEFAULT_MATMUL_PRECISION = highest
accelerator: export XLA_PYTHON_CLIENT_PREALLOCATE = false
accelerator:
	$(PYTHON) -m pytest -n auto --maxprocesses 8 tests/pooling/test_against_loops.py \
		tests/pooling/test_rules.py tests/tiling/test_zoo.py
	$(ALLOCATOR) $(PYTHON) -m benchmarks common clock

traffic: $(CUDA_VENV)/cuda.installed
	JAX_PLATFORMS=cpu $(CUDA_VENV)/bin/pytest tests/gpu_compiler
	JAX_PLATFORMS=cpu $(CUDA_VENV)/bin/python -m benchmarks.traffic

$(CUDA_VENV)/cuda.installed: pyproject.toml
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet --editable . hypothesis pytest jax==$(CUDA_JAX)
	$(CUDA_VENV)/bin/python -m pip install --quiet --no-deps nvidia-cuda-nvcc-cu12 \
		jax-cuda12-pjrt==$(CUDA_JAX) jax-cuda12-plugin==$(CUDA_JAX)
	touch $@

$(MODELS_VENV)/models.installed: pyproject.toml
	$(PYTHON) -m venv $(MODELS_VENV)
	$(MODELS_VENV)/bin/python -m pip install --quiet --editable ".[models]"
	touch $@

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

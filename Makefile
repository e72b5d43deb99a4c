# `make run` and `make test` set up .venv first. With VENV= they take the active Python as it is.
PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= .venv-vllm
PY := $(if $(VENV),$(VENV)/bin/python,$(PYTHON))
CLI := $(PY) -m nvfp4_dual_gemm
CUDA_SOURCES = $(shell find csrc nvfp4_dual_gemm tests -regex '.*\.\(h\|cpp\|cuh?\)')
EMULATED_SHAPES := 256x512x256 129x464x2880x2 256x4096x7168 512x4096x7168 256x3072x4096 512x3072x7168
needs = $(if $(VENV),$(VENV)/.installed-$(1))

.PHONY: run wheel test test-vllm lint format
.DELETE_ON_ERROR:

# Checks, then times. Without a GPU that we support, emulates the Blackwell kernel instead.
run: $(call needs,run)
	@if $(PY) -c 'import submission as s; assert s.torch.cuda.is_available() and s.targets()' \
	  2>/dev/null; then \
	  $(CLI) check && $(CLI) bench; \
	else \
	  echo 'No supported GPU is visible: emulating the Blackwell kernel on the CPU.'; \
	  $(CLI) check --emulate submission.py $(addprefix --shape ,$(EMULATED_SHAPES)) && \
	  $(CLI) cost submission.py --shape 256x3072x4096; \
	fi

# A wheel in dist/ that needs no compiler on TARGETS, such as "90a 100a". The default is this GPU's.
wheel: $(call needs,run)
	rm -rf build/prebuilt
	$(CLI) build $(if $(TARGETS),--target $(TARGETS)) --output build/prebuilt
	NVFP4_PREBUILT=build/prebuilt $(PY) -m pip wheel --no-deps --wheel-dir dist $(WHEEL_FLAGS) .

# One thread for each worker, or torch's idle threads spin against the other workers.
test: $(call needs,test)
	OMP_NUM_THREADS=1 $(PY) -m pytest -n auto --maxprocesses 8 $(PYTEST_FLAGS)

# vLLM pins its own torch, so it has its own environment: 9 GB, and Python 3.11 or later.
# Every rank imports vLLM, which takes several times as long if Python may not keep its bytecode.
test-vllm: $(VLLM_VENV)/.installed
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
	  $(VLLM_VENV)/bin/python -m pytest tests/serving $(PYTEST_FLAGS)

lint: $(call needs,test)
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy
	$(if $(VENV),$(VENV)/bin/)clang-format --dry-run --Werror $(CUDA_SOURCES)

format: $(call needs,test)
	$(PY) -m ruff format
	$(if $(VENV),$(VENV)/bin/)clang-format -i $(CUDA_SOURCES)

$(VENV)/.installed-run: pyproject.toml
	test -x $(PY) || $(PYTHON) -m venv $(VENV)
	$(PY) -m pip install -e .
	$(PY) -c 'import submission as s; s.toolkit()' 2>/dev/null || $(PY) -m pip install -e '.[nvcc]'
	touch $@

$(VENV)/.installed-test: $(VENV)/.installed-run
	$(PY) -m pip install -e '.[dev]'
	touch $@

$(VLLM_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/python -m pip install uv
	$(VLLM_VENV)/bin/uv pip install --python $(VLLM_VENV) --no-cache \
	  -e '.[models,vllm]' -e tests/serving/cpu_platform pytest
	touch $@

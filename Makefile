# Each target sets up what it needs in a virtual environment, from the versions in constraints.txt.
VENV ?= .venv
PYTHON ?= python3
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# verl pins older libraries than ours, so it comes without its dependencies. The dev extra has those that it imports.
VERL := 'verl==0.9.1; python_version < "3.13"'
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(shell find ragged_ops -path '*/csrc*') $(wildcard ragged_ops/vocab/reductions/*.py)

.PHONY: demo test test-quick docs sanitize lint bench wheel gpu-wheels catalogue pins
.PHONY: test-hosts test-hosts-verl test-hosts-floors test-hosts-newest test-hosts-vllm test-triton

demo: $(VENV)/.with-score
	$(BIN)/ragged-ops score examples/generations.jsonl --model $(DEMO_MODEL) $(ARGS)

# The workers share the cores, so their threads must sleep and not spin while they wait.
test: $(VENV)/.with-dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

# For daily work: the ops, the configs and a sample of the rest, with no download and no second process.
QUICK := tests/vocab tests/testing/test_conformance.py tests/functional tests/modules tests/configs tests/rl \
  tests/test_batch.py tests/test_registry.py tests/backends/native/test_kernels.py tests/cli/test_commands.py \
  tests/scoring/test_tokens.py tests/scoring/test_files.py tests/integrations/huggingface/test_rotary.py \
  --ignore tests/vocab/test_parallel.py
test-quick: $(VENV)/.with-dev
	$(MAKE) test ARGS="$(QUICK) -k 'not compile and not ranks and not opcheck' $(ARGS)"

# The adapters' tests in four environments under build/hosts. Each has a target of its own, such as test-hosts-verl.
test-hosts:
	$(MAKE) --keep-going test-hosts-verl test-hosts-floors test-hosts-newest test-hosts-vllm

HOST_INSTALL = $</bin/pip install --quiet --no-compile
HOST_TEST = PATH="$(abspath $<)/bin:$$PATH" $</bin/pytest $(ARGS)
TEST_TOOLS := pytest hypothesis jsonschema llguidance peft pillow
# The lowest versions that the named lists of pyproject.toml allow.
floors = $(shell grep -E '^($(1)) =' pyproject.toml | grep -oE '[a-z0-9-]+>=[0-9.]+' | sed 's/>=/==/')

# These two pins are those of verl's extras, which would also bring CUDA extensions. The other adapters' tests
# import TRL or DeepSpeed, and verl cannot patch a model beside a current TRL.
test-hosts-verl: build/hosts/verl
	$(HOST_INSTALL) $(VERL) torch==2.11.0 transformers==5.9.0 --editable '.[score]' $(TEST_TOOLS)
	$(HOST_TEST) tests/integrations/test_verl.py

# TRL needs a later pyarrow than we do, so the quick tests run before it is installed. The tests of Transformers
# itself use names that 5.0 lacks, and these tests of TRL count tokens that are not saved there.
SAVINGS := each_distinct_prompt or GRPO-opt or RLOO-gemma2
test-hosts-floors: build/hosts/floors
	$(HOST_INSTALL) $(call floors,dependencies|score) --editable '.[score]' $(TEST_TOOLS)
	$(HOST_TEST) $(QUICK)
	$(HOST_INSTALL) $(filter-out pyarrow==%,$(call floors,dependencies|score|trl|deepspeed))
	$(HOST_TEST) tests/integrations --ignore tests/integrations/huggingface -k 'not ($(SAVINGS))'

test-hosts-newest: build/hosts/newest
	$(HOST_INSTALL) --upgrade --upgrade-strategy eager --editable '.[deepspeed,score,trl]' $(TEST_TOOLS) \
	  codetiming omegaconf orjson ray tensordict
	$(HOST_INSTALL) --upgrade --no-deps 'verl; python_version < "3.13"'
	$(HOST_TEST) tests/integrations

# Every kernel, compiled for every chip by the oldest Triton that we allow and by the newest.
test-triton: $(VENV)/.with-dev
	set -e; for version in ==3.6.0 '>3.6'; do \
	  rm -rf build/triton; $(BIN)/pip install --quiet --no-deps --target build/triton "triton$$version"; \
	  PYTHONPATH=build/triton RAGGED_OPS_EXHAUSTIVE=1 $(BIN)/pytest tests/backends/triton/test_compiler.py $(ARGS); \
	done

# vLLM's wheel asks for its own torch and for CUDA libraries, which it lists last. We install what comes before them.
test-hosts-vllm: build/hosts/vllm
	$(HOST_INSTALL) --no-deps vllm==0.36.0 triton==3.7.1
	$</bin/python -c "from importlib.metadata import requires; print(*requires('vllm'), sep='\n')" \
	  | awk '/^torch==/ { exit } !/extra ==/' > $</requirements.txt
	$(HOST_INSTALL) torch==2.13.0 --requirement $</requirements.txt --editable . pytest hypothesis
	$(HOST_TEST) tests/integrations/vllm

build/hosts/%:
	$(PYTHON) -m venv $@

# The kernel tests under AddressSanitizer and UBSan (Linux, GCC). Python is not built with them, so they are preloaded.
SANITIZED ?= baseline lanes16 $(if $(filter x86_64,$(shell uname -m)),avx2)
sanitize: $(VENV)/.with-dev
	cmake -S . -B build/sanitize -DRAGGED_OPS_SANITIZE=ON -DRAGGED_OPS_LANES16=ON
	cmake --build build/sanitize --parallel 2 --target $(SANITIZED)
	set -e; for build in $(SANITIZED); do \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 RAGGED_OPS_NATIVE_LIBRARY=build/sanitize/kernels_$$build.so \
	  $(BIN)/pytest -q --capture=sys -k "native and not compile" tests/backends/native/test_kernels.py \
	    tests/vocab/test_values.py tests/vocab/test_gradients.py tests/functional tests/testing; \
	done

lint: $(VENV)/.with-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# auditwheel refuses a wheel that would not load on glibc 2.28, as on RHEL 8, and otherwise tags it.
wheel: $(VENV)/.with-dev
	rm -rf build/wheel
	$(BIN)/pip install --quiet patchelf
	$(BIN)/python -m build --wheel --no-isolation --outdir build/wheel
	$(BIN)/auditwheel repair --plat manylinux_2_28_$(shell uname -m) --only-plat --wheel-dir dist build/wheel/*.whl

bench: $(VENV)/.with-bench
	$(BIN)/python -m tools.bench $(ARGS)

# What tools/gpu_check.py needs on an offline machine that has torch, Triton, pytest and Transformers, and so NumPy.
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
GPU_WHEELS = build/gpu-wheels/$(GPU_PYTHON)
GPU_DOWNLOAD = $(PYTHON) -m pip download --quiet --constraint constraints.txt --dest $(GPU_WHEELS) --only-binary :all: \
  --python-version $(GPU_PYTHON) $(foreach tag,2014 _2_17 _2_27 _2_28,--platform manylinux$(tag)_$(GPU_ARCH))
gpu-wheels:
	rm -f $(GPU_WHEELS)/*.whl
	$(GPU_DOWNLOAD) lazy-loader pydantic pyyaml rich typer hypothesis matplotlib
	$(GPU_DOWNLOAD) --no-deps trl liger-kernel cut-cross-entropy==25.1.1
	rm $(GPU_WHEELS)/numpy-*.whl

docs: $(VENV)/.with-dev
	$(BIN)/mkdocs build

catalogue: $(VENV)/.with-dev
	$(BIN)/python -m tools.catalogue

pins: $(VENV)/.with-dev $(VENV)/.with-bench
	$(BIN)/python -m tools.pins

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# An editable install with one extra. It compiles the native libraries, so a change to their sources repeats it.
$(VENV)/.with-%: $(BUILD_INPUTS) | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	$(if $(filter dev,$*),$(BIN)/pip install --quiet --no-deps $(VERL))
	touch $@

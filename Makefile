# Each target sets up what it needs in a virtual environment, from the versions in constraints.txt.
VENV ?= .venv
PYTHON ?= python3
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(shell find ragged_ops -path '*/csrc*')

.PHONY: demo test lint bench catalogue pins

demo: $(VENV)/.with-score
	$(BIN)/ragged-ops score examples/generations.jsonl --model $(DEMO_MODEL) $(ARGS)

test: $(VENV)/.with-dev
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/.with-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.with-bench
	$(BIN)/python -m tools.bench $(ARGS)

catalogue: $(VENV)/.with-dev
	$(BIN)/python -m tools.catalogue

pins: $(VENV)/.with-dev $(VENV)/.with-bench
	$(BIN)/python -m tools.pins

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# An editable install with one extra. It compiles the native libraries, so a change to their sources repeats it.
$(VENV)/.with-%: $(BUILD_INPUTS) | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

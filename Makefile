MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= Explain in a short paragraph why the sky is blue.
PYTHON ?= $(if $(wildcard .venv/bin/python),.venv/bin/python,python3)
STUBS ?= protos

BIN := .venv/bin
RUNNABLE := .venv/runnable
INSTALLED := .venv/installed
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# Everything in constraints.txt has a wheel for these versions of Python.
IS_SUPPORTED := import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 14))
PYTHONS := $(PYTHON) python3.14 python3.13 python3.12 python3.11
# On Linux, PyPI's torch brings gigabytes of CUDA. So without a GPU it comes from PyTorch's own
# index, unless pip has been given another source of packages.
GPU_DEVICES := $(wildcard /dev/nvidiactl /dev/dxg)
OWN_SOURCE = $(shell $(BIN)/pip config list | grep -E 'index-url|find-links')
TORCH_INDEX ?= $(if $(GPU_DEVICES)$(OWN_SOURCE),,https://download.pytorch.org/whl/cpu)
KERNEL_SOURCES := $(wildcard $(addprefix kernels/cpu/,*.cpp *.h */*.cpp */*.h))
BENCHMARKS := architectures chaos compare efficiency embeddings host hybrids latency long \
	neighbours relay replicas scale scheduling soak
# Cases of benchmarks.compare that have a target of their own.
COMPARISONS := gaps implementations kernels lora margins profiler ranks sharing speculation \
	structured

.PHONY: run test test-slow test-sweeps lint bench $(BENCHMARKS) $(COMPARISONS) protos install \
	gpu-check gpu-wheels

# The prompt goes through the environment, unexpanded, so that quotes and $ in it stay text.
unexport PROMPT
run: export RUN_PROMPT := $(value PROMPT)
run: $(RUNNABLE)
	@$(BIN)/nanoserve chat --model "$(MODEL)" --max-tokens 512 -- "$$RUN_PROMPT"

# Tests spend much of their time waiting for processes to start, so two run at once. The tests of
# one file run in the same process, because they share servers. torch's threads would spin while
# they wait for each other, and take the cores from the other process.
test test-slow test-sweeps: export OMP_WAIT_POLICY := passive
test: $(INSTALLED)
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

# The tests of deployments run alone, because they watch every process and keep real deadlines.
test-slow: export PATH := $(CURDIR)/.tools/bin:$(PATH)
test-slow: $(INSTALLED)
	$(BIN)/pytest -m 'slow and not sweep' --numprocesses=2 --dist=loadfile --ignore=tests/deploy
	$(BIN)/pytest -m slow tests/deploy

test-sweeps: $(INSTALLED)
	$(BIN)/pytest -m sweep

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# With neither MODEL nor ARGS, this runs every race.
RACE := $(BIN)/python -m benchmarks.throughput --model
bench: $(INSTALLED)
	$(RACE) "$(MODEL)" $(ARGS)
ifeq ($(origin MODEL)$(ARGS),file)
	$(RACE) HuggingFaceTB/SmolLM2-1.7B-Instruct --bits 4 --workloads single mixed long
	$(RACE) ibm-granite/granite-3.1-1b-a400m-instruct --peers llama.cpp --workloads single mixed
	$(BIN)/python -m benchmarks.embeddings
endif

$(BENCHMARKS): $(INSTALLED)
	$(BIN)/python -m benchmarks.$@ $(ARGS)

$(COMPARISONS): $(INSTALLED)
	$(BIN)/python -m benchmarks.compare $@ $(ARGS)

# This runs from the source tree, with the torch and Triton that $(PYTHON) has. It needs no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu.check $(ARGS)

# If the GPU machine has no network, run this elsewhere and copy .gpu-wheels to it. It needs only pip.
gpu-wheels:
	$(PYTHON) -m benchmarks.gpu.wheels $(ARGS)

# protoc names Python modules after the .proto paths. sed moves them all into nanoserve.protos,
# and into its own descriptor pool.
protos: $(INSTALLED)
	@out=$$(mktemp -d) && trap 'rm -r "$$out"' EXIT && \
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -I protos \
		--python_out="$$out" --grpc_python_out="$$out" \
		--mypy_out=quiet:"$$out" --mypy_grpc_out=quiet:"$$out" \
		$$(find protos -name '*.proto') && \
	for stub in $$(find "$$out" -type f ! -name 'worker_pb2_grpc.*'); do \
		sed -E -e "s/(from |')nanoserve(\.[a-z]+)?\.v1( import|\.[a-z]+_pb2')/\1nanoserve.protos\3/" \
			-e 's/^from google.protobuf import descriptor_pool .*/from nanoserve.protos import POOL/' \
			-e 's/_descriptor_pool\.Default\(\)/POOL/' \
			"$$stub" > "$(STUBS)/$$(basename "$$stub")"; \
	done

install: $(INSTALLED)

$(BIN)/pip:
	@for python in $(PYTHONS); do \
		"$$python" -c '$(IS_SUPPORTED)' 2> /dev/null && exec "$$python" -m venv .venv; \
	done; echo "This needs Python 3.11 to 3.14. Name one: make PYTHON=/path/to/python" >&2; exit 1

# The install is editable, so Python changes apply at once. C++ changes make this rule run again.
$(RUNNABLE): pyproject.toml constraints.txt CMakeLists.txt $(KERNEL_SOURCES) | $(BIN)/pip
	@echo "Setting up .venv and compiling the kernels; the first time takes a few minutes."
	@$(PIP) pip
	@test -z "$(TORCH_INDEX)" || $(PIP) --no-deps --index-url "$(TORCH_INDEX)" torch \
		|| echo "There is no CPU build of torch to be had from $(TORCH_INDEX); taking PyPI's."
	@$(PIP) --editable . --config-settings build-dir=.venv/build
	@touch $@

$(INSTALLED): $(RUNNABLE)
	@echo "Installing the tools for development."
	@$(PIP) --group dev
	@touch $@

MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= Explain in a short paragraph why the sky is blue.
PYTHON ?= $(if $(wildcard .venv/bin/python),.venv/bin/python,python3)
STUBS ?= protos

BIN := .venv/bin
INSTALLED := .venv/installed
BENCHMARKS := efficiency margins latency chaos soak scale relay replicas structured lora long \
	scheduling ranks speculation

.PHONY: run test test-slow lint bench $(BENCHMARKS) protos install gpu-check gpu-wheels

# The prompt goes through the environment, unexpanded, so that quotes and $ in it stay text.
unexport PROMPT
run: export RUN_PROMPT := $(value PROMPT)
run: $(INSTALLED)
	@$(BIN)/nanoserve chat --model "$(MODEL)" --max-tokens 512 -- "$$RUN_PROMPT"

test: $(INSTALLED)
	$(BIN)/pytest

test-slow: $(INSTALLED)
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/pytest -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.throughput --model "$(MODEL)" $(ARGS)

$(BENCHMARKS): $(INSTALLED)
	$(BIN)/python -m benchmarks.$@ $(ARGS)

# Runs from the source tree, with the torch and Triton that $(PYTHON) has, and needs no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu.check $(ARGS)

# For a GPU machine without a network: run this first, and copy .gpu-wheels there. It needs only pip.
gpu-wheels:
	$(PYTHON) -m benchmarks.gpu.wheels $(ARGS)

# protoc names Python modules after the .proto paths; ours all live in nanoserve.protos.
protos: $(INSTALLED)
	@out=$$(mktemp -d) && trap 'rm -r "$$out"' EXIT && \
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -I protos \
		--python_out="$$out" --grpc_python_out="$$out" \
		--mypy_out=quiet:"$$out" --mypy_grpc_out=quiet:"$$out" \
		$$(find protos -name '*.proto') && \
	for stub in $$(find "$$out" -type f ! -name 'worker_pb2_grpc.*'); do \
		sed -E "s/(from |')nanoserve(\.[a-z]+)?\.v1( import|\.[a-z]+_pb2')/\1nanoserve.protos\3/" \
			"$$stub" > "$(STUBS)/$$(basename "$$stub")"; \
	done

install: $(INSTALLED)

# An editable install: Python changes apply at once, and C++ changes come through this rule.
$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(wildcard kernels/cpu/*.cpp kernels/cpu/*.h)
	@echo "Setting up .venv and compiling the kernels; the first time takes a few minutes."
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --constraint constraints.txt pip
	@$(BIN)/pip install --quiet --constraint constraints.txt --group dev --editable . \
		--config-settings build-dir=.venv/build
	@touch $@

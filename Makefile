# `make run` and `make test` set up all they need in .venv. If $(PYTHON) already has the packages of
# requirements/, the environment borrows them, and no network is needed.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
# ON compiles the CUDA kernels without a GPU too, and OFF never does.
CUDA ?= IF_GPU
# ALL compiles the CPU kernels for every instruction set, and not only this processor's.
CPU ?= NATIVE
CMAKE_OPTIONS ?=
PYTEST_OPTIONS ?=

export PATH := $(abspath $(VENV))/bin:$(PATH)
VENV_PYTHON := $(abspath $(VENV))/bin/python
NEED := $(PYTHON) tools/environment.py $(VENV)
CXX_FILES = $(shell find examples include src tests torch -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# Verbose, or pip would hide the compiler's progress.
INSTALL = $(VENV_PYTHON) -m pip install --verbose --disable-pip-version-check --no-index --no-deps \
	--no-build-isolation --editable . --config-settings=build-dir=$(BUILD) \
	$(addprefix --config-settings=cmake.define.,FOLDNORM_CUDA=$(CUDA) \
	FOLDNORM_CPU_KERNELS=$(CPU) $(CMAKE_OPTIONS))
PYTEST = $(VENV_PYTHON) -m pytest --numprocesses auto --maxprocesses 12 --dist loadgroup

.PHONY: run test test-all bench build lint format sanitize clean

run: build
	foldnorm compare examples/tanimoto.py examples/layer_norm.py examples/evo_norm.py

bench: build
	foldnorm bench

build:
	@$(NEED) requirements/build.txt
	@$(INSTALL)
	@foldnorm info

test: TIER = not slow
test-all: CPU = ALL
test test-all: CMAKE_OPTIONS += FOLDNORM_TESTS=ON
test test-all: build
	@$(NEED) requirements/test.txt
	ctest --test-dir $(BUILD) --output-on-failure --parallel $$(nproc)
	$(PYTEST) -m "$(TIER)" $(PYTEST_OPTIONS)

# Without the caching allocator every tensor is an allocation of its own, with exact bounds.
sanitize: build
	@$(NEED) requirements/test.txt
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			--kernel-name kns=foldnorm $(VENV_PYTHON) -m pytest tests/*/test_cuda_variants.py \
			$(PYTEST_OPTIONS) || exit 1; \
	done

lint: CMAKE_OPTIONS += FOLDNORM_TESTS=ON
lint: build
	@$(NEED) requirements/test.txt requirements/lint.txt
	ruff check .
	ruff format --check .
	mypy
	@clang-format --dry-run --Werror $(CXX_FILES)
	$(VENV_PYTHON) tools/tidy.py $(BUILD)

format:
	@$(NEED) requirements/lint.txt
	ruff format .
	ruff check --fix .
	@clang-format -i $(CXX_FILES)

clean:
	rm -rf $(BUILD)

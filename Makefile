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
WHEEL_OPTIONS ?=
OPTIONAL ?= requirements/optional.txt

# Borrowed packages have their commands beside $(PYTHON).
BORROWED_BIN := $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))')
export PATH := $(abspath $(VENV))/bin:$(BORROWED_BIN):$(PATH)
VENV_PYTHON := $(abspath $(VENV))/bin/python
PIP_INSTALL := $(VENV_PYTHON) -m pip install --disable-pip-version-check
TRY_TO_INSTALL := $(PIP_INSTALL) --retries 0 --timeout 10
HAS_TORCH := -c 'import importlib.util as u; exit(not u.find_spec("torch").origin)' 2>/dev/null
CXX_FILES = $(shell find examples include src tests torch -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# Verbose, or pip would hide the compiler's progress.
INSTALL = $(PIP_INSTALL) --verbose --no-index --no-deps --no-build-isolation \
	--editable . --config-settings=build-dir=$(BUILD) \
	$(addprefix --config-settings=cmake.define.,FOLDNORM_CUDA=$(CUDA) \
	FOLDNORM_CPU_KERNELS=$(CPU) $(CMAKE_OPTIONS))
PYTEST = $(VENV_PYTHON) -m pytest --numprocesses auto --maxprocesses 12 --dist loadgroup

.PHONY: run test test-all bench build wheel test-packages lint format sanitize clean

run: build
	foldnorm compare examples/tanimoto.py examples/layer_norm.py examples/evo_norm.py

bench: build
	foldnorm bench

# It borrows by a .pth file, since --system-site-packages skips a Python that is itself in a venv.
$(VENV)/ready:
	$(PYTHON) -m venv --without-pip $(VENV)
	@if $(PYTHON) $(HAS_TORCH); then \
		$(PYTHON) -c 'import sys; [print(f"import site; site.addsitedir({path!r})") \
			for path in sys.path if path.endswith("-packages")]' \
			> "$$($(VENV_PYTHON) -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"; \
	fi
	@$(VENV_PYTHON) -m pip --version 2>/dev/null || $(VENV_PYTHON) -m ensurepip
	@$(VENV_PYTHON) $(HAS_TORCH) || $(PIP_INSTALL) --requirement requirements/tested-torch.txt
	@touch $@

build: $(VENV)/ready
	@$(PIP_INSTALL) --quiet --requirement requirements/build.txt
	@$(TRY_TO_INSTALL) --requirement requirements/readers.txt >/dev/null 2>&1 \
		|| echo "Going on without requirements/readers.txt, so FPS and SMILES files cannot be read."
	@$(INSTALL)
	@foldnorm info

wheel: $(VENV)/ready
	@$(PIP_INSTALL) --quiet --requirement requirements/build.txt --requirement requirements/wheel.txt
	$(VENV_PYTHON) tools/build_wheel.py $(BUILD)/wheel $(if $(filter OFF,$(CUDA)),--cpu) $(WHEEL_OPTIONS)

# PyTorch is named, or pip would replace it with the one that the latest torchvision asks for.
test-packages: $(VENV)/ready
	@$(PIP_INSTALL) --quiet --requirement requirements/test.txt
	@torch=$$($(VENV_PYTHON) -m pip list --format=freeze 2>/dev/null | grep '^torch=='); \
	grep -v '^#' $(OPTIONAL) | while read -r each; do \
		$(TRY_TO_INSTALL) $$each "$$torch" >/dev/null 2>&1 \
			|| echo "Going on without $$each, which could not be installed."; \
	done

test: TIER = not slow
test-all: CPU = ALL
test test-all: CMAKE_OPTIONS += FOLDNORM_TESTS=ON
test test-all: build test-packages
	ctest --test-dir $(BUILD) --output-on-failure --parallel $$(nproc)
	$(PYTEST) -m "$(TIER)" $(PYTEST_OPTIONS)

# Without the caching allocator every tensor is an allocation of its own, with exact bounds.
sanitize: build test-packages
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			--kernel-name kns=foldnorm $(VENV_PYTHON) -m pytest tests/*/test_cuda_variants.py \
			$(PYTEST_OPTIONS) || exit 1; \
	done

lint: CMAKE_OPTIONS += FOLDNORM_TESTS=ON
lint: build test-packages
	@$(PIP_INSTALL) --quiet --requirement requirements/lint.txt
	ruff check .
	ruff format --check .
	mypy
	@clang-format --dry-run --Werror $(CXX_FILES)
	$(VENV_PYTHON) tools/tidy.py $(BUILD)

format: $(VENV)/ready
	@$(PIP_INSTALL) --quiet --requirement requirements/lint.txt
	ruff format .
	ruff check --fix .
	@clang-format -i $(CXX_FILES)

clean:
	rm -rf $(BUILD)

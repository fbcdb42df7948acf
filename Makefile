# Every target makes its own virtual environment, so a fresh clone needs only Python and a compiler.
PYTHON ?= python3
VENV ?= .venv
# Further requirements for the environment, such as "torch==2.13.0".
WITH ?=
# Arguments for the demo or for pytest.
ARGS ?=
BIN := $(VENV)/bin
# A process for each core. They share the cores, so idle threads must not spin.
PYTEST = OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
NATIVE_SOURCES = find benchmarks mylib tests \( -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \)

.PHONY: demo quick test end-to-end lint format
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-examples
	$(BIN)/python examples/demo.py $(ARGS)

quick: $(VENV)/.has-test
	$(BIN)/python -m mylib build
	$(PYTEST) --quick $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/python -m mylib build
	$(PYTEST) $(ARGS)

end-to-end: $(VENV)/.has-test
	$(BIN)/python -m mylib build
	$(PYTEST) -m end_to_end $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python scripts/private_names.py
	$(NATIVE_SOURCES) -exec $(BIN)/clang-format --dry-run --Werror {} +

format: $(VENV)/.has-lint
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(NATIVE_SOURCES) -exec $(BIN)/clang-format -i {} +

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(WITH)
	touch $@

# The whole suite on each supported torch, each in an environment of its own.
TORCH_VERSIONS ?= 2.10 2.11 2.12 2.13 2.14
.PHONY: matrix
matrix:
	@failed=; for version in $(TORCH_VERSIONS); do \
	  $(MAKE) test VENV=.venv-torch$$version WITH="'torch==$$version.*'" || failed="$$failed $$version"; \
	done; [ -z "$$failed" ] || { echo "failed on torch$$failed"; exit 1; }

# The kernels as the `compiler` extra builds them, with no other compiler in sight.
.PHONY: zig windows macos
zig: export MYLIB_CACHE_DIR = $(CURDIR)/build/zig-cache
zig: $(VENV)/.has-test $(VENV)/.has-compiler
	env -u CXX PATH=/nonexistent $(BIN)/python -m mylib build
	$(BIN)/python -m mylib check
	$(BIN)/python -m pytest -q tests/platforms/jobs.py

windows: $(VENV)/.has-compiler
	PYTHON=$(abspath $(BIN))/python scripts/windows.sh build/wine $(ARGS)

macos: $(VENV)/.has-compiler
	MYLIB_BACKEND=reference $(BIN)/python scripts/link_for_macos.py

PYTHON ?= python3
TEST_WORKERS ?= 2
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# A test file stays in one process, so that its tests share their module-scoped fixtures.
PYTEST := $(BIN)/python -m pytest --numprocesses $(TEST_WORKERS) --dist loadfile
CPU_TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
GPU_CHECK := import torch; torch.nn.Conv2d(8, 8, 3).cuda()(torch.ones(1, 8, 32, 32).cuda()).sum().item()

.PHONY: run test test-all test-gpu lint bench install install-dev node

run: install
	$(BIN)/python tune_ablation.py laptop

test: install-dev
	$(PYTEST) --ignore tests/integration

test-all: test
	$(PYTEST) tests/integration

test-gpu: install-dev
	$(BIN)/python -m pytest -m gpu

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install-dev
	$(BIN)/python -m benchmarks.table

install: .venv/installed
install-dev: .venv/installed-dev

# For a cluster node. Without a GPU, it gets PyTorch's CPU build, which saves gigabytes; if that fails, the default.
# With one, it runs a convolution, so that a broken driver fails the setup and not every trial.
# It then activates this environment and sets the studies directory in later shells, including Ray's.
node: | $(BIN)/pip
	-command -v nvidia-smi >/dev/null || $(PIP) --no-deps --index-url $(CPU_TORCH_INDEX) torch
	$(MAKE) install
	! command -v nvidia-smi >/dev/null || env -u LD_LIBRARY_PATH $(BIN)/python -c '$(GPU_CHECK)'
	@printf '%s\n' '. "$(CURDIR)/$(BIN)/activate"' 'export RAYSTEREO_STUDIES="$(STUDIES)" RAY_USAGE_STATS_ENABLED=0' > .venv/node
	@grep -qsF "$(CURDIR)/.venv/node" ~/.bashrc || printf '\n%s\n' '[ ! -f "$(CURDIR)/.venv/node" ] || . "$(CURDIR)/.venv/node"' >> ~/.bashrc

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("raystereo needs Python 3.11 or newer: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	@touch $@ .venv/installed

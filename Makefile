# Each target works alone on a fresh clone: it first makes .venv from the pinned versions.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: example test test-slow lint docs bench learning cuda faults

example: .venv/.base
	$(BIN)/python examples/example_1.py

test: .venv/.dev
	$(BIN)/python -m pytest -n 2

test-slow: .venv/.dev
	$(INSTALL) envpool
	$(BIN)/python -m pytest -m slow -n 2

faults: .venv/.dev
	$(BIN)/python -m tests.faults

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/python docs/write_settings.py
	$(BIN)/mkdocs build

bench: .venv/.bench
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/off_policy_speed.py
	$(BIN)/python benchmarks/own_speed.py
	$(BIN)/python benchmarks/inference.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/replay_memory.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python -m tests.offline $(BIN)/python benchmarks/ray_scaling.py

learning: .venv/.bench
	$(BIN)/python benchmarks/defaults.py
	$(BIN)/python benchmarks/learning.py
	$(BIN)/python benchmarks/cloning.py
	$(BIN)/python benchmarks/games.py
	$(BIN)/python benchmarks/any_size.py

cuda: .venv/.dev
	$(BIN)/python benchmarks/gpu_check.py --out runs/gpu-check

# The .pth file lets `import rlkit` work from the folder above a clone that is itself named rlkit.
.venv/.base: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	pwd > "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/rlkit_clone.pth"
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) --editable ".[dev]"
	touch $@

.venv/.bench: .venv/.base
	$(INSTALL) --editable ".[bench]"
	touch $@

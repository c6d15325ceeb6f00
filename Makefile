PYTHON ?= python3
BIN := $(if $(filter Windows_NT,$(OS)),.venv/Scripts,.venv/bin)

.PHONY: demo install test test-long lint bench check-gpu check-slurm drill

demo: install
	$(BIN)/accelerate launch train_distill.py

install: .venv/installed

# One thread for each worker: the tests that start real processes would otherwise fight over the cores.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

test-long: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 -m long

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks

check-gpu: .venv/installed
	$(BIN)/python -m benchmarks.check_gpu

# A preemption would hit every job, so those checks run alone.
check-slurm: .venv/installed-dev
	tests/slurm/private-slurm $(BIN)/pytest tests/slurm/check_template.py -k 'not preemption' -n 3
	tests/slurm/private-slurm $(BIN)/pytest tests/slurm/check_template.py -k preemption

drill: .venv/installed
	$(BIN)/python -m benchmarks.drill

.venv/installed: requirements.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv --upgrade-deps .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv/installed-dev: pyproject.toml .venv/installed
	$(BIN)/pip install -e '.[dev]'
	touch $@

.venv/installed-bench: pyproject.toml .venv/installed
	$(BIN)/pip install -e '.[bench]'
	touch $@

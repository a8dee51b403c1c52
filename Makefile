PYTHON ?= python3
BIN := .venv/bin
# The tests that start no notebook.
QUICK := breakdown budgets cuda_worker explain limits loop measuring pages parameters patches planning recordings rules run_analysis setup statistics switches variants

.PHONY: reports check lint test lab setup trainers test-slow test-browser test-mutations test-offline test-slurm test-environments

reports: setup
	$(BIN)/slowbook run $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

check: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(QUICK:%=tests/*/test_%.py) $(ARGS)

test: lint trainers
	$(BIN)/python -m compileall -q lib addons
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-slow: trainers
	$(BIN)/python -m compileall -q lib addons
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow $(ARGS)

trainers: setup
	$(BIN)/python -m pip install --quiet lightning transformers accelerate torchdata

lab: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter lab $(ARGS)

test-browser: setup
	$(BIN)/python -m pip install --quiet playwright
	$(BIN)/pytest -m browser $(ARGS)

test-mutations: setup
	$(BIN)/pytest -m mutation $(ARGS)

test-offline: setup
	$(BIN)/pytest -m offline $(ARGS)

test-environments: setup
	$(BIN)/pytest -m environments $(ARGS)

test-slurm: setup
	$(BIN)/python scripts/local_slurm.py $(BIN)/pytest -m slurm $(ARGS)

# Returns at once when .venv is complete and up to date.
setup:
	@$(PYTHON) scripts/setup_env.py

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
NEWEST ?= .venv-newest
LIBRARY_TESTS ?= tests/internals tests/tuning tests/trainers tests/checkpointing \
	$(wildcard tests/engines/test_mobius*.py) tests/engines/test_workarounds.py tests/jobs/test_checkpoint.py

.PHONY: setup run figures docs refit quick test test-newest lint

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml envs/constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "shardbench needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint envs/constraints.txt --editable '.[dev]'
	@# Its writer needs none of its dependencies, and one of them warns at every import of torch.
	$(BIN)/python -m pip install --quiet --constraint envs/constraints.txt --no-deps nvidia-resiliency-ext \
		|| echo "nvidia-resiliency-ext has no wheel for this machine, so the writer nvrx is unsupported"
	touch $@

run: setup
	$(BIN)/python -m snakemake --cores all

figures: setup
	$(BIN)/shardbench report results/reference
	cp results/reference/shape-q/figures/shape-q-throughput.png docs/throughput.png

docs: setup
	$(BIN)/python scripts/settings_reference.py
	$(BIN)/python scripts/experiment_schema.py

refit: setup
	$(BIN)/python scripts/refit.py
	PYTHONPATH=tests $(BIN)/python tests/advice/test_pinned_predictions.py

quick: setup
	$(BIN)/python -m pytest --numprocesses 2 -m 'not ranks'

# One worker more than cores, since the tests on Slurm mostly wait.
test: setup
	$(BIN)/python -m pytest --numprocesses 3

# The libraries, and DeepSpeed's writers, in an environment of their own that nothing pins.
test-newest:
	test -x $(NEWEST)/bin/pip || $(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install --quiet --upgrade torch deepspeed transformers --editable '.[dev]'
	$(NEWEST)/bin/python -m pip list | grep -E '^(torch|deepspeed|transformers) '
	$(NEWEST)/bin/python -m pytest --numprocesses 2 $(LIBRARY_TESTS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow
	$(BIN)/snakemake --lint

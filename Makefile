PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench

demo: .venv/has-examples
	$(BIN)/python examples/demo.py

# The tests start hundreds of processes, which must not each compile hardy.
test: .venv/has-dev
	$(BIN)/python -m compileall -q src tests/harness
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-dev
	for name in overhead checkpoints status restart chaos fault_matrix soak; do $(BIN)/python benchmarks/$$name.py || failed=1; done; \
	test -z "$$failed"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-examples: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[examples]'
	touch $@

# pip compiles on one core, and all that the tests never import. Some files are for a newer Python.
# Hydra holds omegaconf at 2.3, so the config tests find 2.4 in a folder of its own.
.venv/has-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --no-compile --editable '.[dev]'
	$(BIN)/python -m compileall -qq -j0 -x '/tests/|/transformers/models/(?!auto|gpt2/)\w+/' .venv/lib || true
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/omegaconf-2.4 'omegaconf==2.4.*'
	touch $@ .venv/has-examples

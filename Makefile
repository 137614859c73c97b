PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

OLDEST := .venv/oldest
OLDEST_TESTS := tests/loop tests/state tests/data tests/distributed tests/launch tests/prediction/test_columns.py \
	tests/faults/test_resume.py tests/faults/test_data.py \
	tests/recovery/test_standby.py::test_a_standby_waits_before_what_only_a_real_rank_can_do \
	tests/compatibility/test_stored_runs.py tests/compatibility/test_versions.py \
	tests/test_examples.py::test_the_demo_is_killed_resumes_and_ends_identical

.PHONY: demo test test-oldest gpu-check lint bench

demo: .venv/has-examples
	$(BIN)/python examples/demo.py

# The tests start hundreds of processes, which must not each compile hardy and their test's module.
# Many wait for a timeout, so three workers keep two cores busy.
test: .venv/has-dev
	$(BIN)/python -m compileall -q src tests
	$(BIN)/pytest --numprocesses 3 --dist loadgroup $(ARGS)

# On torch 2.6 and Python 3.10. Runs also pass back and forth between that and the torch in .venv.
test-oldest: .venv/has-oldest .venv/has-dev
	$(OLDEST)/bin/python -m compileall -q src tests/harness
	HARDY_OTHER_PYTHONS=$(abspath $(BIN)/python) $(OLDEST)/bin/pytest --numprocesses 3 --dist loadgroup $(OLDEST_TESTS) $(ARGS)

gpu-check:
	$(PYTHON) tests/gpu/check.py $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-dev .venv/has-torchft
	for name in overhead buffers bad_samples checkpoints sharded prediction manual many_shards status history restart recovery snapshots chaos fault_matrix soak; do $(BIN)/python benchmarks/$$name.py || failed=1; done; \
	test -z "$$failed"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-examples: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[examples]'
	touch $@

# A peer in the benchmarks. It needs an older opentelemetry than .venv has, so it gets a folder of its own.
.venv/has-torchft: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-warn-conflicts --upgrade --target .venv/torchft opentelemetry-sdk==1.39.1 opentelemetry-exporter-otlp-proto-http==1.39.1
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/torchft torchft==0.2.0
	touch $@

.venv/has-oldest: pyproject.toml | $(BIN)/pip
	micromamba create --quiet --yes --prefix $(abspath $(OLDEST)) --channel conda-forge python=3.10 'pytorch=2.6.0=cpu_generic*' pip
	$(OLDEST)/bin/python -m pip install --quiet --editable '.[examples,gpu-check]' hypothesis torchdata
	$(OLDEST)/bin/python -c 'import torch; assert torch.__version__.startswith("2.6."), "Installing hardy has replaced torch."'
	touch $@

# pip compiles on one core, and all that the tests never import. Some files are for a newer Python.
# Hydra holds omegaconf at 2.3, so the config tests find 2.4 in a folder of its own.
.venv/has-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --no-compile --editable '.[dev]'
	$(BIN)/python -m compileall -qq -j0 -x '/tests/|/transformers/models/(?!auto|gpt2/)\w+/' .venv/lib || true
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/omegaconf-2.4 'omegaconf==2.4.*'
	touch $@ .venv/has-examples

"""Other versions of torch. HARDY_OTHER_PYTHONS names interpreters that have one, separated by colons."""

import ast
import json
import os
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import hardy
from hardy import compat

OTHERS = list(filter(None, os.environ.get("HARDY_OTHER_PYTHONS", "").split(":")))
SOURCE = Path(hardy.__file__).parent


def train(python, folder, *stop):
    command = [python, Path(__file__).with_name("across_versions.py"), folder, *stop]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "configured differently" not in done.stderr, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr  # Some versions of gloo print too.


@pytest.mark.parametrize("other", OTHERS)
def test_a_run_passes_to_another_torch_and_back(tmp_path, other):
    """`make test-oldest` gives it another."""
    whole, _ = train(sys.executable, tmp_path / "whole")
    train(sys.executable, tmp_path / "passed", "3")
    _, there = train(other, tmp_path / "passed", "7")
    passed, back = train(sys.executable, tmp_path / "passed")
    assert there.count("at step 4, on 1") == back.count("at step 8, on 1") == len(whole)
    for recipe, weights in whole.items():  # Not bit for bit: the versions' kernels may round differently.
        assert passed[recipe] == pytest.approx(weights, rel=1e-4, abs=1e-5) and weights[0] == 12


def test_installing_accepts_any_torch_and_start_up_names_the_oldest(job):
    def pretend():
        compat.VERSION = (2, 5)

    assert [need for need in requires("hardy") if need.startswith("torch") and "extra" not in need] == [
        "torch"
    ]
    outcome = job.attempt(before=pretend)
    assert (outcome.code, "hardy needs torch 2.6 or later" in outcome.log, job.status) == (2, True, {})


def test_this_torch_counts_collectives_as_hardy_asks_for_them(job):
    """On a GPU, that tells a missing collective from a hung kernel."""

    def count_one(trainer):
        trainer.fit()
        before = compat.collectives_launched(dist.group.WORLD, trainer.device)
        dist.all_reduce(torch.ones(1))
        return compat.collectives_launched(dist.group.WORLD, trainer.device) - before

    assert job.run(2, action=count_one, trainer__max_steps=1).returned == [1, 1]


def private_names(node):
    """Those reached from the modules `torch`, `dist` and `nn`. An object's own cannot be told by its name."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        paths = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
    else:
        paths = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
    for root, *rest in (path.split(".") for path in paths if "(" not in path):
        if root in ("torch", "dist", "nn") and any(n.startswith("_") and not n.endswith("__") for n in rest):
            yield ".".join([root, *rest])


def test_torchs_private_names_stay_in_one_module():
    users = {
        str(file.relative_to(SOURCE))
        for file in SOURCE.rglob("*.py")
        if any(any(private_names(node)) for node in ast.walk(ast.parse(file.read_bytes())))
    }
    assert users == {"compat.py"}

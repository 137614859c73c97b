"""The two scripts of docs/porting.md, as printed."""

import re
import runpy
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/porting.md"
PLAIN, PORT = re.findall(r"```py\n(.*?)```", PAGE.read_text(), re.DOTALL)


@pytest.mark.parametrize("script", [PLAIN, PORT], ids=["plain", "port"])
def test_the_script_learns_on_two_ranks(jobs, preload, script):
    preload("sklearn.datasets", "torch.distributed.optim")
    job = jobs(dict)
    (job.folder / "train.py").write_text(script)
    outcome = job.attempt(2, action=lambda _: bool(runpy.run_path("train.py", run_name="__main__")))
    assert outcome.code == 0, outcome.log
    (accuracy,) = re.findall(r"^accuracy (.*)", outcome.log, re.MULTILINE)
    assert float(accuracy) > 0.88

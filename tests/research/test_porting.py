"""The two scripts of docs/porting.md, as printed."""

import re
import runpy
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/porting.md"
PLAIN, PORT = re.findall(r"```py\n(.*?)```", PAGE.read_text(), re.DOTALL)


def run_script(_):
    # Its globals last until exit, as a script's do. Freeing DDP just after a backward can deadlock: gloo's
    # destructor then holds the GIL, and joins a thread that needs it.
    vars(sys.modules["__main__"]).update(runpy.run_path("train.py", run_name="__main__"))


@pytest.mark.parametrize("script", [PLAIN, PORT], ids=["plain", "port"])
def test_the_script_learns_on_two_ranks(jobs, preload, script):
    preload("sklearn.datasets", "torch.distributed.optim")
    job = jobs(dict)
    (job.folder / "train.py").write_text(script)
    outcome = job.attempt(2, action=run_script)
    assert outcome.code == 0, outcome.log
    (accuracy,) = re.findall(r"^accuracy (.*)", outcome.log, re.MULTILINE)
    assert float(accuracy) > 0.88

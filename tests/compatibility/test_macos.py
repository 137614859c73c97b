"""macOS, simulated on Linux: what it lacks is taken away from a real process."""

import errno
import json
import mmap
import multiprocessing
import os
import runpy
import socket
import sys
import time
from importlib import import_module

import pytest
from harness import hang, kill

from hardy.cli import main

LINUX_ONLY = {
    os: ("pipe2", "sched_getaffinity", "sched_setaffinity", "posix_fadvise", "fdatasync", "O_DIRECT"),
    time: ("CLOCK_BOOTTIME",),
    socket: ("TCP_USER_TIMEOUT",),
    mmap: ("MADV_DONTFORK", "MADV_HUGEPAGE"),
}


def refuse_linux(event, args):
    if event == "ctypes.dlsym" and args[1] == "prctl":
        raise AttributeError("dlsym(RTLD_DEFAULT, prctl): symbol not found")
    # psutil has other ways on a real Mac.
    is_psutil = event in ("open", "os.listdir") and "psutil" in sys._getframe(1).f_code.co_filename
    if event in ("open", "os.listdir") and str(args[0]).startswith(("/proc", "/sys")) and not is_psutil:
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", args[0])


def as_macos():
    for module, names in LINUX_ONLY.items():
        for name in names:
            delattr(module, name)
    sys.addaudithook(refuse_linux)
    sys.platform = "darwin"
    multiprocessing.set_start_method("spawn", force=True)


def command(job, *words):
    """Its exit code and what it printed."""

    def run(_):
        if words[0] == "report":
            sys.platform = "linux"  # Or matplotlib would ask macOS for its fonts.
            import_module("matplotlib.font_manager")
            sys.platform = "darwin"
        sys.exit(main(list(words)))

    before = len(job.log)
    outcome = job.attempt(before=as_macos, action=run, env={"PYTHONHASHSEED": "0"})
    return outcome.code, outcome.log[before:]


def test_one_process_trains_and_resumes_at_once_and_its_status_is_true(job, undisturbed):
    job.attempt(faults=[kill(step=30)], before=as_macos)
    assert "is gone" in command(job, "status", job.run_dir)[1]
    outcome = job.run(before=as_macos, num_workers=1)
    assert outcome.state == undisturbed(1)
    assert "Watching for up to" not in outcome.log


def test_a_second_job_is_refused_while_the_first_lives(job):
    job.start(faults=[hang(step=2)], before=as_macos)
    job.wait_until(lambda: not job.plan.unfired())
    second = job.attempt(before=as_macos)
    assert (second.code, "is in use" in second.log, "Watching for up to" in second.log) == (1, True, False)


SCRIPT = """
import torch, hardy
class Script(hardy.Trainer):
    def configure_model(self): return torch.nn.Linear(2, 1)
    def configure_optimizers(self): return torch.optim.SGD(self.model.parameters())
    def train_dataloader(self): return torch.utils.data.DataLoader(torch.ones(8, 2), 2)
    def training_step(self, batch): return self.model(batch).sum()
Script({"trainer": {"run_dir": "run", "max_steps": 3}}).fit()
"""


def test_the_commands_that_read_a_run_work(jobs):
    job = jobs(dict)
    (job.folder / "train.py").write_text(SCRIPT)
    assert job.attempt(before=as_macos, action=lambda _: runpy.run_path("train.py") and None).code == 0, (
        job.log
    )
    code, status = command(job, "status", "run", "--json")
    assert (code, json.loads(status)["state"]) == (0, "finished")
    for words in ("events run", "verify run", "export run -o w.pt", "report run -o r.html", "stop run"):
        assert command(job, *words.split())[0] == 0, job.log
    assert (job.folder / "w.pt").exists() and (job.folder / "r.html").exists()
    code, told = command(job, "replay", "run", "--step=1", "--", "train.py")
    assert (code, "Nothing fails" in told) == (0, True), told


@pytest.mark.parametrize("name", ["run", "drill"])
def test_what_needs_linux_says_so_in_one_line(jobs, name):
    code, told = command(jobs(dict), name, __file__)
    assert (code, told.count("\n"), f"'hardy {name}' needs Linux" in told) == (2, 1, True)

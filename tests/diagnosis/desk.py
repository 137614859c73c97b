"""A folder in which scripts and hardy's commands run, in processes forked from the harness's warm server."""

import io
import json
import os
import runpy
import shutil
import sys
from functools import partial
from pathlib import Path

from harness import Job

from hardy.cli import main

HERE = Path(__file__).parent


def run_script(cwd, argv):
    os.chdir(cwd)
    sys.argv = list(argv)
    runpy.run_path(argv[0], run_name="__main__")
    sys.exit(0)


def run_command(cwd, argv, typed):
    os.chdir(cwd)
    sys.stdin = io.StringIO(typed)
    sys.exit(main(argv))


def contents(folder):
    """Every byte, and when each file and folder last changed."""
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


class Desk:
    def __init__(self, folder):
        self.folder, self.run, self._jobs = folder, folder / "run", []
        shutil.copy(HERE / "flawed.py", folder)

    def _start(self, ranks, work):
        self._jobs.append(job := Job(self.folder / f"job{len(self._jobs)}"))
        outcome = job.attempt(
            ranks, before=work, env={"SEEN": str(job.folder / "seen"), "PYTHONHASHSEED": "0"}
        )
        lines = (job.folder / "seen").read_text().splitlines() if (job.folder / "seen").exists() else []
        outcome.seen = [json.loads(line) for line in lines]
        return outcome

    def train(self, *args, ranks=1, expect=0):
        defaults = ["trainer.run_dir=run", "trainer.max_epochs=1", "trainer.faults.max_skipped_fraction=0.9"]
        defaults += ["trainer.accelerator=cpu", "trainer.faults.retries=0"]
        outcome = self._start(ranks, partial(run_script, self.folder, ["flawed.py", *defaults, *args]))
        assert outcome.code == expect, outcome.log
        return outcome

    def hardy(self, *args, expect, typed="", cwd=None):
        outcome = self._start(1, partial(run_command, cwd or self.folder, list(map(str, args)), typed))
        assert outcome.code == expect, outcome.log
        return outcome

    def replay(self, *args, expect=1, typed=""):
        """From another folder. Whatever it is asked, it must change nothing and stop at fit()."""
        (self.folder / "published").unlink(missing_ok=True)
        before = contents(self.run)
        cwd = self.folder if "--" in args else self.folder.parent
        outcome = self.hardy("replay", self.run, *args, expect=expect, typed=typed, cwd=cwd)
        assert contents(self.run) == before
        assert not (self.folder / "published").exists()
        return outcome

    def close(self):
        for job in self._jobs:
            job.close()

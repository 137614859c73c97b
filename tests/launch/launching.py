"""Starting real launchers from tests, and seeing to it that none of their processes stays behind."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

HERE = Path(__file__).parent


def until(condition, what=lambda: "", seconds=150):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited in vain.\n{what()}"
        time.sleep(0.02)
    return value


class WarmStarter:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, HERE / "warm.py"], text=True, **pipes)

    def ask(self, request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.kill()
        self._process.communicate()


class Launch:
    def __init__(self, pid, poll, log):
        self.pid, self._poll, self._log = pid, poll, log
        self._exit_code = None

    @property
    def output(self):
        return self._log.read_text()

    @property
    def exit_code(self):
        if self._exit_code is None:
            self._exit_code = self._poll()
        return self._exit_code

    def expect(self, exit_code):
        until(lambda: self.exit_code is not None, lambda: self.output)
        assert self.exit_code == exit_code, self.output
        return self

    def signal(self, number):
        """To the whole process group, as a terminal or Grid Engine does."""
        os.killpg(self.pid, number)


class Site:
    """A folder in which scripts run. Every process that starts from it carries its mark."""

    def __init__(self, folder, starter):
        self.folder, self._starter = folder, starter
        folder.mkdir(parents=True, exist_ok=True)
        self.temp = Path(tempfile.mkdtemp(prefix="site-"))  # Short, because sockets are made in it.
        self._mark = uuid.uuid4().hex
        self._launches = []
        inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONHASHSEED", "OMP_NUM_THREADS")}
        self.env = inherited | {
            "TEST_SITE": self._mark,
            "TMPDIR": str(self.temp),
            "PYTHONPATH": str(HERE),
            "HARDY_PRELOAD": "",
        }

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))

    def script(self, body):
        self.write("train.py", "import sys\nfrom standin import *\n" + textwrap.dedent(body))

    def tell(self, word):
        (self.folder / word).touch()

    def start(self, *args, env=None, host=None, nohup=False, log=None):
        """`hardy run`, on the test host whose first process is `host`."""
        request = {"args": list(map(str, args)), "env": self.env | (env or {}), "host": host, "nohup": nohup}
        log = log or self._new_log()
        pid = self._starter.ask(request | {"cwd": str(self.folder), "output": str(log)})
        self._launches.append(Launch(pid, lambda: self._starter.ask(pid), log))
        return self._launches[-1]

    def start_python(self, *args, env=None, on=()):
        log = self._new_log()
        with log.open("a") as output:
            process = subprocess.Popen(
                [*on, sys.executable, *map(str, args)],
                cwd=self.folder,
                env=self.env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._launches.append(Launch(process.pid, process.poll, log))
        return self._launches[-1]

    def notes(self, kind, **wanted):
        file = self.folder / "notes.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [note for note in map(json.loads, lines) if (wanted | {"kind": kind}).items() <= note.items()]

    def await_notes(self, count, kind, **wanted):
        self.until(lambda: len(self.notes(kind, **wanted)) >= count)
        return sorted(self.notes(kind, **wanted), key=lambda note: (note["attempt"], note["rank"]))

    def until(self, condition):
        return until(condition, lambda: "\n-----\n".join(launch.output for launch in self._launches))

    def processes(self):
        # A launcher that was forked warm shows the environment of its parent.
        pids = {launch.pid for launch in self._launches if launch.exit_code is None}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_SITE") == self._mark:
                    pids.add(process.pid)
        return pids

    def assert_nothing_is_left(self):
        self.until(lambda: not self.processes())
        assert not list(self.temp.glob("hardy-run-*"))

    def close(self):
        for pid in self.processes():
            with suppress(psutil.Error):
                psutil.Process(pid).kill()
        shutil.rmtree(self.temp, ignore_errors=True)

    def _new_log(self):
        (log := self.folder / f"launch{len(self._launches)}.log").touch()
        return log

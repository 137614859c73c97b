"""Watching job.py from outside, and harming it where it holds."""

import json
import os
import shutil
from pathlib import Path

from checkpoint.tools import require

from hardy.launch.protocol import ReportDir
from hardy.rundir.events import read_event_rows
from hardy.rundir.storage import open_folder
from hardy.snapshot.format import Part
from hardy.snapshot.slot import Slot


class Watched:
    def __init__(self, site, options):
        self.site, self.launches = site, []
        self.env = {"JOB": json.dumps(options)}
        site.env.pop("HARDY_PRELOAD", None)
        shutil.copy(Path(__file__).with_name("job.py"), site.folder / "train.py")

    def start(self, *flags, host=None, env=None):
        self.launches.append(self.site.start(*flags, "train.py", env=self.env | (env or {}), host=host))
        return self

    def start_under(self, prefix, *flags):
        command = "-m", "hardy", "run", *flags, "train.py"
        self.launches.append(self.site.start_python(*command, env=self.env, on=prefix))
        return self

    @property
    def output(self):
        return "".join(launch.output for launch in self.launches)

    def await_output(self, text, count=1):
        self.site.until(lambda: self.output.count(text) >= count)

    def held(self, step, ranks=2):
        """The ranks' process ids, once all of them hold in that step."""
        return [note["pid"] for note in self.site.await_notes(ranks, "holding", step=step)[-ranks:]]

    def release(self, step):
        self.site.tell(f"go-{step}")

    def kill(self, step, rank, ranks=2):
        """Kill a rank where it holds. The next attempt does not hold there."""
        self.held(step, ranks)
        self.site.tell(f"passed-{step}")
        self.site.tell(f"kill-{step}-{rank}")  # On a test host, it has another process id than here.

    def finish(self):
        """The final weights."""
        for launch in self.launches:
            launch.expect(0)
        self.site.assert_nothing_is_left()
        assert "Traceback" not in self.output, self.output
        [weights] = {note["weights"] for note in self.site.notes("end")}
        return weights

    def events(self, kind):
        return [row for row in read_event_rows(open_folder(self.site.folder / "run")) if row["kind"] == kind]

    def starts(self):
        """Each attempt's first step, and whether it came from a snapshot."""
        return [(start["step"], bool(start["snapshot"])) for start in self.events("start")]

    def saves(self, why):
        return [save["step"] for save in self.events("checkpoint") if save["why"] == why]

    def slot_files(self):
        [folder] = self.site.temp.glob("hardy-run-*/attempt*")
        return ReportDir(folder).read_slots()

    def newest_slot(self, rank):
        files = self.slot_files().by_rank[rank]
        return max(files, key=lambda own: Part.read(Slot(own)).info.name)


def flip_a_bit(file, offset):
    with open(file.path, "r+b", buffering=0) as memory:
        os.pwrite(memory.fileno(), bytes([os.pread(memory.fileno(), 1, offset)[0] ^ 1]), offset)


class Cgroup:
    """Stands in for the cgroup's files, in a mount namespace of the job's own. The kernel enforces nothing."""

    def __init__(self, folder):
        require(os.geteuid() == 0 and shutil.which("unshare"), "A mount namespace needs root and unshare.")
        self._groups = []
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                self._groups.append(folder / controllers / path.lstrip("/"))
                self._groups[-1].mkdir(parents=True, exist_ok=True)
        mount = 'mount --bind "$0" /sys/fs/cgroup && exec "$@"'
        self.prefix = ["unshare", "--mount", "sh", "-c", mount, folder]
        self._write("", "memory.stat")
        self.count_oom_kills(0)

    def leave_free(self, size):
        self._write(size, "memory.max", "memory.limit_in_bytes")

    def count_oom_kills(self, count):
        self._write(f"oom_kill {count}", "memory.events", "memory.oom_control")

    def _write(self, value, *names):
        for group in self._groups:
            for name in names:
                (group / "draft").write_text(str(value))
                (group / "draft").replace(group / name)

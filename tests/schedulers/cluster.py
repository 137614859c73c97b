"""A private cluster from tests/services, and a user's folder on it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parents[1]
EXAMPLES = REPOSITORY / "examples"
SERVICES = HERE.parent / "services"
AWKWARD_ARGUMENTS = [
    "a b",
    "",
    "it's",
    '"$HOME" `id` $(id) \\',
    "*",
    "--",
    "--time",
    "x\n#$ -h\n#SBATCH -H",
    "é",
]

_COMMANDS = ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
_COMMANDS += ("qalter", "qconf", "qmod", "qrsh", "qstat", "qsub")
_USER = 4242
_PATIENCE = 240


class Cluster:
    abandoned = threading.Event()
    """Set when pytest ends early, so that no scenario goes on waiting."""

    def __init__(self, service):
        self._script = SERVICES / f"{service}.sh"
        # Short, for the daemons' sockets, and open to the submitting user.
        self.root = Path(tempfile.mkdtemp(prefix="hardy-", dir="/tmp"))
        self.root.chmod(0o755)
        self.folder = self.root / "my 'project' $x"
        self.folder.mkdir()
        os.chown(self.folder, _USER, -1)
        for script in ("train.py", "stubborn.py"):
            shutil.copy(HERE / script, self.folder)
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "TEST_HOSTS_SHARE": f"{sys.base_prefix}:{sys.prefix}:{REPOSITORY}",
            "SLURM_TEST_NODE_TIMEOUT": "15",
            "HOME": str(self.root / "home"),
            "LANG": "C.UTF-8",
            "OMP_NUM_THREADS": "1",
        }

    def up(self):
        """Also brings back the nodes that have crashed."""
        exports = self._run(self._script, "up", self.root).stdout
        self.env |= dict(word.split("=", 1) for word in shlex.split(exports)[1:])

    def down(self):
        self._run(self._script, "down", self.root)
        shutil.rmtree(self.root, ignore_errors=True)

    def crash(self, node):
        self._run(SERVICES / "hosts.sh", "crash", self.root, node)

    def _run(self, *command, check=True):
        done = subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=_PATIENCE
        )
        assert not (check and done.returncode), f"{command} exited {done.returncode}:\n{done.stderr}"
        return done

    def on(self, host, *command):
        """The command line that runs a command on a host, as an ordinary user."""
        user = ["setpriv", f"--reuid={_USER}", "--regid=65534", "--clear-groups"]
        return [SERVICES / "hosts.sh", "run", self.root, host, *user, *command]

    def user(self, *command, check=True):
        return self._run(*self.on("login", *command), check=check)

    def admin(self, *command):
        return self.admin_on("login", *command)

    def admin_on(self, host, *command):
        return self._run(SERVICES / "hosts.sh", "run", self.root, host, *command).stdout

    def make_commands_unreliable(self):
        (folder := self.root / "unreliable/bin").mkdir(parents=True)
        os.chown(folder.parent, _USER, -1)
        for name in _COMMANDS:
            (folder / name).symlink_to(SERVICES / "unreliable.sh")
        self.env["PATH"] = f"{folder}:{self.env['PATH']}"

    def failures(self):
        return set((self.root / "unreliable/failures").read_text().splitlines())

    def wait_for_empty_queue(self):
        listing = ["squeue", "--noheader"] if self._script.stem == "slurm" else ["qstat", "-u", "*"]
        self.wait_for("the queue to empty", lambda: not self.admin(*listing))

    def preempt_everything(self):
        urgent = ["--partition=high", "--nodes=3", "--exclusive", "--output=/dev/null", "--chdir=/"]
        self.user("sbatch", *urgent, "--wrap=true")

    def submit(self, *arguments):
        return self.user("hardy", "submit", self._script.stem, *arguments).stdout.strip()

    def refusal(self, *arguments):
        done = self.user("hardy", "submit", self._script.stem, *arguments, check=False)
        assert done.returncode == 2, done
        return done.stderr

    def check_commands(self, state, job):
        """What a user on the login node is told about the run."""
        name = f"{self._script.stem} job {job}"
        shown = self.user("hardy", "status", "run").stdout
        assert state in shown and name in shown, shown
        assert "start" in self.user("hardy", "events", "run").stdout
        self.user("hardy", "report", "run", "-o", "report.html")
        assert name in (self.folder / "report.html").read_text()

    def switch_on(self, name):
        (self.folder / name).touch()

    def switch_off(self, name):
        (self.folder / name).unlink()

    def status(self, run="run"):
        path = self.folder / run / "status.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def events(self, kind, run="run"):
        files = sorted((self.folder / run / "events").glob("*.jsonl"))
        # What follows the last newline is still being written.
        lines = [line for file in files for line in file.read_bytes().split(b"\n")[:-1]]
        return [row for row in map(json.loads, lines) if row["kind"] == kind]

    def results(self):
        return [json.loads(line) for line in (self.folder / "results.jsonl").read_text().splitlines()]

    def log(self):
        return "".join(path.read_text(errors="replace") for path in sorted(self.folder.glob("*.out")))

    def wait_for(self, what, condition):
        deadline = time.monotonic() + _PATIENCE
        while not (value := condition()):
            assert time.monotonic() < deadline, f"Still waiting for {what}."
            assert not self.abandoned.wait(0.5)
        return value

    def wait_for_training(self, after_attempt=0):
        """The start event of a later attempt, once it has finished a few steps."""

        def training():
            status = self.status()
            for start in self.events("start"):
                is_live = (status.get("attempt"), status.get("state")) == (start["attempt"], "running")
                if is_live and start["attempt"] > after_attempt and status["step"] > start["step"] + 1:
                    return start

        return self.wait_for(f"training after attempt {after_attempt}", training)

    def end_of(self, start):
        """The end event of that attempt, once there is one."""

        def find():
            return next((end for end in self.events("end") if end["attempt"] == start["attempt"]), None)

        return self.wait_for(f"the end of attempt {start['attempt']}", find)

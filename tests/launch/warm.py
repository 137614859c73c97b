"""Starts `hardy run` in forks of one process, which spares each test the launcher's import of torch.

One request a line: a launch, answered with a process id, or an id, answered with an exit code or null.
"""

import ctypes
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

from hardy.cli import main
from hardy.launch.event_loop import import_torch

del sys.path[0]  # This folder. Each launch brings its own path.
import_torch()
import hardy.launch.agent  # noqa: E402, F401


def enter_host(pid):
    spaces = [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("net", "uts", "pid", "mnt")]
    for space in spaces:
        assert ctypes.CDLL(None).setns(space, 0) == 0
    if child := os.fork():  # Only children get process ids in the new namespace.
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(code if code >= 0 else 128 - code)


def become_launcher(request):
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(Path(request["output"]), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if request["host"]:
        enter_host(request["host"])
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    tempfile.tempdir = None
    sys.path[:0] = os.environ["PYTHONPATH"].split(":")
    signal.signal(signal.SIGHUP, signal.SIG_IGN if request["nohup"] else signal.SIG_DFL)
    try:
        code = main(["run", *request["args"]])
    except SystemExit as stop:
        code = stop.code
    sys.stdout.flush()
    os._exit(code)


for line in sys.stdin:
    request = json.loads(line)
    if isinstance(request, int):
        pid, status = os.waitpid(request, os.WNOHANG)
        answer = os.waitstatus_to_exitcode(status) if pid else None
    elif (answer := os.fork()) == 0:
        become_launcher(request)
    print(json.dumps(answer), flush=True)

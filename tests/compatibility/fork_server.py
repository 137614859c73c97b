"""Runs Python commands in forks of a process that has imported the slow libraries, but never hardy.

So each command can import a hardy of its own. A request is a line of JSON on stdin, and so is its answer on stdout.
"""

import gc
import json
import multiprocessing
import os
import runpy
import signal
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

TIMEOUT = 180


def python(request, env):
    """As `PYTHONPATH=source python *words` would."""
    os.setpgid(0, 0)
    os.chdir(request["cwd"])
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(env, PYTHONPATH=request["source"])
    multiprocessing.set_start_method("fork", force=True)
    sys.path[0] = request["source"]
    os.write(
        1, f"Imported {import_module('hardy').__file__}\n".encode()
    )  # In one piece: ranks share the log.
    words = request["words"]
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        sys.path.insert(0, str(Path(words[0]).parent))
        runpy.run_path(words[0], run_name="__main__")


def serve(request):
    """The exit code of each rank, or None for one that was stuck."""
    for module in request["preload"]:
        import_module(module)
    gc.freeze()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=python, args=(request, env)) for env in request["envs"]]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + TIMEOUT
    try:
        for rank in ranks:
            rank.join(max(0, deadline - time.monotonic()))
        return [rank.exitcode for rank in ranks]
    finally:
        for rank in ranks:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies.
                os.killpg(rank.pid, signal.SIGKILL)


if __name__ == "__main__":
    answers = os.dup(1)
    os.dup2(2, 1)  # A library may print as it is imported.
    for line in sys.stdin:
        os.write(answers, json.dumps(serve(json.loads(line))).encode() + b"\n")

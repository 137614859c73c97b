"""Checks of a job's nodes: each examines itself, looks for a file in the run folder, and calls its neighbours.

The nodes and this process talk in lines of JSON through the scheduler's own pipes, which work when nothing else does.
"""

import json
import os
import queue
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from hardy.cluster import current_job, node_name
from hardy.doctor.findings import Finding, ok, problem
from hardy.doctor.folder import TOPIC as FOLDER
from hardy.doctor.machine import check_machine
from hardy.records import from_json, to_json
from hardy.retry import attempts
from hardy.rundir.storage import Folder, open_folder
from hardy.system import hardy_command
from hardy.text import abbreviate

TOPIC = "nodes"
_ANSWER_SECONDS = 120.0  # Importing torch from a busy file server can take that long.
_CONNECT_SECONDS = 5.0
_MARKER = "seen"
_LONGEST_TEXT = 500  # srun cuts longer lines into pieces.


def node_commands() -> tuple[list[list[str]], int]:
    """Commands that start a program once on each node of this job, and the number of nodes."""
    env, job = os.environ, current_job()
    is_one_of_several = int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in env
    if job and job.scheduler == "slurm" and shutil.which("srun") and not is_one_of_several:
        count = int(env.get("SLURM_JOB_NUM_NODES", 1))
        shape = [f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1"]
        return [["srun", *shape, "--overlap", "--export=ALL"]], count
    if job and "PE_HOSTFILE" in env:
        hosts = list(
            dict.fromkeys(line.split()[0] for line in Path(env["PE_HOSTFILE"]).read_text().splitlines())
        )
        qrsh = ["env", "-u", "CUDA_VISIBLE_DEVICES", "qrsh", "-inherit", "-V", "-cwd", "-noshell"]
        return [[], *([*qrsh, host] for host in hosts[1:])], len(hosts)
    return [], 1


def check_nodes(
    launchers: list[list[str]], count: int, scratch: Folder, checkpoint_bytes: int
) -> Iterator[Finding]:
    marked = ""
    with suppress(OSError):  # The check of the folder reports that.
        scratch.write(_MARKER, b"-")
        marked = str(scratch)
    lines: queue.Queue[str | None] = queue.Queue()
    processes = [_start([*launcher, *hardy_command("doctor", "--as-node")], lines) for launcher in launchers]
    try:
        ports = dict(_receive(lines, count))
        for process in processes:
            _send(process.stdin, {"ports": ports, "folder": marked, "checkpoint_bytes": checkpoint_bytes})
        finished = 0
        while finished < count:
            [message] = _receive(lines, 1)
            finished += not message
            yield from (from_json(Finding, finding) for finding in message)
    except OSError as error:
        fix = (
            "Check that every node sees this Python and this folder, and that the job may start tasks there."
        )
        yield problem(TOPIC, f"The checks did not run on all {count} nodes: {error}", fix)
    finally:
        for process in processes:
            _stop(process)


def _start(command: list[str], lines: "queue.Queue[str | None]") -> "subprocess.Popen[str]":
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True, errors="replace"
    )

    def read() -> None:
        for line in process.stdout or ():
            lines.put(line)
        lines.put(None)

    threading.Thread(target=read, daemon=True).start()
    return process


def _receive(lines: "queue.Queue[str | None]", count: int) -> list[Any]:
    """The next messages. Other lines are the scheduler's or Python's, and explain why none comes."""
    messages: list[Any] = []
    others: list[str] = []
    deadline = time.monotonic() + _ANSWER_SECONDS
    with suppress(queue.Empty):
        while len(messages) < count and (line := lines.get(timeout=max(0, deadline - time.monotonic()))):
            if line.startswith("hardy "):
                messages.append(json.loads(line.removeprefix("hardy ")))
            else:
                others.append(line.strip())
    if len(messages) < count:
        raise OSError(abbreviate(others[-3:]) or "there was no answer.")
    return messages


def _send(pipe: IO[str] | None, message: object) -> None:
    assert pipe is not None
    pipe.write(f"hardy {json.dumps(message)}\n")
    pipe.flush()


def _stop(process: "subprocess.Popen[str]") -> None:
    with suppress(OSError, subprocess.TimeoutExpired):
        assert process.stdin is not None
        process.stdin.close()
        process.wait(_CONNECT_SECONDS)
    process.terminate()


def answer_as_node() -> None:
    """A node's side of `check_nodes`."""
    host = socket.gethostname()
    with socket.create_server(("", 0)) as server:
        _send(sys.stdout, [host, server.getsockname()[1]])
        if not (line := sys.stdin.readline()):
            return
        request = json.loads(line.removeprefix("hardy "))
        findings = [*check_machine(request["checkpoint_bytes"]), *_call_neighbours(host, request["ports"])]
        findings += [_look_for_marker(request["folder"])] if request["folder"] else []
        for finding in findings:
            shown = replace(finding, text=f"{node_name()}: {finding.text}"[:_LONGEST_TEXT])
            _send(sys.stdout, [to_json(shown)])
        _send(sys.stdout, [])
        sys.stdin.read()  # Others may still have to call.


def _call_neighbours(host: str, ports: dict[str, int]) -> Iterator[Finding]:
    hosts = sorted(ports)
    place = hosts.index(host)
    for other in sorted({hosts[place - 1], hosts[(place + 1) % len(hosts)]} - {host}):
        try:
            socket.create_connection((other, ports[other]), _CONNECT_SECONDS).close()
            yield ok(TOPIC, f"It reaches {other}.")
        except OSError as error:
            fix = "Ranks need any TCP port between nodes, by host name. Ask the site about its firewall and names."
            yield problem(TOPIC, f"It cannot reach {other} on port {ports[other]}: {error}.", fix)


def _look_for_marker(location: str) -> Finding:
    with suppress(OSError):
        for _ in attempts(2.0, delay=0.2):
            if open_folder(location).size(_MARKER) is not None:
                return ok(FOLDER, "It sees the run folder.")
    fix = "Put trainer.run_dir on a file system that all nodes share."
    return problem(FOLDER, "It does not see a file that was written to the run folder.", fix)

"""For scripts that play a rank towards the launcher, in milliseconds and without torch."""

import json
import os
import signal
import socket
import time
from pathlib import Path

rank = int(os.environ["RANK"])
size = int(os.environ["WORLD_SIZE"])
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
reports = Path(os.environ["HARDY_REPORT_DIR"])
received = []


def note(kind, **values):
    values = {"kind": kind, "rank": rank, "size": size, "attempt": attempt, "pid": os.getpid()} | values
    with open("notes.jsonl", "a") as notes:
        notes.write(json.dumps(values | {"host": socket.gethostname(), "time": time.time()}) + "\n")


def _write(suffix, text):
    (partial := reports / f"partial{rank}").write_text(text)
    partial.replace(reports / f"rank{rank}.{suffix}")


def enter_fit(timeout=3600):
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: received.append(signal.Signals(number).name))
    _write("alive", str(timeout))
    note("fit", launch=os.environ["HARDY_LAUNCH_ID"])


def leave_fit():
    (reports / f"rank{rank}.alive").unlink()


def wait(condition):
    deadline = time.monotonic() + 200
    while not condition():
        if time.monotonic() > deadline:
            os._exit(99)
        if (alive := reports / f"rank{rank}.alive").exists():
            alive.touch()
        time.sleep(0.01)


def everyone_is_in_fit():
    return len(list(reports.glob("*.alive"))) == int(os.environ["LOCAL_WORLD_SIZE"])


def lost():
    return json.loads(file.read_text()) if (file := reports / "lost").exists() else None


def told(word):
    return Path(word).exists()


def end(exit_code, reason, crashed=False, culprit=None, step=0):
    report = {"exit_code": exit_code, "crashed": crashed, "reason": reason, "culprit": culprit, "step": step}
    _write("json", json.dumps(report | {"run_dir": "run"}))
    leave_fit()
    raise SystemExit(exit_code)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def train():
    """Until told to finish, signalled, or left by a peer, as fit() does."""
    enter_fit()
    wait(lambda: told("finish") or received or lost())
    if told("finish"):
        return leave_fit()
    if received:
        note("saved")
        end(75, f"Received {received[0]}.")
    note("rescued", lost=lost())
    end(75, lost()["reason"], crashed=True, culprit=lost()["rank"])

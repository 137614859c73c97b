"""The ways a run or a command ends early, each with its exit code."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hardy.text import printable, redact


class HardyError(Exception):
    """An end that hardy can explain. The message says what happened, where, and what to do."""

    exit_code = 1
    state = "failed"


class Failed(HardyError):
    """Running it again will not help."""


class UsageError(HardyError):
    """Wrong usage or config."""

    exit_code = 2


class Interrupted(HardyError):
    """The job has to give up its machines: a signal, a time limit or an outage. Run it again later."""

    exit_code = 75
    state = "interrupted"


class Crashed(Interrupted):
    """A process or a device was lost. Restarting at once will help."""


class Stopped(HardyError):
    """The user asked for it."""

    exit_code = 130
    state = "stopped"


ENDINGS = {kind.__name__: kind for kind in (Failed, UsageError, Interrupted, Crashed, Stopped)}


def pack(error: HardyError) -> list[str]:
    """A form that other ranks can receive as JSON."""
    kind = next((cls.__name__ for cls in type(error).__mro__ if cls.__name__ in ENDINGS), "Failed")
    return [kind, str(error)]


def unpack(packed: list[str]) -> HardyError:
    return ENDINGS[packed[0]](packed[1])


def tell_launcher(
    error: HardyError, culprit: int | None = None, run_dir: str | None = None, step: int | None = None
) -> bool:
    """Leave the reason with `hardy run`, which prints it once for all ranks. False if there is none to tell."""
    if folder := os.environ.get("HARDY_REPORT_DIR"):
        report = {
            "exit_code": error.exit_code,
            "crashed": isinstance(error, Crashed),
            "reason": redact(str(error)),
        }
        path = f"{folder}/rank{os.environ.get('RANK', 0)}.json"
        with suppress(OSError):
            with open(f"{path}.tmp", "w") as file:
                json.dump(report | {"culprit": culprit, "run_dir": run_dir, "step": step}, file)
            os.replace(f"{path}.tmp", path)
            return True
    return False


@contextmanager
def exit_on_error() -> Iterator[None]:
    """At the public surface, an explained error is its message and exit code, not a traceback."""
    try:
        yield
    except HardyError as error:
        if not tell_launcher(error):
            print(f"hardy: {printable(str(error))}", file=sys.stderr, flush=True)
        raise SystemExit(error.exit_code) from error

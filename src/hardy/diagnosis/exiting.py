"""Ending a process without returning to the script that it runs."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn


def run_and_exit(work: Callable[[], object]) -> NoReturn:
    """Do the work, and exit with the code and the message that Python would give.

    Nothing is raised, so no `except`, `finally` or `atexit` handler of the script runs.
    """
    code = 1
    try:
        work()
        code = 0
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
    except KeyboardInterrupt:
        code = 130
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)  # Under `hardy run` this tells the launcher.
    finally:
        exit_now(code)


def exit_now(code: int) -> NoReturn:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)

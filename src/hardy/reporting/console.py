"""Printing a message for the user."""

import sys
from contextlib import suppress

from hardy.text import printable


def say(message: str, program: str = "hardy") -> None:
    # A log on a full disk, or a closed terminal, must not end the run.
    with suppress(OSError, ValueError):
        sys.stderr.write(f"{program}: {printable(message)}\n")
        sys.stderr.flush()

"""Following a file that a rank writes, a whole line at a time."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_POLL_SECONDS = 0.02


@contextmanager
def following(path: str, on_line: Callable[[str], None]) -> Iterator[None]:
    """Pass each line of the file to `on_line`, from a thread. Leaving the block passes on the rest.

    torch's `TailLog` passes on whatever it finds. One unbuffered `print` is several writes, so its prefix would
    land in the middle of lines, and its filters would see only parts of them.
    """
    finished = threading.Event()

    def follow() -> None:
        with open(path, errors="replace") as file:
            unfinished, last_round = "", False
            while not last_round:
                last_round = finished.wait(_POLL_SECONDS)
                *lines, unfinished = (unfinished + file.read()).split("\n")
                for line in lines:
                    on_line(f"{line}\n")
        if unfinished:
            on_line(f"{unfinished}\n")

    Path(path).touch()
    thread = threading.Thread(target=follow, name="hardy-tail", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()

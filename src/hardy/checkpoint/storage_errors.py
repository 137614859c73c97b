"""Retrying storage that fails for a while, and explaining storage that keeps failing."""

from collections.abc import Callable
from typing import TypeVar

from hardy.errors import Failed, HardyError, Interrupted
from hardy.faults.classification import is_permanent
from hardy.reporting.console import say
from hardy.retry import attempts

T = TypeVar("T")


def retry_io(action: Callable[[], T], timeout: float, what: str) -> T:
    """Call `action` until it works or `timeout` has passed. An error that cannot pass is raised at once."""
    last_error = OSError()
    for attempt in attempts(timeout, delay=0.1, max_delay=5.0):
        if attempt == 2:
            say(f"Could not {what}, and will try again: {last_error}")
        try:
            return action()
        except OSError as error:
            if is_permanent(error):
                raise
            last_error = error
    raise last_error


def explain_storage_error(error: OSError, what: str) -> HardyError:
    if is_permanent(error):
        return Failed(f"{what}: {error}. Check the path, the permissions and the free space.")
    return Interrupted(f"{what}: {error}. Run it again when the storage is back.")

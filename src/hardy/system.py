"""What differs between Linux and macOS, and between the ways in which Python is started."""

import ctypes
import os
import signal
import sys
import sysconfig
import time

import psutil

from hardy.errors import UsageError

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_MFD_CLOEXEC = 1
_NOT_THE_USERS = (f"{sysconfig.get_path('stdlib')}{os.sep}", f"{os.path.dirname(__file__)}{os.sep}", "<")
_LIBRARY_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_RUN_HARDY = "import sys; sys.path[:] = filter(None, sys.path); from hardy.cli import main; sys.exit(main())"


def is_linux() -> bool:
    return sys.platform == "linux"


def require_linux(what: str, instead: str) -> None:
    if not is_linux():
        raise UsageError(f"'{what}' needs Linux. {instead}")


def hardy_command(*args: str) -> list[str]:
    """`python -m hardy` without the current folder on the path. `python -P` needs 3.11."""
    return [sys.executable, "-c", _RUN_HARDY, *args]


def process_age() -> float:
    """Seconds since this process began."""
    began = psutil.Process().create_time()
    if not is_linux():
        return time.time() - began
    # Linux knows its time of boot only to the second, so the age is taken from the clock that runs since.
    return time.clock_gettime(time.CLOCK_BOOTTIME) - (began - psutil.boot_time())


def signal_on_parent_death(number: signal.Signals) -> bool:
    """Have the kernel send this signal when the parent dies. Returns False where it cannot."""
    return is_linux() and _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def create_memory_file(name: str) -> int:
    """A descriptor for a new memfd. conda's builds of Python have no `os.memfd_create`."""
    library = ctypes.CDLL(None, use_errno=True)
    if not hasattr(library, "memfd_create"):
        raise OSError("its C library has no memfd_create")
    if (descriptor := int(library.memfd_create(name.encode(), _MFD_CLOEXEC))) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor


def _prctl(option: int, value: int) -> bool:
    return bool(ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) == 0)


def is_users_file(path: str) -> bool:
    """Whether it is outside hardy, the standard library and the installed packages."""
    return not (path.startswith(_NOT_THE_USERS) or any(folder in path for folder in _LIBRARY_FOLDERS))


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules

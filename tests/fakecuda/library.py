"""Building and loading the emulator's C++ half."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

HERE = Path(__file__).parent
STREAMS = 64


class State(ctypes.Structure):
    """One for each process. runtime.h has the same fields."""

    _fields_ = (
        # Set to 1 for a device-side assert or to 2 for an ECC error: every later CUDA call raises it.
        ("sticky", ctypes.c_long),
        # How often the host has waited for the device, and how often in a copy to or from pageable memory.
        ("syncs", ctypes.c_long),
        ("pageable_syncs", ctypes.c_long),
        ("kernels", ctypes.c_long),
        # A bit for each device on which this process has opened a context.
        ("contexts", ctypes.c_long),
        # By stream, where 0 is the default one. Set to 1 for a kernel that never ends.
        ("stuck", ctypes.c_long * STREAMS),
        # By stream: when the kernels that `torch.cuda._sleep` queued will end, by `time.monotonic`.
        ("busy_until", ctypes.c_double * STREAMS),
        # Copies from the host to a device.
        ("uploads", ctypes.c_long),
        # Set to 1 to cut NCCL's network: the next collective never ends, and its backend reports an error.
        ("network_down", ctypes.c_long),
    )


def build():
    """The library for this Python's torch. It is compiled once, into the user's cache."""
    torch = Path(PathFinder.find_spec("torch").origin).parent
    if (torch / "lib/libtorch_cuda.so").exists():
        raise RuntimeError(f"fakecuda needs a CPU build of torch, and {torch} has CUDA.")
    inputs = [torch / "version.py", HERE / "runtime.h", HERE / "kernels.cpp"]
    key = hashlib.sha256(bytes(torch) + b"".join(file.read_bytes() for file in inputs)).hexdigest()[:16]
    target = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fakecuda", f"{key}.so")
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(target.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # The ranks of a job all get here at once.
            if not target.exists():
                _compile(torch, target.with_suffix(".tmp")).replace(target)
    return target


def _compile(torch, output):
    command = ["c++", "-std=c++20", "-O1", "-w", "-shared", "-fPIC", HERE / "kernels.cpp", "-o", output]
    command += [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run(command, check=True)
    return output


@cache
def load():
    native = ctypes.CDLL(build())
    native.fakecuda_seed.argtypes = [ctypes.c_uint64]
    native.fakecuda_pin.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    native.fakecuda_unpin.argtypes = [ctypes.c_void_p]
    return native


@cache
def state():
    return State.in_dll(load(), "fakecuda_state")

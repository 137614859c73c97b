"""Checks of this machine: torch, its GPUs, shared memory and the limits on a process."""

import glob
import os
import resource
import shutil
import warnings
from collections.abc import Iterator

from hardy.cluster import current_job, use_granted_gpus
from hardy.doctor.findings import Finding, ok, problem, warning
from hardy.errors import UsageError
from hardy.text import format_size

_SHARED_MEMORY = "/dev/shm"
_ENOUGH_SHARED_MEMORY = 1 << 30
_ENOUGH_OPEN_FILES = 4096
_ENOUGH_PROCESSES = 1024


def check_machine(checkpoint_bytes: int) -> Iterator[Finding]:
    yield from _check_torch()
    if os.path.isdir(_SHARED_MEMORY):
        yield _check_shared_memory()
    yield from list(_check_limits(checkpoint_bytes)) or [ok("limits", "Open files, file size and processes.")]


def _check_torch() -> Iterator[Finding]:
    try:
        import torch

        from hardy import compat

        compat.require()
    except (ImportError, OSError, UsageError) as error:
        yield problem("torch", f"It cannot be used: {error}", "Load the job's modules and environment first.")
        return
    gpu_library = torch.version.cuda or torch.version.hip
    yield ok(
        "torch", f"{torch.__version__}, {f'for CUDA {gpu_library}' if gpu_library else 'for CPUs only'}."
    )
    with warnings.catch_warnings(record=True) as warned:  # They give the driver's reason.
        use_granted_gpus(torch.cuda.device_count)
        count = torch.cuda.device_count()
    for index in range(count):
        try:
            torch.ones(8, 8, device=f"cuda:{index}").sum().item()
            yield ok("GPUs", f"GPU {index}, {torch.cuda.get_device_name(index)}, computes.")
        except RuntimeError as error:
            fix = "Install a torch that is built for this GPU and driver. If other nodes work, exclude this one."
            yield problem("GPUs", f"GPU {index} fails: {str(error).splitlines()[0]}", fix)
    if not count:
        yield _explain_no_gpu(bool(gpu_library), " ".join(str(found.message) for found in warned))


def _explain_no_gpu(is_gpu_build: bool, reason: str) -> Finding:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    fix = "Check 'nvidia-smi', and that the driver is new enough for this torch."
    fix = fix if is_gpu_build else "Install a build of torch for CUDA."
    if current_job() and visible not in ("", "-1", "NoDevFiles"):
        return problem("GPUs", f"The job has GPUs ({visible}), but torch sees none. {reason}".strip(), fix)
    if glob.glob("/dev/nvidia[0-9]*") and not current_job():
        return warning("GPUs", f"This machine has GPUs, but torch sees none. {reason}".strip(), fix)
    return ok("GPUs", "None here. To check some, run this in a job that has them.")


def _check_shared_memory() -> Finding:
    text = f"{format_size(free := shutil.disk_usage(_SHARED_MEMORY).free)} free in {_SHARED_MEMORY}."
    if free >= _ENOUGH_SHARED_MEMORY:
        return ok("shared memory", text)
    fix = "Loader workers and NCCL need more. Give a container --shm-size 2g, or clear that folder."
    return warning("shared memory", text, fix)


def _check_limits(checkpoint_bytes: int) -> Iterator[Finding]:
    def limit(kind: int) -> float:
        return float("inf") if (soft := resource.getrlimit(kind)[0]) == resource.RLIM_INFINITY else soft

    def fix(flag: str) -> str:
        return f"Raise it with: hardy submit --setup 'ulimit -{flag} hard'. Beyond that, ask the site."

    if (files := limit(resource.RLIMIT_NOFILE)) < _ENOUGH_OPEN_FILES:
        yield warning("limits", f"{files} open files may be too few for many loader workers.", fix("n"))
    if (processes := limit(resource.RLIMIT_NPROC)) < _ENOUGH_PROCESSES:
        yield warning("limits", f"{processes} processes and threads may be too few.", fix("u"))
    if (size := limit(resource.RLIMIT_FSIZE)) < float("inf"):
        report = problem if size < checkpoint_bytes else warning
        yield report("limits", f"No file, such as a checkpoint, may exceed {format_size(size)}.", fix("f"))
    if (seconds := limit(resource.RLIMIT_CPU)) < float("inf"):
        yield warning("limits", f"A process is killed after {seconds} s of CPU time.", fix("t"))

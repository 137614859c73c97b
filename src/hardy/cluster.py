"""What the batch scheduler says about the job that this process belongs to. Nothing here raises."""

import math
import os
import pwd
import re
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from xml.etree import ElementTree

from hardy.retry import attempts

_ANSWER_SECONDS = 15
_PATIENCE, _TRIES = 30.0, 7
_SLURM_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}


@dataclass(frozen=True)
class Job:
    scheduler: str
    """`slurm` or `sge`."""
    id: str
    """The same after a requeue, and different for each task of an array."""
    requeued: bool
    """Also true of a job that an earlier one submitted to follow it, where requeueing is off."""
    array_task: str | None


def current_job() -> Job | None:
    env = os.environ
    if "SLURM_JOB_ID" in env:
        array, task = env.get("SLURM_ARRAY_JOB_ID"), env.get("SLURM_ARRAY_TASK_ID") or None
        name = f"{array}_{task}" if array and task else env["SLURM_JOB_ID"]
        return Job("slurm", name, env.get("SLURM_RESTART_COUNT", "0") != "0" or "HARDY_LAST_JOB" in env, task)
    if "JOB_ID" in env and "SGE_ROOT" in env:
        task = env["SGE_TASK_ID"] if env.get("SGE_TASK_ID", "").isdigit() else None
        name = f"{env['JOB_ID']}.{task}" if task else env["JOB_ID"]
        return Job("sge", name, env.get("RESTARTED", "0") != "0", task)
    return None


def continues_job(job_id: str | None) -> bool:
    """Whether this job is that one after a requeue, or was submitted by it to follow it."""
    job = current_job()
    return job is not None and job.requeued and job_id in (job.id, os.environ.get("HARDY_LAST_JOB", job.id))


def node_name() -> str:
    """This machine as the scheduler names it, which need not be its host name."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def cores_on_node() -> int | None:
    """How many cores SLURM has granted the job here."""
    return int(count) if (count := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal() else None


def use_granted_gpus(count_gpus: Callable[[], int]) -> None:
    """Hide the GPUs that Univa or Altair Grid Engine has not granted. Those name them, and hide nothing."""
    names = os.environ.get(f"SGE_HGR_{os.environ.get('HARDY_GPU_RESOURCE', 'gpu')}", "").split()
    ids = [found[0] for name in names if (found := re.search(r"(GPU|MIG)-\w{8}-.*|\d+$", name))]
    # Where a cgroup hides the others, the GPUs are numbered anew.
    if ids and "CUDA_VISIBLE_DEVICES" not in os.environ and count_gpus() > len(ids):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(ids)


def job_deadline(on_silence: Callable[[], None] = lambda: None) -> float | None:
    """When the ranks must have exited, in seconds since 1970, if that can be learnt."""
    for variable in ("HARDY_DEADLINE", "SLURM_JOB_END_TIME"):
        if given := _positive(os.environ.get(variable)):
            return given
    job = current_job()
    if job is None:
        return None
    try:
        if job.scheduler == "slurm":
            return _positive(_ask("squeue", "--noheader", f"--jobs={job.id}", "--format=%e"))
        return _sge_deadline(job)
    except TimeoutError:
        on_silence()
    except (OSError, ValueError, KeyError, ElementTree.ParseError):
        pass
    return None


def job_has_ended(scheduler: str, job_id: str) -> bool:
    """True only if the scheduler says so.

    A job that it does not know may belong to another cluster that shares the disk. Grid Engine forgets
    jobs as they end, so it never gives proof.
    """
    if scheduler != "slurm" or not re.fullmatch(r"\d+(_\d+)?", job_id):
        return False
    with suppress(OSError):
        state = _ask("squeue", "--noheader", f"--jobs={job_id}", "--states=all", "--format=%T")
        return state.strip() in _SLURM_ENDED
    return False


def _sge_deadline(job: Job) -> float | None:
    number = job.id.partition(".")[0]
    listing = ElementTree.fromstring(_ask("qstat", "-xml", "-r", "-u", pwd.getpwuid(os.getuid()).pw_name))
    for entry in listing.iterfind("queue_info/job_list"):
        if (entry.findtext("JB_job_number"), entry.findtext("tasks")) != (number, job.array_task):
            continue
        limits = [ask.text for ask in entry.iterfind("hard_request") if ask.get("name") in ("h_rt", "s_rt")]
        try:
            limits += re.findall(
                r"(?m)^[hs]_rt\s+(\S+)", _ask("qconf", "-sq", entry.findtext("queue_name", ""))
            )
        except OSError:
            if not limits:
                raise
        limit = min(map(_sge_seconds, limits), default=math.inf)
        if limit < math.inf:
            started = datetime.fromisoformat(entry.findtext("JAT_start_time", "")).timestamp()
            # Exit 99 counts only before the limit, so the job script needs time as well.
            return started + limit - min(60, limit / 4)
    return None


def _sge_seconds(text: str | None) -> float:
    """Seconds, `hours:minutes:seconds` with any part left empty, or INFINITY."""
    parts = reversed((text or "INFINITY").split(":"))
    return sum(float(part or 0) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


def _positive(text: str | None) -> float | None:
    with suppress(ValueError):
        if 0 < (number := float(text or "")) < math.inf:
            return number
    return None


def _ask(*command: str) -> str:
    """A scheduler command's output. Raises TimeoutError if it keeps failing, or another OSError if it is missing."""
    # SQUEUE_* variables are a user's default filters, which could hide the job.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    for _ in islice(attempts(_PATIENCE, delay=0.02, max_delay=1.0), _TRIES):
        with suppress(subprocess.SubprocessError):
            if answer := subprocess.check_output(
                command,
                env=env | {"SLURM_TIME_FORMAT": "%s"},
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                text=True,
                errors="replace",
                timeout=_ANSWER_SECONDS,
            ):
                return answer
    raise TimeoutError(command[0])

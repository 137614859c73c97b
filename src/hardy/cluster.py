"""What the batch scheduler says about the job that this process belongs to. Nothing here raises."""

import math
import os
import pwd
import re
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from xml.etree import ElementTree

_ANSWER_SECONDS = 15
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
    array_task: str | None


def current_job() -> Job | None:
    env = os.environ
    if "SLURM_JOB_ID" in env:
        array, task = env.get("SLURM_ARRAY_JOB_ID"), env.get("SLURM_ARRAY_TASK_ID") or None
        name = f"{array}_{task}" if array and task else env["SLURM_JOB_ID"]
        return Job("slurm", name, env.get("SLURM_RESTART_COUNT", "0") != "0", task)
    if "JOB_ID" in env and "SGE_ROOT" in env:
        task = env["SGE_TASK_ID"] if env.get("SGE_TASK_ID", "").isdigit() else None
        name = f"{env['JOB_ID']}.{task}" if task else env["JOB_ID"]
        return Job("sge", name, env.get("RESTARTED", "0") != "0", task)
    return None


def node_name() -> str:
    """This machine as the scheduler names it, which need not be its host name."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def job_deadline() -> float | None:
    """When the ranks must have exited, in seconds since 1970, if that can be learnt."""
    for variable in ("HARDY_DEADLINE", "SLURM_JOB_END_TIME"):
        if given := _positive(os.environ.get(variable)):
            return given
    job = current_job()
    if job is None:
        return None
    if job.scheduler == "slurm":
        return _positive(_ask("squeue", "--noheader", f"--jobs={job.id}", "--format=%e"))
    with suppress(ValueError, KeyError, ElementTree.ParseError):
        return _sge_deadline(job)
    return None


def job_has_ended(scheduler: str, job_id: str) -> bool:
    """True only if the scheduler says so.

    A job that it does not know may belong to another cluster that shares the disk. Grid Engine forgets
    jobs as they end, so it never gives proof.
    """
    if scheduler != "slurm" or not re.fullmatch(r"\d+(_\d+)?", job_id):
        return False
    state = _ask("squeue", "--noheader", f"--jobs={job_id}", "--states=all", "--format=%T")
    return state.strip() in _SLURM_ENDED


def _sge_deadline(job: Job) -> float | None:
    number = job.id.partition(".")[0]
    listing = ElementTree.fromstring(_ask("qstat", "-xml", "-r", "-u", pwd.getpwuid(os.getuid()).pw_name))
    for entry in listing.iterfind("queue_info/job_list"):
        if (entry.findtext("JB_job_number"), entry.findtext("tasks")) != (number, job.array_task):
            continue
        limits = [ask.text for ask in entry.iterfind("hard_request") if ask.get("name") in ("h_rt", "s_rt")]
        queue = _ask("qconf", "-sq", entry.findtext("queue_name", ""))
        limits += re.findall(r"(?m)^[hs]_rt\s+(\S+)", queue)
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
    """A scheduler command's output, or nothing if it is missing, slow or refused."""
    # SQUEUE_* variables are a user's default filters, which could hide the job.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        return subprocess.run(
            command,
            env=env | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""

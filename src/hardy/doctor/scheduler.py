"""Checks of the scheduler: whether it answers, and lets a job run again."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from functools import partial

from hardy.cluster import current_job
from hardy.doctor.findings import Finding, ok, problem, warning
from hardy.errors import HardyError
from hardy.launch.schedulers import commands, slurm

TOPIC = "scheduler"
_call = partial(commands.call, patience=5.0)


def find_scheduler() -> str | None:
    if job := current_job():
        return job.scheduler
    has_sge = shutil.which("qsub") and shutil.which("qconf")
    if has_sge and ("SGE_ROOT" in os.environ or not shutil.which("sbatch")):
        return "sge"
    return "slurm" if shutil.which("sbatch") else None


def check_scheduler() -> Iterator[Finding]:
    name = find_scheduler()
    if name is None or not shutil.which("squeue" if name == "slurm" else "qconf"):
        yield ok(TOPIC, "There are no commands of SLURM or Grid Engine here, so none was checked.")
        return
    try:
        yield from _check_slurm() if name == "slurm" else _check_sge()
    except commands.NoAnswer as error:
        yield problem(TOPIC, str(error).partition("\n")[0], "Try again later, or ask the site.")
    except HardyError as error:
        fix = "Run this on a login node, or in a job."
        fix += " If sbatch needs options, set them as in SBATCH_ACCOUNT=lab." * str(error).startswith(
            "sbatch"
        )
        yield warning(TOPIC, f"Requeueing could not be checked. {error}", fix)


def _check_slurm() -> Iterator[Finding]:
    _call("scontrol", "show", "config")
    if _trial_job_can_requeue():
        yield ok(TOPIC, "SLURM answers, and allows requeueing.")
    else:
        fix = "Use 'hardy submit' or examples/slurm.sh: there each job submits the next."
        yield warning(TOPIC, "This SLURM turns requeueing off.", fix)


def _trial_job_can_requeue() -> bool:
    """A plugin of the site may turn it off, which shows only in a job. This one is held, and never runs."""
    if (job := current_job()) and slurm.can_requeue(job.id):
        return True
    name = f"hardy-doctor-{secrets.token_hex(4)}"
    options = [
        "--parsable",
        "--hold",
        "--requeue",
        f"--job-name={name}",
        "--time=1",
        f"--output={os.devnull}",
    ]
    try:
        return slurm.can_requeue(_call("sbatch", *options, "--wrap=true").split()[-1].partition(";")[0])
    finally:
        _call("scancel", f"--name={name}", f"--user={os.getuid()}", may_be_empty=True)


def _check_sge() -> Iterator[Finding]:
    config = _call("qconf", "-sconf")
    is_forbidden = re.search(r"FORBID_RESCHEDULE=(true|1)", config, re.IGNORECASE)
    mute = sorted(set(_call("qconf", "-sel").split()) - set(_call("qconf", "-ss").split()))
    fix = "Ask the site to make the execution hosts submit hosts."
    if mute and is_forbidden:
        yield problem(
            TOPIC, f"Exit 99 is forbidden, and {mute[0]} may not call qmod: no job can run again.", fix
        )
    elif mute:
        yield warning(
            TOPIC, f"{mute[0]} may not call qmod, which a job on several hosts needs to run again.", fix
        )
    else:
        yield ok(TOPIC, "Grid Engine answers, and allows rescheduling.")
    if re.search(r"(?m)^reschedule_unknown\s+[0:]+$", config):
        fix = "Submit it again then, or ask the site to set reschedule_unknown."
        yield warning(TOPIC, "A job whose first host fails is not rescheduled.", fix)

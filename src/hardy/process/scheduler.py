"""What the batch scheduler says about the job that this process belongs to."""

import os
from dataclasses import dataclass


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
        task = env.get("SLURM_ARRAY_TASK_ID")
        name = f"{env['SLURM_ARRAY_JOB_ID']}_{task}" if task else env["SLURM_JOB_ID"]
        return Job("slurm", name, env.get("SLURM_RESTART_COUNT", "0") != "0", task)
    if "JOB_ID" in env and "SGE_ROOT" in env:
        task = env["SGE_TASK_ID"] if env.get("SGE_TASK_ID", "").isdigit() else None
        name = f"{env['JOB_ID']}.{task}" if task else env["JOB_ID"]
        return Job("sge", name, env.get("RESTARTED", "0") != "0", task)
    return None


def job_deadline() -> float | None:
    """When the scheduler will end this job, in seconds since 1970, if that can be learnt."""
    given = os.environ.get("HARDY_DEADLINE") or os.environ.get("SLURM_JOB_END_TIME")
    return float(given) if given else None

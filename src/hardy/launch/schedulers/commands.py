"""Calling a scheduler's commands from the submitting machine."""

import os
import re
import subprocess

from hardy.errors import Failed, UsageError

_ANSWER_SECONDS = 120
# A job that is submitted from inside another must not take over its identity, limits or ranks.
_OF_THE_SURROUNDING_JOB = re.compile(
    r"SLURM_(?!CONF$|CONF_SERVER$|JWT$|CLUSTERS$|TIME_FORMAT$).*|SLURMD_.*|SRUN_CPUS_PER_TASK|PMIX?_.*"
    r"|JOB_ID|RESTARTED|SGE_TASK_.*|PE|PE_HOSTFILE|NSLOTS|NHOSTS|CUDA_VISIBLE_DEVICES"
    r"|TORCHELASTIC_.*|(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
    r"|HARDY_(DEADLINE|RUN_DIR_FILE|REPORT_DIR)"
)


def job_environment() -> dict[str, str]:
    # SQUEUE_* are default filters, which could hide the job from its own script.
    inside_job = "SLURM_JOB_ID" in os.environ or "JOB_ID" in os.environ
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SQUEUE_") and not (inside_job and _OF_THE_SURROUNDING_JOB.fullmatch(name))
    }


def call(*command: str, script: str = "") -> str:
    """The command's output. A refusal is an error, in the scheduler's own words."""
    try:
        done = subprocess.run(
            command,
            input=script,
            env=job_environment(),
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=_ANSWER_SECONDS,
        )
    except FileNotFoundError:
        raise UsageError(
            f"There is no '{command[0]}' on the PATH. Submit from a login node of the cluster, "
            "or add --print to see the job script."
        ) from None
    except subprocess.TimeoutExpired:
        raise Failed(
            f"{command[0]} gave no answer in {_ANSWER_SECONDS} s. Look at the queue before you try again."
        ) from None
    if done.returncode:
        said = (done.stderr.strip() or done.stdout.strip()).replace("\n", "\n  ")
        raise UsageError(f"{command[0]} refused, and nothing was queued:\n  {said}")
    return done.stdout

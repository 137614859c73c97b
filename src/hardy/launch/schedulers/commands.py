"""Calling a scheduler's commands from the submitting machine."""

import os
import re
import subprocess
from collections.abc import Callable

from hardy.errors import Failed, UsageError
from hardy.reporting.console import say
from hardy.retry import attempts

PATIENCE = 120.0
"""Seconds for which a scheduler that does not answer is asked again."""
_ANSWER_SECONDS = 30
_REFUSALS_BELIEVED = 3
_UNREACHABLE = re.compile(
    r"timed out|timeout|unable to (contact|send message)|connection (refused|reset|failure)|temporarily"
    r"|zero bytes|standby mode|commlib|gdi request",
    re.IGNORECASE,
)
# A job that is submitted from inside another must not take over its identity, limits or ranks.
_OF_THE_SURROUNDING_JOB = re.compile(
    r"SLURM_(?!CONF$|CONF_SERVER$|JWT$|CLUSTERS$|TIME_FORMAT$).*|SLURMD_.*|SRUN_CPUS_PER_TASK|PMIX?_.*"
    r"|JOB_ID|RESTARTED|SGE_TASK_.*|PE|PE_HOSTFILE|NSLOTS|NHOSTS|SGE_HGR_.*|CUDA_VISIBLE_DEVICES"
    r"|TORCHELASTIC_.*|(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
    r"|HARDY_(DEADLINE|(FIRST|LAST)_JOB|RUN_DIR_FILE|REPORT_DIR)"
)


def job_environment() -> dict[str, str]:
    # SQUEUE_* are default filters, which could hide the job from its own script.
    inside_job = "SLURM_JOB_ID" in os.environ or "JOB_ID" in os.environ
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SQUEUE_") and not (inside_job and _OF_THE_SURROUNDING_JOB.fullmatch(name))
    }


class Refused(UsageError):
    """The scheduler has answered, with an error."""


class NoAnswer(Failed):
    pass


def call(
    *command: str,
    patience: float = PATIENCE,
    may_be_empty: bool = False,
    find_effect: Callable[[], str] = str,
) -> str:
    """The command's output. A refusal is an error, in the scheduler's own words.

    A command that seems to fail may have worked. `find_effect` then gives what it would have printed.
    """
    refusals = 0
    for attempt in attempts(patience, delay=0.05, max_delay=10.0):
        try:
            return _call_once(command, min(_ANSWER_SECONDS, patience), may_be_empty)
        except Refused as error:
            if (refusals := refusals + 1) == _REFUSALS_BELIEVED:  # Not every outage is in known words.
                raise
            problem = str(error)
        except NoAnswer as error:
            problem = str(error)
            if attempt == _REFUSALS_BELIEVED:
                say(f"{problem}\n  Trying again.")
        if effect := find_effect():
            return effect
    raise NoAnswer(f"{problem}\n  Try again when the scheduler is back, and look at the queue first.")


def _call_once(command: tuple[str, ...], timeout: float, may_be_empty: bool) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            env=job_environment(),
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=timeout,
        )
    except FileNotFoundError:
        raise UsageError(
            f"There is no '{command[0]}' on the PATH. Submit from a login node of the cluster, "
            "or add --print to see the job script."
        ) from None
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{command[0]} gave no answer in {timeout:.0f} s.") from None
    if not done.returncode and (may_be_empty or done.stdout.strip()):
        return done.stdout
    said = (done.stderr.strip() or done.stdout.strip()).replace("\n", "\n  ")
    if done.returncode and said and not _UNREACHABLE.search(said):
        raise Refused(f"{command[0]} refused:\n  {said}")
    raise NoAnswer(f"{command[0]} gave no answer. {said}".strip())

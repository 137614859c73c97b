"""Writing and submitting a job for SLURM."""

import math
import re

from hardy.errors import UsageError
from hardy.launch.schedulers.commands import call
from hardy.launch.schedulers.script import JobRequest, write_script

TITLE = "SLURM"
CANCEL_COMMAND = "scancel"

_ARRAY = re.compile(r"\d+(-\d+(:\d+)?)?(,\d+(-\d+(:\d+)?)?)*(%\d+)?")
_CONFLICTS = {
    r"--no-requeue": "the job could not requeue itself",
    r"(--ntasks(-per-\w+)?|-n)(\b|\d)": "each node runs one launcher. Use --nproc-per-node",
}


def script(request: JobRequest) -> str:
    _check(request)
    cpus = request.ranks_per_node * (request.cpus_per_rank or 1)
    values = {
        "job-name": request.name,
        "nodes": request.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": cpus,
        "gres": request.gpus_per_node and f"gpu:{request.gpus_per_node}",
        "time": request.seconds and "{}:{:02}:00".format(*divmod(math.ceil(request.seconds / 60), 60)),
        "partition": request.queue,
        "account": request.account,
        "array": request.array,
        "output": "%x-%A_%a.out" if request.array else "%x-%j.out",
        "open-mode": "append",
    }
    options = [
        *(f"--{name}={value}" for name, value in values.items() if value),
        "--requeue",
        *request.options,
    ]
    directives = [f"#SBATCH {option}" for option in options]
    return write_script(request, "slurm.sh", directives, [f"ranks_per_node={request.ranks_per_node}"])


def _check(request: JobRequest) -> None:
    if request.parallel_environment:
        raise UsageError("--pe is for Grid Engine. SLURM needs only --nodes and --nproc-per-node.")
    if request.seconds is not None and request.seconds < 60:
        raise UsageError(
            f"--time is {request.seconds} seconds, and SLURM's shortest limit is a minute. "
            "A bare number means seconds: write 30m or 12h."
        )
    if request.array and not _ARRAY.fullmatch(request.array):
        raise UsageError(f"--array '{request.array}' is not like 1-8, 1,3,5, 0-8:2 or 1-8%2 (two at a time).")
    for option in request.options:
        for pattern, why in _CONFLICTS.items():
            if re.search(rf"(^|\s){pattern}", option):
                raise UsageError(f"Leave out --option '{option}': {why}.")


def submit(request: JobRequest, text: str) -> str:
    """Queue the job, and return its number."""
    # sbatch alone accepts a job that exceeds its partition's limits, and leaves it pending for ever.
    _check_partition_limits(request)
    return call("sbatch", "--parsable", script=text).split()[-1].partition(";")[0]


def _check_partition_limits(request: JobRequest) -> None:
    if any(
        re.search(r"(^|\s)(--(qos|partition|clusters|reservation|time)\b|-[qpMt])", o)
        for o in request.options
    ):
        return  # These choose or lift the limits.
    for line in call("scontrol", "--oneliner", "show", "partition").splitlines():
        found = dict(re.findall(r"(\w+)=(\S+)", line))
        name = found.get("PartitionName")
        if not (name == request.queue if request.queue else found.get("Default") == "YES"):
            continue
        limit = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", found.get("MaxTime", ""))
        if limit and request.seconds:
            days, hours, minutes = (int(part or 0) for part in limit.groups())
            if request.seconds > ((days * 24 + hours) * 60 + minutes) * 60:
                raise UsageError(
                    f"Partition '{name}' allows at most --time {limit.group()}. "
                    "Ask for that: the job requeues itself until the run has finished."
                )
        most = min(int(count) for count in (found["TotalNodes"], found["MaxNodes"]) if count.isdigit())
        if request.nodes > most:
            raise UsageError(f"Partition '{name}' allows at most --nodes {most}, not {request.nodes}.")


def log_name(request: JobRequest, job: str) -> str | None:
    if any(re.search(r"(^|\s)(--(output|chdir|job-name)|-[oDJ])", option) for option in request.options):
        return None
    return f"{request.name}-{job}{'_TASK' if request.array else ''}.out"

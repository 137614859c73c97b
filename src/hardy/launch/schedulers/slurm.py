"""Writing and submitting a job for SLURM."""

import math
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

from hardy.errors import HardyError, UsageError
from hardy.launch.schedulers.commands import call
from hardy.launch.schedulers.script import JobRequest, quote_all, write_script

TITLE = "SLURM"

_ARRAY = re.compile(r"\d+(-\d+(:\d+)?)?(,\d+(-\d+(:\d+)?)?)*(%\d+)?")
_CONFLICTS = {
    r"--no-requeue": "the job could not requeue itself",
    r"(--ntasks(-per-\w+)?|-n)(\b|\d)": "each node runs one launcher. Use --nproc-per-node",
}


def script(request: JobRequest) -> str:
    _check(request)
    variables = [f"ranks_per_node={request.ranks_per_node}", f"options=({quote_all(_option_words(request))})"]
    return write_script(request, "slurm.sh", [f"#SBATCH {option}" for option in _options(request)], variables)


def _options(request: JobRequest) -> list[str]:
    # --cpus-per-task would turn off the site's default for each GPU, and sbatch refuses it with --cpus-per-gpu.
    is_left_to_site = request.gpus_per_node or _has_option(request, r"--(cpus-per-gpu|gpus)|--gres[= ]gpu|-G")
    cpus_option = "mincpus" if is_left_to_site and not request.cpus_per_rank else "cpus-per-task"
    values = {
        "job-name": request.name,
        "nodes": request.nodes,
        "ntasks-per-node": 1,
        cpus_option: request.ranks_per_node * (request.cpus_per_rank or 1),
        "gres": request.gpus_per_node and f"gpu:{request.gpus_per_node}",
        "time": request.seconds and "{}:{:02}:00".format(*divmod(math.ceil(request.seconds / 60), 60)),
        "partition": request.queue,
        "account": request.account,
        "array": request.array,
        "output": "%x-%A_%a.out" if request.array else "%x-%j.out",
        "open-mode": "append",
    }
    return [*(f"--{name}={value}" for name, value in values.items() if value), "--requeue", *request.options]


def _option_words(request: JobRequest) -> list[str]:
    """The directives again, for sbatch's command line. Only there do they beat SBATCH_ACCOUNT and the like."""
    try:
        return [word for option in _options(request) for word in shlex.split(option, comments=True)]
    except ValueError as error:
        raise UsageError(f"An --option cannot be split into words: {error}.") from None


def _has_option(request: JobRequest, pattern: str) -> bool:
    return any(re.search(rf"(^|\s)({pattern})", option) for option in request.options)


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


def submit(request: JobRequest, file: Path) -> str:
    """Queue the job, and return its number."""
    # sbatch alone accepts a job that exceeds its partition's limits, and leaves it pending for ever.
    _check_partition_limits(request)
    answer = call(
        "sbatch", "--parsable", *_option_words(request), str(file), find_effect=lambda: _find_job(file)
    )
    return answer.split()[-1].partition(";")[0]


def _find_job(file: Path) -> str:
    listing = call(
        "squeue", f"--user={os.getuid()}", "--states=all", "--format=%F %o"
    )  # Its header is never empty.
    return next((line.split()[0] for line in listing.splitlines() if line.endswith(file.name)), "")


def can_requeue(job: str, patience: float = 10.0) -> bool:
    """A site may turn it off without a word, whatever the job asks for."""
    asked = ("--noheader", f"--jobs={job}", "--states=all", "--Format=Requeue")
    return call("squeue", *asked, patience=patience).split()[0] != "0"


def after_submitting(job: str) -> tuple[str, str]:
    """How the job goes on, and how to cancel it."""
    with suppress(HardyError):  # The job asks again.
        if not can_requeue(job):
            how = "This cluster does not requeue jobs, so each one submits the next"
            return how, f"scancel {job}, or the job that has taken its place"
    return "It requeues itself", f"scancel {job}"


def _check_partition_limits(request: JobRequest) -> None:
    if _has_option(request, r"--(qos|partition|clusters|reservation|time)\b|-[qpMt]"):
        return  # These choose or lift the limits.
    if os.environ.keys() & {"SBATCH_QOS", "SBATCH_RESERVATION", "SBATCH_CLUSTERS"}:
        return
    queue = request.queue or os.environ.get("SBATCH_PARTITION")
    for line in call("scontrol", "--oneliner", "show", "partition").splitlines():
        found = dict(re.findall(r"(\w+)=(\S+)", line))
        name = found.get("PartitionName")
        if not (name == queue if queue else found.get("Default") == "YES"):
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
    if _has_option(request, r"--(output|chdir|job-name)|-[oDJ]"):
        return None
    return f"{request.name}-{job}{'_TASK' if request.array else ''}.out"

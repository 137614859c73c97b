"""Writing and submitting a job for Grid Engine."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from hardy.errors import UsageError
from hardy.launch.schedulers.commands import Refused, call
from hardy.launch.schedulers.script import JobRequest, quote, write_script

TITLE = "Grid Engine"

_ARRAY = re.compile(r"(?P<tasks>[1-9]\d*(-\d+(:\d+)?)?)(%(?P<at_once>\d+))?")
_CONFLICTS = {
    r"-r\s+n": "the job could not be rescheduled",
    r"-pe\s": "use --pe, and hardy works out the slots",
    r"-t\s": "use --array",
}


def script(request: JobRequest) -> str:
    _check(request)
    array = _ARRAY.fullmatch(request.array or "")
    values = {
        "-S": "/bin/bash",
        "-N": request.name,
        "-pe": request.parallel_environment and f"{request.parallel_environment} {_slots(request)}",
        "-l": ",".join(_resources(request)),
        "-q": request.queue,
        "-A": request.account,
        "-t": array and array["tasks"],
        "-tc": array and array["at_once"],
        "-o": "$JOB_NAME-$JOB_ID.$TASK_ID.out" if array else "$JOB_NAME-$JOB_ID.out",
    }
    options = [f"{flag} {value}" for flag, value in values.items() if value]
    directives = [f"#$ {option}" for option in [*options, "-cwd -V -j y -r y -notify", *request.options]]
    variables = [
        f"cpus_per_rank={request.cpus_per_rank or 1}",
        f"time_limit={request.seconds or ''} # h_rt in seconds. If empty, the ranks ask Grid Engine.",
    ]
    if request.gpu_resource != "gpu":
        variables.append(f"export HARDY_GPU_RESOURCE={request.gpu_resource}")
    exports = []
    if "LD_LIBRARY_PATH" in os.environ:
        exports.append(f"export LD_LIBRARY_PATH={quote(os.environ['LD_LIBRARY_PATH'])} # -V may omit this.")
    return write_script(request, "sge.sh", directives, variables, exports)


def _slots(request: JobRequest) -> int:
    return request.nodes * request.ranks_per_node * (request.cpus_per_rank or 1)


def _resources(request: JobRequest) -> list[str]:
    resources = [f"h_rt={request.seconds}"] if request.seconds else []
    if request.gpus_per_node:
        shares = {"YES": _slots(request), "HOST": request.nodes, "JOB": request.nodes}
        each = (
            request.gpus_per_node
            * request.nodes
            / shares.get(_counted_by(request.gpu_resource), request.nodes)
        )
        resources.append(f"{request.gpu_resource}={int(each * 1e6) / 1e6:g}")  # Never rounded up.
    return resources


def _counted_by(resource: str) -> str:
    """Whether a request is multiplied by the slots (YES, the usual case) or not."""
    if not shutil.which("qconf"):
        return "YES"
    for line in call("qconf", "-sc").splitlines():
        columns = line.split()
        if resource in columns[:2]:
            return columns[5]
    raise UsageError(
        f"This cluster has no resource '{resource}'. Find its name for GPUs in 'qconf -sc', "
        "and give that with --gpu-resource."
    )


def _check(request: JobRequest) -> None:
    if request.name[0].isdigit():
        raise UsageError(
            f"Grid Engine takes no job name that starts with a digit: '{request.name}'. Set --name."
        )
    if request.array and not _ARRAY.fullmatch(request.array):
        raise UsageError(
            f"--array '{request.array}' is not like 1-8, 2-8:2 or 1-8%2 (two at a time). "
            "Grid Engine counts tasks from 1 and takes one range."
        )
    if _slots(request) > 1 and not request.parallel_environment:
        known = []
        with suppress(UsageError):  # There is no qconf, or no environment.
            known = call("qconf", "-spl").split()
        choice = f"This cluster has: {', '.join(known)}." if known else "'qconf -spl' lists them."
        raise UsageError(
            f"A job of {_slots(request)} slots needs a parallel environment: add --pe NAME. {choice}"
        )
    for option in request.options:
        for pattern, why in _CONFLICTS.items():
            if re.search(rf"(^|\s){pattern}", option):
                raise UsageError(f"Leave out --option '{option}': {why}.")
        if request.seconds and re.search(r"\b[hs]_rt=", option):
            raise UsageError(f"--time and --option '{option}' both set the time limit. Keep one of them.")


def submit(request: JobRequest, file: Path) -> str:
    """Queue the job, and return its number."""
    if request.nodes > 1 and request.parallel_environment:
        _check_spans_hosts(request.parallel_environment)
    # With -w e, a job that no queue could ever run is refused instead of pending for ever.
    verify = [] if any(re.search(r"(^|\s)-w\s", option) for option in request.options) else ["-w", "e"]
    if request.gpus_per_node:  # -V would pass on this machine's.
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    answer = call("qsub", "-terse", *verify, str(file), find_effect=lambda: _find_job(file))
    return answer.split()[-1].partition(".")[0]


def _find_job(file: Path) -> str:
    with suppress(Refused):  # There is no job at all.
        for details in call("qstat", "-j", "*").split("job_number:")[1:]:
            if file.name in details:
                return details.split()[0]
    return ""


def after_submitting(job: str) -> tuple[str, str]:
    """How the job goes on, and how to cancel it."""
    return "It reschedules itself", f"qdel {job}"


def _check_spans_hosts(environment: str) -> None:
    found = dict(re.findall(r"(?m)^(\w+)\s+(\S+)", call("qconf", "-sp", environment)))
    if found.get("allocation_rule") == "$pe_slots" or found.get("control_slaves") != "TRUE":
        raise UsageError(
            f"Parallel environment '{environment}' cannot start ranks on several hosts. Choose one with "
            "'control_slaves TRUE' and an allocation_rule other than $pe_slots (see 'qconf -sp NAME')."
        )


def log_name(request: JobRequest, job: str) -> str | None:
    if any(re.search(r"(^|\s)-(o|wd|N)\s", option) for option in request.options):
        return None
    return f"{request.name}-{job}{'.TASK' if request.array else ''}.out"

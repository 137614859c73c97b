"""`hardy submit`: write a job script that requeues itself, and queue it."""

import argparse
import math
import os
import re
import secrets
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from hardy.doctor.folder import quick_checks
from hardy.durations import parse_duration
from hardy.errors import UsageError
from hardy.launch.flags import build_parser
from hardy.launch.requeue import MAX_IDLE_REQUEUES
from hardy.launch.schedulers import sge, slurm
from hardy.launch.schedulers.script import JobRequest
from hardy.reporting.console import say
from hardy.text import printable

_SCHEDULERS = {"slurm": slurm, "sge": sge}
_RAW_FLAGS = ("--option", "--run-option")
_CLEARS_ENVIRONMENT = {"-e", "--cleanenv", "-C", "--containall", "--compat"}


def main(argv: Sequence[str]) -> int:
    arguments = _parser().parse_args(_join_raw_values(argv))
    scheduler = _SCHEDULERS[arguments.scheduler]
    request = _request(arguments)
    text = scheduler.script(request)
    if arguments.print:
        sys.stdout.buffer.write(os.fsencode(text))
        return 0
    if not arguments.module:
        _check_compiles(arguments.command[0], request)
    draft = _make_job_folder() / f"{request.name}-{secrets.token_hex(6)}.sh"  # A name to find the job by.
    for finding in quick_checks(_run_dir(arguments.command)):
        say(f"WARNING: {finding.text} {finding.fix}")
    try:
        draft.touch(mode=0o700)  # Arguments may hold credentials.
        draft.write_bytes(os.fsencode(text))
        job = scheduler.submit(request, draft)
        print(job, flush=True)
        copy = draft.rename(draft.with_name(f"{request.name}-{job}.sh"))
    finally:
        draft.unlink(missing_ok=True)
    how, cancel = scheduler.after_submitting(job)
    summary = [
        f"hardy: submitted job {job}. {how} until the run has finished.",
        f"  log:    {scheduler.log_name(request, job) or 'where your --option puts it'}",
        f"  script: {copy}",
        f"  cancel: {cancel}",
    ]
    print(printable("\n".join(summary)), file=sys.stderr)
    return 0


def _run_dir(command: Sequence[str]) -> str:
    """The run folder, if the command names it plainly. Otherwise this folder, which holds the default one."""
    named = [word.partition("=")[2] for word in command if word.startswith("trainer.run_dir=")]
    return named[-1] if named and not re.search(r"\$|://", named[-1]) else "."


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hardy submit",
        description="Queue a job that requeues itself until its run has finished, and print its number.",
    )
    schedulers = parser.add_subparsers(dest="scheduler", required=True)
    for name, scheduler in _SCHEDULERS.items():
        usage = f"hardy submit {name} [options] SCRIPT [its arguments]"
        _add_options(schedulers.add_parser(name, help=scheduler.TITLE, usage=usage, allow_abbrev=False), name)
    return parser


def _add_options(parser: argparse.ArgumentParser, scheduler: str) -> None:
    add = parser.add_argument
    add("--nodes", "--nnodes", type=_count, default=1, metavar="N", help="default: 1")
    add("--nproc-per-node", type=_count, metavar="N", help="ranks on each node; default: one a GPU, or 1")
    add("--gpus-per-node", type=_count, default=0, metavar="N", help="default: none")
    add("--cpus-per-rank", type=_count, metavar="N", help="for a rank and its loader workers")
    add("--time", metavar="DURATION", help="the limit of each allocation, such as 4h or 12:00:00")
    add("--partition", "--queue", dest="queue", metavar="NAME", help="default: the cluster's")
    add("--account", metavar="NAME", help="the account to charge")
    add("--name", help="of the job and its log; default: the script's")
    add("--array", metavar="RANGE", help="such as 1-8, or 1-8%%2 for two at a time")
    if scheduler == "sge":
        add("--pe", metavar="NAME", help="the parallel environment, for more than one slot")
        add("--gpu-resource", metavar="NAME", help="this cluster's name for GPUs; default: gpu")
    parser.set_defaults(pe=None, gpu_resource="gpu")
    add("--standby", action="store_true", help="do the next start-up while the job trains")
    add("--setup", action="append", default=[], metavar="LINE", help="shell code to run first; repeatable")
    add("--container", default="", metavar="COMMAND", help="such as 'apptainer exec --nv hardy.sif'")
    add("--option", action="append", default=[], metavar="TEXT", help="a raw scheduler option; repeatable")
    add("--run-option", action="append", default=[], metavar="FLAG", help="one for hardy run; repeatable")
    add(
        "--max-idle-requeues",
        type=_count,
        default=MAX_IDLE_REQUEUES,
        metavar="N",
        help="give up after so many requeues in a row without progress; default: %(default)s",
    )
    add("-m", "--module", action="store_true", help="SCRIPT is a module, as in python -m")
    add("--print", action="store_true", help="show the job script instead of submitting it")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def _join_raw_values(argv: Sequence[str]) -> list[str]:
    """Join `--option --mem=8G` into one word, since argparse would take the value for an option."""
    words, position = list(argv), 1
    while position < len(words) - 1 and words[position].startswith("-") and words[position] != "--":
        flag = words[position]
        if flag in _RAW_FLAGS:
            words[position : position + 2] = [f"{flag}={words[position + 1]}"]
        stands_alone = "=" in words[position] or flag in ("-m", "--module", "--print", "--standby")
        position += 1 if stands_alone else 2
    return words


def _request(arguments: argparse.Namespace) -> JobRequest:
    if arguments.command[:1] == ["--"]:
        del arguments.command[0]
    script = _check_script(arguments)
    stem = script.rpartition(".")[2] if arguments.module else Path(script).stem
    ranks = arguments.nproc_per_node or arguments.gpus_per_node or 1
    if ranks > arguments.gpus_per_node > 0:
        raise UsageError(
            f"{ranks} ranks on a node need {ranks} GPUs, and --gpus-per-node is {arguments.gpus_per_node}. "
            "Leave out --nproc-per-node to get one rank for each GPU."
        )
    _check_directive_values(arguments)
    _check_setup(arguments.setup)
    return JobRequest(
        name=arguments.name or re.sub(r"^(?![A-Za-z])", "job", re.sub(r"[^A-Za-z0-9_.-]", "_", stem)),
        folder=_current_folder(),
        train=(
            *_launcher_flags(arguments.run_option + ["--standby"] * arguments.standby),
            *["--module"] * arguments.module,
            *arguments.command,
        ),
        nodes=arguments.nodes,
        ranks_per_node=ranks,
        max_idle_requeues=arguments.max_idle_requeues,
        cpus_per_rank=arguments.cpus_per_rank,
        gpus_per_node=arguments.gpus_per_node,
        seconds=_seconds(arguments.time),
        queue=arguments.queue,
        account=arguments.account,
        array=arguments.array,
        setup=tuple(arguments.setup),
        container=_container(arguments.container),
        options=tuple(arguments.option),
        parallel_environment=arguments.pe,
        gpu_resource=arguments.gpu_resource,
    )


def _check_script(arguments: argparse.Namespace) -> str:
    if not arguments.command:
        raise UsageError(
            f"Name the script to run, as in: hardy submit {arguments.scheduler} --time 4h train.py"
        )
    script: str = arguments.command[0]
    if re.fullmatch(r"python[\d.]*|torchrun|srun|hardy", script) and not arguments.module:
        raise UsageError(f"Leave out '{script}' and name only the script: the job starts it with hardy run.")
    # A container has files of its own, and set-up lines may change the folder.
    if not (arguments.module or arguments.container or arguments.setup or os.path.isfile(script)):
        raise UsageError(f"There is no file '{script}' in {os.getcwd()}.")
    return script


def _check_compiles(script: str, request: JobRequest) -> None:
    """A typo should not have to wait its turn in the queue."""
    if script.endswith(".py") and os.path.isfile(script) and not (request.container or request.setup):
        try:
            compile(Path(script).read_bytes(), script, "exec", dont_inherit=True)
        except (SyntaxError, ValueError, OSError) as error:
            raise UsageError(f"Python cannot load {script}, so nothing was queued: {error}") from None


def _check_directive_values(arguments: argparse.Namespace) -> None:
    """Allow only plain names in directives, which schedulers read with quoting rules of their own."""
    names = {
        "--name": (arguments.name, r"\w[\w.+-]*"),
        "--partition": (arguments.queue, r"[\w*@][\w.,@*+-]*"),
        "--account": (arguments.account, r"\w[\w.:@/+-]*"),
        "--pe": (arguments.pe, r"\w[\w.*+-]*"),
        "--gpu-resource": (arguments.gpu_resource, r"\w[\w.-]*"),
    }
    for flag, (value, pattern) in names.items():
        if value is not None and not re.fullmatch(pattern, value, re.ASCII):
            raise UsageError(f"{flag} {value!r} is not a plain name. Use letters, digits, '_', '.' and '-'.")
    for first, last in re.findall(r"(\d+)-(\d+)", arguments.array or ""):
        if int(first) > int(last):
            raise UsageError(f"--array {first}-{last} counts down. Write {last}-{first}.")
    for option in arguments.option:
        if not option.startswith("-") or not option.isprintable():
            raise UsageError(
                f"--option {option!r} must be one line that starts with '-', "
                "such as '--mem=32G' or '-l h_vmem=8G'."
            )


def _check_setup(lines: Sequence[str]) -> None:
    for line in lines:
        checked = subprocess.run(["bash", "-n"], input=os.fsencode(line), capture_output=True)
        if checked.returncode or checked.stderr or line.endswith("\\"):
            detail = os.fsdecode(checked.stderr).strip() or "it ends in a backslash"
            raise UsageError(f"--setup {line!r} is not valid shell code by itself: {detail}")


def _launcher_flags(options: Sequence[str]) -> list[str]:
    words = [word for option in options for word in _split("--run-option", option)]
    if build_parser().parse_args([*words, "SCRIPT"]).script != ["SCRIPT"]:
        raise UsageError(f"--run-option takes only flags of hardy run, not {shlex.join(words)!r}.")
    return words


def _seconds(time: str | None) -> int | None:
    if time is None:
        return None
    try:
        seconds = math.ceil(parse_duration(time))
    except ValueError as error:
        raise UsageError(f"--time: {error}") from None
    if not seconds:
        raise UsageError("--time is zero. Leave it out to get the queue's own limit.")
    return seconds


def _container(command: str) -> tuple[str, ...]:
    words = [os.path.expanduser(word) for word in _split("--container", command)]
    if len(words) == 1 and words[0].endswith(".sif"):
        raise UsageError(f"--container takes a whole command: --container 'apptainer exec --nv {words[0]}'")
    if words and os.path.basename(words[0]) in ("apptainer", "singularity"):
        if clearing := _CLEARS_ENVIRONMENT.intersection(words):
            raise UsageError(
                f"Leave {min(clearing)} out of --container: the ranks need the job's environment."
            )
        for image in (word for word in words if word.endswith(".sif") and "://" not in word):
            if not os.path.exists(image):
                raise UsageError(
                    f"There is no image '{image}'. --container is not shell code: '$' stays '$'."
                )
    return tuple(words)


def _split(flag: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"{flag} {text!r} cannot be split into words: {error}.") from None


def _current_folder() -> str:
    """The folder as the shell names it. Behind a link such as /home, the nodes may have another mount."""
    named = os.environ.get("PWD", "")
    return named if os.path.isabs(named) and os.path.realpath(named) == os.getcwd() else os.getcwd()


def _make_job_folder() -> Path:
    folder = Path(".hardy")
    try:
        folder.mkdir(exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
    except OSError as error:
        raise UsageError(
            f"The job keeps its log and notes in {os.getcwd()}, which cannot be written ({error.strerror}). "
            "Submit from a folder of your own that the nodes share."
        ) from None
    return folder

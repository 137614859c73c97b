"""The flags of `hardy run`: torchrun's and a few more. torch is imported only to count GPUs."""

import argparse
import os
import re
import shutil
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from hardy.durations import parse_duration
from hardy.errors import UsageError
from hardy.launch.event_loop import import_torch
from hardy.launch.restart_policy import RestartLimits

_RENDEZVOUS_NUMBERS = (
    "join_timeout",
    "timeout",
    "last_call_timeout",
    "close_timeout",
    "heartbeat_timeout",
    "read_timeout",
    "keep_alive_interval",
    "keep_alive_max_attempt",
)


@dataclass(frozen=True)
class Program:
    """What each rank runs."""

    target: str
    """A script, a module's name or an executable."""
    args: tuple[str, ...]
    is_module: bool = False
    command: tuple[str, ...] = ()
    """Set where it cannot run in this interpreter: everything that comes before `args`."""

    @property
    def first_import_path(self) -> str:
        """What Python puts first in `sys.path` for it."""
        if self.is_module:
            return os.getcwd()
        return os.path.dirname(os.path.realpath(self.target))


@dataclass(frozen=True)
class RendezvousConfig:
    """Where and how several nodes find each other."""

    min_nodes: int
    max_nodes: int
    host: str
    port: int
    node_rank: int | None
    """Set for a static rendezvous."""
    is_host: bool | None
    local_addr: str | None
    settings: dict[str, float]


@dataclass(frozen=True)
class LogFlags:
    folder: str | None
    redirects: str
    tee: str
    shown_ranks: frozenset[int] | None
    stdout_filters: tuple[str, ...]
    stderr_filters: tuple[str, ...]
    specs: str | None
    prefix: str


@dataclass(frozen=True)
class Flags:
    program: Program
    ranks: int
    """On this node."""
    rendezvous: RendezvousConfig | None
    """None for a job on one node."""
    run_id: str
    role: str
    limits: RestartLimits
    monitor_interval: float
    shutdown_timeout: float
    extra_signals: tuple[signal.Signals, ...]
    fresh: bool
    standby: bool
    snapshots: bool
    preload: tuple[str, ...]
    logs: LogFlags
    numa_binding: str | None
    virtual_local_rank: bool
    event_log_handler: str


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See 'hardy run --help'.")

    def flag(self, name: str, *short: str, **options: Any) -> None:
        """Add a flag as torchrun does: with dashes or underscores, and a default from the variable PET_<NAME>."""
        underscored = name.replace("-", "_")
        if (given := os.environ.get(f"PET_{underscored.upper()}")) is not None:
            options["default"] = given not in ("", "0") if options.get("action") == "store_true" else given
        self.add_argument(*short, f"--{name}", **options)
        if underscored != name:
            options["help"] = argparse.SUPPRESS
            self.add_argument(f"--{underscored}", **options)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="hardy run",
        usage="hardy run [flags] train.py [args]",
        description="Launch a script, and restart it when a rank is lost. The flags are torchrun's.",
    )
    flag = parser.flag
    flag("nproc-per-node", default="1", metavar="N", help="ranks on this node, or gpu, cpu or auto")
    flag("nnodes", default="1", metavar="N|MIN:MAX", help="how many nodes")
    flag(
        "rdzv-backend",
        metavar="static|c10d",
        help="how nodes find each other; MIN:MAX means c10d, else static",
    )
    flag("rdzv-endpoint", default="", metavar="HOST:PORT", help="the node that the others connect to")
    flag("rdzv-id", default="none", metavar="ID", help="tells jobs apart that share an endpoint")
    flag("rdzv-conf", default="", metavar="KEY=VALUE,...", help="time-outs of the rendezvous, and is_host")
    flag("standalone", action="store_true", help="one node, whatever the flags above say")
    flag("node-rank", type=int, default=0, metavar="N", help="this node's place (static)")
    flag("master-addr", default="127.0.0.1", metavar="HOST", help="node 0's address (static)")
    flag("master-port", type=int, default=29500, metavar="PORT", help="node 0's port (static)")
    flag("local-addr", metavar="HOST", help="this node's address, as the others reach it")
    flag("max-restarts", type=int, metavar="N", help="default: no limit while the run makes progress")
    parser.add_argument(
        "--preload",
        action="append",
        default=[],
        metavar="MODULE,...",
        help="import once, not on each restart",
    )
    parser.add_argument("--standby", action="store_true", help="do the next start-up while the job trains")
    parser.add_argument("--no-snapshots", action="store_true", help="keep no copy of the state in memory")
    # These abbreviations of --standalone are older than --standby.
    parser.add_argument("--stan", "--stand", dest="standalone", action="store_true", help=argparse.SUPPRESS)
    flag("max-crashes-per-host", type=int, metavar="N", help="exit 75 when one host has caused so many")
    flag(
        "start-method",
        choices=["forkserver", "fork", "spawn"],
        help="spawn starts every rank as a new process",
    )
    flag("module", "-m", action="store_true", help="run a module, as python -m does")
    flag("no-python", action="store_true", help="run an executable")
    flag("run-path", action="store_true", help="run a Python script, even with --no-python")
    flag("shutdown-timeout", metavar="TIME", help="how long ranks get to save (30m)")
    flag("signals-to-handle", default="", metavar="SIGNAL,...", help="more signals to forward")
    flag("monitor-interval", type=float, default=0.1, metavar="SECONDS", help="exits are seen at once")
    flag("log-dir", metavar="DIR", help="where redirected output goes")
    flag("redirects", "-r", default="0", metavar="STREAMS", help="1 stdout, 2 stderr, 3 both; or 0:1,1:3")
    flag("tee", "-t", default="0", metavar="STREAMS", help="the same, but also shown")
    flag("local-ranks-filter", default="", metavar="N,...", help="show only these ranks' output")
    flag("duplicate-stdout-filters", default="", metavar="TEXT,...", help="copy such teed lines to a file")
    flag("duplicate-stderr-filters", default="", metavar="TEXT,...", help="the same for stderr")
    flag("logs-specs", metavar="NAME", help="a torchrun.logs_specs entry point")
    flag("log-line-prefix-template", metavar="TEXT", help="for teed lines, such as '${hostname}:${rank}: '")
    flag("print-completion", help=argparse.SUPPRESS)
    flag("role", default="default", help="the name in log prefixes")
    flag("event-log-handler", default="null", choices=["null", "console"], help="for torch's agent events")
    flag("numa-binding", choices=["node", "socket", "exclusive", "core-complex"], help="cores near the GPU")
    flag("virtual-local-rank", action="store_true", help="each rank sees only its own GPU, as device 0")
    parser.add_argument("script", nargs=argparse.PARSER, help="the script, and then its own arguments")
    return parser


def parse_flags(argv: Sequence[str]) -> Flags:
    args = build_parser().parse_args(argv)
    if args.print_completion:
        raise UsageError("--print-completion is for torchrun itself. hardy has no shell completion.")
    if args.max_restarts is not None and args.max_restarts < 0:
        raise UsageError("--max-restarts cannot be negative. Leave it out for no limit.")
    if args.max_crashes_per_host is not None and args.max_crashes_per_host < 1:
        raise UsageError("--max-crashes-per-host must be at least 1. Leave it out for no limit.")
    if not 0 < args.monitor_interval < float("inf"):
        raise UsageError("--monitor-interval must be a positive number of seconds.")
    try:
        given = args.shutdown_timeout or os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30m")
        shutdown_timeout = parse_duration(given)
    except ValueError as error:
        raise UsageError(f"--shutdown-timeout: {error}") from None
    program = _program(args)
    if args.standby and program.command:
        raise UsageError(
            "--standby needs a script that runs in the launcher's own Python. Drop --no-python, or unset PYTHON_EXEC."
        )
    return Flags(
        program=program,
        ranks=_ranks(args.nproc_per_node),
        rendezvous=None if args.standalone else _rendezvous(args),
        run_id=args.rdzv_id or "none",
        role=args.role,
        limits=RestartLimits(args.max_restarts, args.max_crashes_per_host),
        monitor_interval=args.monitor_interval,
        shutdown_timeout=shutdown_timeout,
        extra_signals=tuple(map(_signal, split_list(args.signals_to_handle))),
        fresh=args.start_method == "spawn",
        standby=args.standby,
        snapshots=not args.no_snapshots,
        preload=tuple(map(_module_name, split_list(",".join(args.preload)))),
        logs=_logs(args),
        numa_binding=args.numa_binding,
        virtual_local_rank=args.virtual_local_rank,
        event_log_handler=args.event_log_handler,
    )


def split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _program(args: argparse.Namespace) -> Program:
    target, *rest = args.script[1:] if args.script[0] == "--" else args.script
    if args.no_python and not args.run_path:
        if args.module:
            raise UsageError("-m runs a Python module, so it does not go with --no-python. Drop one of them.")
        if not shutil.which(target):
            raise UsageError(f"'{target}' is not an executable file, nor a command on the PATH.")
        return Program(target, tuple(rest), command=(target,))
    if args.module:
        _module_name(target)
    elif not os.path.exists(target):
        hint = "Leave out 'python'." if target.startswith("python") else "For a module, use -m."
        raise UsageError(f"There is no script '{target}' in {os.getcwd()}. {hint}")
    python = os.environ.get("PYTHON_EXEC", sys.executable)
    if python == sys.executable:
        return Program(target, tuple(rest), args.module)
    if not shutil.which(python):
        raise UsageError(f"PYTHON_EXEC is '{python}', which is not an executable. Correct it or unset it.")
    command = (python, "-u", "-m", target) if args.module else (python, "-u", target)
    return Program(target, tuple(rest), args.module, command)


def _module_name(name: str) -> str:
    if name.endswith(".py") or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", name):
        raise UsageError(f"'{name}' is not the name of a module. Write it as you would after 'import'.")
    return name


def _ranks(text: str) -> int:
    if text in ("gpu", "auto"):
        if gpus := import_torch().cuda.device_count():
            return int(gpus)
        if text == "gpu":
            raise UsageError("--nproc-per-node=gpu, but torch sees no GPU here. Give a number of ranks.")
    if text in ("cpu", "auto"):
        return len(os.sched_getaffinity(0))
    if not text.isdecimal() or int(text) < 1:
        raise UsageError(f"--nproc-per-node is '{text}'. Give a positive number, or gpu, cpu or auto.")
    return int(text)


def _rendezvous(args: argparse.Namespace) -> RendezvousConfig | None:
    counts = re.fullmatch(r"(\d+)(?::(\d+))?", args.nnodes)
    least, most = (int(counts[1]), int(counts[2] or counts[1])) if counts else (0, 0)
    if not 0 < least <= most:
        raise UsageError(f"--nnodes is '{args.nnodes}'. Give a positive number, or a range such as 2:4.")
    backend = args.rdzv_backend or ("static" if least == most else "c10d")
    if backend not in ("static", "c10d"):
        raise UsageError(f"--rdzv-backend is '{backend}'. hardy run has static and c10d.")
    if backend == "static" and not 0 <= args.node_rank < most:
        raise UsageError(f"--node-rank is {args.node_rank}, but with --nnodes={most} it is 0 to {most - 1}.")
    if most == 1:
        return None
    if backend == "static" and least != most:
        raise UsageError("A range of --nnodes needs --rdzv-backend=c10d and --rdzv-endpoint=HOST:PORT.")
    if backend == "c10d" and not args.rdzv_endpoint:
        raise UsageError(
            "Several nodes need --rdzv-endpoint=HOST:PORT, the same on each, naming one of them."
        )
    if args.rdzv_endpoint:
        host, port = _endpoint(args.rdzv_endpoint, 29400 if backend == "c10d" else args.master_port)
    else:
        host, port = _endpoint(args.master_addr, args.master_port)
    settings, is_host = _rendezvous_settings(args.rdzv_conf)
    if backend == "static":
        return RendezvousConfig(
            least, most, host, port, args.node_rank, args.node_rank == 0, args.local_addr, settings
        )
    return RendezvousConfig(least, most, host, port, None, is_host, args.local_addr, settings)


def _endpoint(text: str, default_port: int) -> tuple[str, int]:
    parts = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+))(?::(\d+))?", text.strip())
    port = int(parts[3] or default_port) if parts else 0
    if not parts or not 0 < port < 65536:
        raise UsageError(f"'{text}' is no endpoint for several nodes. Give HOST:PORT, with a port above 0.")
    return parts[1] or parts[2], port


def _rendezvous_settings(text: str) -> tuple[dict[str, float], bool | None]:
    settings, is_host = {}, None
    for item in split_list(text):
        key, _, value = (part.strip() for part in item.partition("="))
        if key == "is_host" and value.lower() in ("1", "true", "t", "yes", "y", "0", "false", "f", "no", "n"):
            is_host = value.lower()[0] in "1ty"
        elif key in _RENDEZVOUS_NUMBERS and re.fullmatch(r"\d+(\.\d+)?", value) and float(value) > 0:
            settings["join_timeout" if key == "timeout" else key] = float(value)
        else:
            raise UsageError(
                f"--rdzv-conf has '{item}'. It takes is_host=0 or 1, and positive numbers for "
                f"{', '.join(_RENDEZVOUS_NUMBERS)}."
            )
    return settings, is_host


def _signal(name: str) -> signal.Signals:
    number = signal.Signals.__members__.get("SIG" + name.upper().removeprefix("SIG"))
    if number is None or number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD):
        raise UsageError(f"--signals-to-handle has '{name}', which is no signal that can be forwarded.")
    return number


def _logs(args: argparse.Namespace) -> LogFlags:
    for name, streams in (("--redirects", args.redirects), ("--tee", args.tee)):
        if not re.fullmatch(r"[0-3]|\d:[0-3](,\d:[0-3])*", streams):
            raise UsageError(f"{name} is '{streams}'. Give 1 (stdout), 2 (stderr), 3 (both), or 0:1,1:3.")
    shown = split_list(args.local_ranks_filter)
    if not all(rank.isdecimal() for rank in shown):
        raise UsageError(f"--local-ranks-filter is '{args.local_ranks_filter}'. Give numbers, such as 0,1.")

    def filters(text: str) -> tuple[str, ...]:
        return tuple(item.replace("\0", ",") for item in text.replace(",,", "\0").split(",") if item)

    return LogFlags(
        folder=args.log_dir,
        redirects=args.redirects,
        tee=args.tee,
        shown_ranks=frozenset(map(int, shown)) or None,
        stdout_filters=filters(args.duplicate_stdout_filters),
        stderr_filters=filters(args.duplicate_stderr_filters),
        specs=args.logs_specs,
        prefix=args.log_line_prefix_template
        or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "[$role_name$local_rank]:"),
    )

"""The `hardy` command. Each subcommand is a module with `main(argv) -> int`, imported only when used."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from hardy.config.typos import is_typo
from hardy.errors import UsageError
from hardy.launch.exits import exit_on_error

COMMANDS = {
    "run": "launch a script, and restart it when a rank is lost",
    "submit": "queue a job on SLURM or Grid Engine that requeues itself",
    "doctor": "check what a long job depends on, here or on all of a job's nodes",
    "status": "say how a run, or a folder of runs, is doing",
    "events": "list what happened to a run",
    "stop": "ask a run to save and stop",
    "verify": "list a run's checkpoints and check them",
    "export": "write a checkpoint's weights as a plain file",
    "replay": "run one batch again, and find the samples that break it",
    "report": "write a report on a run as one HTML page",
    "drill": "check that a script survives faults with identical results",
}


def main(argv: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print("usage: hardy COMMAND [--help] ...\n")
        print("\n".join(f"  {name:<8}{summary}" for name, summary in COMMANDS.items()))
        return 0
    if command == "--version":
        from importlib.metadata import version

        print(f"hardy {version('hardy')}")
        return 0
    with exit_on_error():
        if command not in COMMANDS:
            close = [known for known in COMMANDS if is_typo(command, known)]
            hint = f"Did you mean '{close[0]}'?" if close else "Run 'hardy --help' for the list."
            raise UsageError(f"There is no command '{command}'. {hint}")
        try:
            return int(import_module(f"hardy.cli.{command}").main(rest))
        except BrokenPipeError:  # As in `hardy events RUN | head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0

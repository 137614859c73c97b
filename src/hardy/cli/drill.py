"""`hardy drill`: check that a script survives faults with identical results."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hardy.cli.output import show
from hardy.diagnosis.drill.launching import launch
from hardy.diagnosis.drill.plan import FEWEST_STEPS
from hardy.diagnosis.drill.runner import Drill
from hardy.errors import UsageError
from hardy.launch.flags import parse_flags
from hardy.system import require_linux


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "hardy drill",
        usage="hardy drill [options] train.py [args]",
        description="Run a script briefly, undisturbed and then with kills, a preemption and a damaged "
        "checkpoint, and compare the two bit for bit. Its own run folder is not touched.",
    )
    add = parser.add_argument
    add("--nproc-per-node", "--nproc_per_node", default="1", metavar="N", help="ranks, or gpu, cpu or auto")
    add("--steps", type=int, default=12, metavar="N", help="how long each run is (12)")
    add("--whole-epochs", action="store_true", help="do not end each epoch after a third of the steps")
    add("--scratch", metavar="DIR", help="where the runs go; default: the temporary folder")
    add("--keep", action="store_true", help="leave the runs and their logs there")
    add("--start-method", choices=["forkserver", "spawn"], help="as for hardy run")
    add("-m", "--module", action="store_true", help="run a module, as python -m does")
    add("script", nargs=argparse.PARSER, help="the script, and then its own arguments")
    return parser


def main(argv: Sequence[str]) -> int:
    args = build_parser().parse_args(argv)
    require_linux("hardy drill", "Run it on the cluster.")
    if args.steps < FEWEST_STEPS:
        raise UsageError(f"--steps must be at least {FEWEST_STEPS}, to leave room for the faults.")
    options = [f"--nproc-per-node={args.nproc_per_node}"]
    options += [f"--start-method={args.start_method}"] if args.start_method else []
    flags = parse_flags(["--standalone", *options, *["-m"] * args.module, *args.script])
    scratch = _make_scratch(args.scratch)
    try:
        start = partial(launch, flags=flags, options=options)
        drill = Drill(
            flags.program,
            flags.ranks,
            args.steps,
            scratch,
            args.keep,
            start,
            _show_now,
            not args.whole_epochs,
        )
        return int(not drill.run())
    finally:
        if args.keep:
            show(f"The runs and their logs are in {scratch}.")
        else:
            shutil.rmtree(scratch, ignore_errors=True)


def _make_scratch(parent: str | None) -> Path:
    if parent and "://" in parent:
        raise UsageError("--scratch must be a folder on a file system, not a URL.")
    try:
        if parent:
            Path(parent).mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="hardy-drill-", dir=parent)).resolve()
    except OSError as error:
        raise UsageError(f"Cannot make a scratch folder: {error}. Name another with --scratch.") from None


def _show_now(text: str) -> None:
    show(text)
    sys.stdout.flush()

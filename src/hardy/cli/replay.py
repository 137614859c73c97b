"""`hardy replay`: run one batch again, and find the samples that break it."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hardy.cli.output import one_line, show
from hardy.diagnosis.replay.target import RecordedRun, Target
from hardy.durations import parse_duration
from hardy.errors import UsageError
from hardy.rundir.search import explaining_storage_errors, find_run
from hardy.rundir.status import is_prediction
from hardy.system import hardy_command
from hardy.text import abbreviate

if TYPE_CHECKING:
    from hardy.diagnosis.replay.batch_diagnosis import Report

_MOST_FAULTS_SHOWN = 5


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "hardy replay",
        usage="hardy replay RUN [options] [-- train.py [args]]",
        description="Run one batch again, by default that of the latest fault, and find the samples that "
        "break it. The run is not changed. Exit code 1 means that something failed.",
    )
    parser.add_argument("run", metavar="RUN")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--step", type=int, metavar="N", help="the batch after N finished steps")
    which.add_argument("--fault", type=int, metavar="N", help="a fault, by its number in --list")
    which.add_argument("--list", action="store_true", help="only list the recorded faults")
    parser.add_argument("--loader", metavar="NAME", help="train (the default), val or val/KEY")
    parser.add_argument("--rank", type=int, metavar="N", help="only this rank's share")
    parser.add_argument(
        "--checkpoint", metavar="WHICH", help="a step, latest, best or a path; default: the nearest"
    )
    parser.add_argument(
        "--timeout", metavar="TIME", help="what counts as a hang; default: the run's settings"
    )
    parser.add_argument("--pdb", action="store_true", help="debug the first failure")
    return parser


def main(argv: Sequence[str]) -> int:
    cut = argv.index("--") if "--" in argv else len(argv)
    args, script = build_parser().parse_args(argv[:cut]), argv[cut + 1 :]
    with explaining_storage_errors(args.run):
        if is_prediction(run := find_run(args.run)):
            raise UsageError(
                f"{run.parent} is a prediction, which cannot be replayed. For its bad samples and their errors, run: "
                f"hardy events {run.parent} --tracebacks"
            )
        record = RecordedRun(run)
    if args.list:
        for number, fault in enumerate(record.faults, 1):
            show(f"{number:>4}  step {fault.step:<7} {fault.loader:<8} {_first_line(fault.message)}")
        return 0
    target = record.target(args.step, args.loader, args.fault)
    ranks, timeout = _ranks(target, args.rank), _timeout(args.timeout)
    if "PYTHONHASHSEED" not in os.environ:  # As under `hardy run`, or sets would come in another order.
        os.execve(sys.executable, hardy_command("replay", *argv), os.environ | {"PYTHONHASHSEED": "0"})
    checkpoint = args.checkpoint
    if checkpoint and os.path.exists(checkpoint):
        checkpoint = os.path.abspath(checkpoint)
    program = record.enter_program(script)
    _introduce(target)
    from hardy.diagnosis.replay.ranks import Replay

    reports = Replay(target, program, not script, ranks, checkpoint, timeout, args.pdb, _show_now).run()
    return _conclude(target, reports)


def _ranks(target: Target, only: int | None) -> list[int]:
    """The ranks to replay. Those that recorded a fault come first."""
    if only is not None and not 0 <= only < target.ranks:
        raise UsageError(f"There is no rank {only}: step {target.step} ran on {target.ranks} rank(s).")
    with_faults = {fault.rank for fault in target.faults}
    return sorted(range(target.ranks), key=lambda rank: rank not in with_faults) if only is None else [only]


def _timeout(given: str | None) -> float | None:
    try:
        return None if given is None else parse_duration(given)
    except ValueError as error:
        raise UsageError(f"--timeout: {error}") from None


def _introduce(target: Target) -> None:
    what = "step" if target.loader == "train" else f"the {target.loader} loader at step"
    show(f"Replaying {what} {target.step} of {target.run}, which had {target.ranks} rank(s).")
    messages = list(dict.fromkeys(_first_line(fault.message) for fault in target.faults))
    for message in messages[-_MOST_FAULTS_SHOWN:]:
        _show_now(f"Recorded: {message}")


def _conclude(target: Target, reports: "list[Report]") -> int:
    show("")
    seen = [index for report in reports for index in report.seen]
    if (
        seen
        and len(reports) == target.ranks
        and (missing := _unique(i for i in target.samples() if i not in seen))
    ):
        show(
            f"WARNING: the run names sample {abbreviate(missing)}, which the rebuilt batch lacks. The data or the "
            "script has changed, or the order depends on something other than the seed and the epoch."
        )
    if culprits := _unique(index for report in reports for index in report.culprits):
        show(f"At fault: sample{'s' * (len(culprits) > 1)} {abbreviate(culprits, 64)}")
    elif any(report.has_failed for report in reports):
        show("It fails, and no sample is to blame.")
    else:
        why = " The cause has passed, or lies in the weights, the hardware or the ranks' collectives."
        show(f"Nothing fails.{why * bool(target.faults)}")
    return int(any(report.has_failed for report in reports))


def _unique(indices: Any) -> list[Any]:
    return sorted({repr(index): index for index in indices}.values(), key=lambda i: (len(repr(i)), repr(i)))


def _first_line(message: str) -> str:
    return one_line(message.partition("\n")[0])


def _show_now(text: str) -> None:
    show(text)
    sys.stdout.flush()

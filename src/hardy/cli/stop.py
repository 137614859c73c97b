"""`hardy stop`: ask a run to save and stop, from any machine that sees its folder."""

import argparse
import time
from collections.abc import Sequence

from hardy.cli.output import show
from hardy.errors import Failed, RunState, UsageError
from hardy.reporting.overview import read_overview
from hardy.rundir.search import explaining_storage_errors, find_run
from hardy.rundir.status import beat_seconds, is_prediction, request_stop
from hardy.rundir.storage import Folder, open_folder


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("hardy stop", description="Ask a run to save and stop after its step.")
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--wait", action="store_true", help="return when the run has stopped")
    args = parser.parse_args(argv)
    with explaining_storage_errors(args.run):
        run = find_run(args.run)
        if (named := run.parent if is_prediction(run) else run).path.startswith(
            f"{open_folder(args.run).path}/"
        ):
            raise UsageError(f"{args.run} is not a run, but holds one. To stop that, name it: {named}")
        overview = read_overview(run)
        if overview.state not in (RunState.RUNNING, RunState.INTERRUPTED):
            show(f"There is nothing to stop: {named} is already {overview.state}, at step {overview.step}.")
            return 0
        if overview.launch is None:
            raise Failed(f"{named} has no status to address the request to. If it is starting, try again.")
        # Also when it looks dead: its launcher may be about to restart it.
        request_stop(run, overview.launch)
        if overview.state is RunState.INTERRUPTED:
            show(f"{named} is not running. If its launcher restarts it, it will stop.")
            if job := overview.owner.job:
                show(
                    f"So will job {job}, or one that follows it. One that you have submitted since has to be cancelled."
                )
            return 0
        show(f"Asked {named} to save and stop. Start it again as before to resume.")
        return _wait(run, overview.launch) if args.wait else 0


def _wait(run: Folder, launch: str) -> int:
    while (overview := read_overview(run)).state is RunState.RUNNING:
        if overview.launch != launch:
            raise Failed(f"{run} has been started again, and the request was for the earlier job. Ask again.")
        time.sleep(beat_seconds(run) / 5)
    if overview.state not in (RunState.STOPPED, RunState.FINISHED):
        raise Failed(f"The run ended as {overview.state}, at step {overview.step}: {overview.reason}")
    show(f"It has {overview.state} at step {overview.step}.")
    return 0

"""`hardy status`: how a run, or a folder of runs, is doing."""

import argparse
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hardy.cli.output import one_line, show, show_json
from hardy.durations import format_duration
from hardy.errors import RunState
from hardy.records import to_json
from hardy.reporting.overview import Overview, describe, number, read_overview
from hardy.rundir.search import explaining_storage_errors, find_runs
from hardy.rundir.storage import open_folder

_COLUMNS = ("RUN", "STATE", "STEP", "ETA", "RESTARTS", "SKIPPED", "EXACT", "METRIC", "REASON")
_WIDEST_REASON = 60


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "hardy status", description="Say how a run, or a folder of runs, is doing."
    )
    parser.add_argument("runs", metavar="RUN", nargs="*", default=["runs"], help="the default is ./runs")
    parser.add_argument("--json", action="store_true", help="an object for a run, a list for several")
    args = parser.parse_args(argv)
    with explaining_storage_errors(" ".join(args.runs)):
        runs = [run for location in args.runs for run in find_runs(location)]
        # Reading may wait for an object store or for a heartbeat.
        with ThreadPoolExecutor(64) as pool:
            overviews = list(pool.map(read_overview, runs))
        parent = f"{open_folder(args.runs[0])}/" if len(args.runs) == 1 else ""
    is_one_run = len(runs) == 1 and not overviews[0].run.startswith(parent)
    if args.json:
        show_json(_as_json(overviews[0]) if is_one_run else list(map(_as_json, overviews)))
    else:
        show(_page(overviews[0]) if is_one_run else _table(overviews, parent))
    return 0


def _as_json(overview: Overview) -> dict[str, Any]:
    derived = {"eta_seconds": overview.eta_seconds, "exact": overview.exact, "next": overview.advice}
    stored = {key: value for key, value in to_json(overview).items() if key not in ("beat", "beat_seconds")}
    return {"run": overview.run} | stored | derived


def _page(overview: Overview) -> str:
    heading = f"{overview.run}: {overview.state}"
    if overview.state is not RunState.RUNNING and overview.time:
        heading += f", {format_duration(max(time.time() - overview.time, 0))} ago"
    indent = "\n" + " " * 14
    lines = [
        f"  {label:<12}" + text.strip().replace("\n", indent) for label, text in describe(overview).items()
    ]
    return "\n".join([heading, *lines])


def _table(overviews: list[Overview], parent: str) -> str:
    rows = [_COLUMNS, *(tuple(map(one_line, _row(overview, parent))) for overview in overviews)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _row(overview: Overview, parent: str) -> tuple[object, ...]:
    reason = "" if overview.state is RunState.FINISHED else (overview.reason or "").partition("\n")[0]
    return (
        overview.run.removeprefix(parent),
        overview.state,
        overview.steps,
        "-" if overview.eta_seconds is None else format_duration(overview.eta_seconds),
        sum(overview.restarts.values()),
        f"{overview.skipped_samples}/{overview.skipped_steps}",
        "-" if overview.is_prediction else {True: "yes", False: "no", None: "?"}[overview.exact],
        _headline_metric(overview),
        reason if len(reason) <= _WIDEST_REASON else f"{reason[: _WIDEST_REASON - 3]}...",
    )


def _headline_metric(overview: Overview) -> str:
    if overview.best:
        return f"best {overview.best.metric} {number(overview.best.value)}"
    name = next((name for name in overview.metrics if name.startswith("val/")), "train/loss")
    return f"{name} {number(overview.metrics[name])}" if name in overview.metrics else "-"

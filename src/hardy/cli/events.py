"""`hardy events`: what happened to a run, one line an event."""

import argparse
import sys
import textwrap
import time
from collections.abc import Sequence

from hardy.cli.output import one_line, show, show_json
from hardy.rundir.events import read_event_rows
from hardy.rundir.journal import Row
from hardy.rundir.search import explaining_storage_errors, find_run
from hardy.text import abbreviate, printable


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("hardy events", description="List what happened to a run.")
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--json", action="store_true", help="one object a line, with every key")
    parser.add_argument("--kind", action="append", default=[], help="only these, such as sample_dropped,end")
    parser.add_argument("--tracebacks", action="store_true", help="show tracebacks and stack dumps too")
    args = parser.parse_args(argv)
    with explaining_storage_errors(args.run):
        events = read_event_rows(find_run(args.run))
    # By attempt first: the next one may run on a host whose clock is behind.
    events.sort(key=lambda event: (event["attempt"], event["time"]))
    present = {event["kind"] for event in events}
    kinds = {kind for listed in args.kind for kind in listed.split(",")}
    if kinds and not kinds & present:
        print(printable(f"hardy: No such events. The run has: {', '.join(sorted(present))}"), file=sys.stderr)
    kinds = kinds or (present if args.json else present - {"timing"})
    for event in events:
        if event["kind"] not in kinds:
            continue
        if args.json:
            show_json(event)
            continue
        show(_line(event))
        if args.tracebacks and (details := event.get("traceback") or event.get("stacks")):
            show(textwrap.indent(str(details).rstrip(), "    "))
    return 0


def _line(event: Row) -> str:
    clock = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event["time"]))
    place = f"attempt {event['attempt']:<2} step {event['step']!s:<7} rank {event.get('rank')!s:<2}"
    samples = f" [samples {abbreviate(event['indices'])}]" if event.get("indices") else ""
    return f"{clock}  {place} {event['kind']:<18} {one_line(event.get('message', '') + samples)}".rstrip()

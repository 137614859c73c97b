"""`hardy doctor`: check what a long job depends on, before it waits in the queue."""

import argparse
import re
from collections.abc import Iterator, Sequence

from hardy.cli.output import one_line, show, show_json
from hardy.doctor import folder, nodes
from hardy.doctor.findings import Finding, Level, problem
from hardy.doctor.machine import check_machine
from hardy.doctor.scheduler import check_scheduler, find_scheduler
from hardy.records import to_json
from hardy.rundir.storage import Folder, open_folder


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "hardy doctor",
        description="Check what a long job depends on. In a job, it checks every node. "
        "The exit code is 1 if there is a problem.",
    )
    parser.add_argument("run", nargs="?", default="runs", metavar="RUN", help="the run folder; default: runs")
    parser.add_argument(
        "--checkpoint-size", type=_size, metavar="SIZE", help="such as 12G; default: the run's"
    )
    parser.add_argument("--json", action="store_true", help="a list with an object for each finding")
    parser.add_argument("--as-node", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.as_node:
        nodes.answer_as_node()
        return 0
    run, findings = open_folder(args.run), []
    for finding in _check(run, args.checkpoint_size or folder.checkpoint_bytes(run)):
        findings.append(finding)
        if not args.json:
            show(f"{finding.level:<9}{finding.topic:<15}{one_line(finding.text)}")
            if finding.fix:
                show(f"{'':<24}{finding.fix}")
    levels = [finding.level for finding in findings]
    if args.json:
        show_json(to_json(findings))
    else:
        show(f"{levels.count(Level.PROBLEM)} problem(s), {levels.count(Level.WARNING)} warning(s).")
    return int(Level.PROBLEM in levels)


def _check(run: Folder, checkpoint_bytes: int) -> Iterator[Finding]:
    launchers, count = nodes.node_commands()
    with folder.scratch_folder(run) as scratch:
        yield folder.check_operations(run, scratch)
        try:
            yield folder.check_room(run, checkpoint_bytes)
        except OSError as error:
            yield problem("room", f"It cannot be measured: {error}", "Check the path and the permissions.")
        if count > 1:
            # Sorted, since the nodes answer in any order.
            found = nodes.check_nodes(launchers, count, scratch, checkpoint_bytes)
            yield from sorted(found, key=lambda finding: (finding.topic, finding.text))
        else:
            if find_scheduler():
                yield folder.check_shared(run)
            yield from check_machine(checkpoint_bytes)
    yield from check_scheduler()


def _size(text: str) -> int:
    if not (parts := re.fullmatch(r"(\d+\.?\d*) ?([KMGT])(I?B)?", text.upper())):
        raise argparse.ArgumentTypeError(f"'{text}' is not a size such as 500M or 12G")
    return int(float(parts[1]) * 1024 ** ("KMGT".index(parts[2]) + 1))

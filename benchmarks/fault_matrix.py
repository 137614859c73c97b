"""The same small job in hardy, Lightning and Accelerate, through fifteen faults. Lightning needs torchdata."""

import argparse
import importlib.metadata
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from matrix.preload import preload

FRAMEWORKS = {"hardy": "hardy", "lightning": "Lightning", "accelerate": "Accelerate"}
Results = dict[str, dict[str, dict]]
"""By fault's title, then by framework."""


def verdict(cell: dict) -> str:
    if cell["state"] != "finished":
        return f"**{cell['state']}**"
    if cell["wrong"]:
        return f"**wrong: {', '.join(cell['wrong'])}**"
    if cell["bit_identical"]:
        return "exact"
    return f"finished, {cell['samples_lost']} samples lost"


def details(cell: dict) -> list[object]:
    if cell["state"] != "finished":
        return [f"no: {cell['state']}", *"----"]
    repeated = f" ({cell['samples_repeated']} repeated)" if cell["samples_repeated"] else ""
    return [
        f"yes, but {', '.join(cell['wrong'])}" if cell["wrong"] else "yes",
        "yes" if cell["bit_identical"] else "no",
        f"{cell['samples_lost']}{repeated}",
        cell["steps_redone"],
        f"{round(cell['seconds_lost'], 1) + 0.0:.1f}",
    ]


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print()


def print_results(results: Results, undisturbed: dict[str, float]) -> None:
    rows = [[title, *map(verdict, cells.values())] for title, cells in results.items()]
    columns = [[cells[name] for cells in results.values()] for name in undisturbed]
    sound = [
        [cell for cell in cells if cell["state"] == "finished" and not cell["wrong"]] for cells in columns
    ]
    rows.append(["Finished, nothing wrong", *(f"{len(cells)} of {len(results)}" for cells in sound)])
    rows.append(
        ["Of those, bit-identical", *(sum(cell["bit_identical"] for cell in cells) for cells in sound)]
    )
    rows.append(["The undisturbed run takes", *(f"{seconds:.1f} s" for seconds in undisturbed.values())])
    print_table(["Fault", *(FRAMEWORKS[name] for name in undisturbed)], rows)
    rows = [
        ["" if number else title, FRAMEWORKS[name], *details(cell)]
        for title, cells in results.items()
        for number, (name, cell) in enumerate(cells.items())
    ]
    print_table(
        ["Fault", "", "Finished", "Bit-identical", "Samples lost", "Steps redone", "Seconds lost"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="frameworks and faults to run; by default, all")
    parser.add_argument("--json", type=Path, help="write the raw results here")
    parser.add_argument("--keep", type=Path, help="keep the runs and their output in a folder under this one")
    parser.add_argument("--timeout", type=float, default=3.0, help="every framework's timeouts, in seconds")
    parser.add_argument("--baselines", type=int, default=3, help="undisturbed runs of each framework")
    args = parser.parse_args()
    if args.timeout <= 0 or args.baselines < 1:
        parser.error("--timeout and --baselines must be positive")
    trains = preload([name for name in FRAMEWORKS if name in args.names] or FRAMEWORKS)
    from matrix.cells import Column
    from matrix.faults import FAULTS

    if unknown := [name for name in args.names if name not in FRAMEWORKS | FAULTS]:
        parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(FRAMEWORKS | FAULTS)}")
    faults = [fault for name, fault in FAULTS.items() if name in args.names] or FAULTS.values()
    results: Results = {fault.title: {} for fault in faults}
    undisturbed = {}
    with tempfile.TemporaryDirectory(prefix="matrix-") as scratch:
        if args.keep:
            args.keep.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=args.keep) if args.keep else scratch).resolve()
        for name, train in trains.items():
            column = Column(train, folder / name, args.timeout, args.baselines)
            undisturbed[name] = column.seconds
            for fault in faults:
                cell = results[fault.title][name] = asdict(column.measure(fault))
                print(f"{name} {fault.name}: {details(cell)}, exits {cell['exit_codes']}", file=sys.stderr)
    versions = {name: importlib.metadata.version(name) for name in ("torch", *trains)}
    print(", ".join(f"{name} {version}" for name, version in versions.items()), end="; ")
    print(f"{os.cpu_count()} cores; timeouts of {args.timeout:g} s.\n")
    print_results(results, undisturbed)
    if args.json:
        raw = {"versions": versions, "timeout": args.timeout, "undisturbed": undisturbed, "faults": results}
        args.json.write_text(json.dumps(raw, indent=2) + "\n")


if __name__ == "__main__":
    main()

"""`hardy verify`: list a run's checkpoints and check every byte of them."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from hardy.checkpoint import manifest
from hardy.checkpoint.catalog import Catalog, Name, find, no_checkpoint
from hardy.checkpoint.integrity import Contents
from hardy.cli.output import one_line, show, show_json
from hardy.errors import DamagedCheckpoint
from hardy.rundir.search import explaining_storage_errors
from hardy.rundir.storage import Folder

_BAD = ("damaged", "unreadable")


@dataclass(frozen=True)
class Finding:
    name: str
    step: int | None
    state: str
    """`ok`, `damaged`, `unreadable`, `set aside`, `unfinished` or `foreign`."""
    reason: str | None = None
    bytes: int | None = None


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "hardy verify",
        description="List a run's checkpoints and check every byte of them. It changes nothing. "
        "The exit code is 1 if one is damaged or unreadable, or if none is intact.",
    )
    parser.add_argument("run", metavar="RUN", help="a run folder, or one checkpoint")
    parser.add_argument("--json", action="store_true", help="a list with an object for each checkpoint")
    args = parser.parse_args(argv)
    findings = []
    with explaining_storage_errors(args.run):
        place = find(args.run)
        for finding in _examine_run(place) if isinstance(place, Catalog) else [_examine(place)]:
            findings.append(finding)
            if not args.json:
                show(_line(finding))
    states = [finding.state for finding in findings]
    if args.json:
        show_json([asdict(finding) for finding in findings])
    else:
        show(f"{states.count('ok')} of {len(states)} intact.")
    return int("ok" not in states or any(state in _BAD for state in states))


def _examine_run(catalog: Catalog) -> Iterator[Finding]:
    listing = catalog.list()
    if not (names := sorted(listing.usable + listing.set_aside + listing.unfinished + listing.foreign)):
        raise no_checkpoint(catalog.run)
    for name in names:
        if name in listing.set_aside:
            yield Finding(str(name), name.step, "set aside", catalog.why_set_aside(name))
        elif name in listing.unfinished:
            yield Finding(str(name), name.step, "unfinished", "being written or removed, or cut short")
        elif name in listing.foreign:
            yield Finding(str(name), name.step, "foreign", "another run's, which this run does not load")
        else:
            finding = _examine(catalog.folder(name))
            if finding.state == "ok" or name in catalog.list().usable:  # A live run may have pruned it.
                yield finding


def _examine(folder: Folder) -> Finding:
    step = name.step if (name := Name.parse(folder.name)) else None
    try:
        contents = Contents(folder)
        contents.verify()
    except DamagedCheckpoint as error:
        return Finding(folder.name, step, "damaged", str(error))
    except (manifest.TooNew, OSError) as error:
        return Finding(folder.name, step, "unreadable", str(error))
    return Finding(folder.name, contents.manifest.step, "ok", bytes=contents.size)


def _line(finding: Finding) -> str:
    detail = finding.reason if finding.bytes is None else f"{finding.bytes / 2**20:,.1f} MiB"
    return f"{one_line(finding.name):<46} {finding.state:<11} {one_line(detail)}"

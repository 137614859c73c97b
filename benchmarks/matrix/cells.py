"""One framework through one fault, judged from the workload's own log and never from the framework's word."""

import signal
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from matrix.faults import FAULTS, NONE, Fault
from matrix.launcher import Ending, launch
from matrix.workload import EPOCHS, FAULTY_STEP, RANKS, SAMPLES, Workload

_ROUNDING = 1e-5


@dataclass(frozen=True)
class Cell:
    state: str
    exit_codes: list[list[int]]
    seconds: float
    steps_redone: int
    wrong: list[str]
    """What is wrong with a result that the framework gave as good."""
    bit_identical: bool | None = None
    samples_lost: int | None = None
    samples_repeated: int | None = None
    seconds_lost: float | None = None


class Column:
    """A framework, and its undisturbed run to compare with."""

    def __init__(
        self, train: Callable[[Workload], None], folder: Path, timeout: float, baselines: int
    ) -> None:
        self._train, self._folder, self._timeout, self._victim = train, folder, timeout, None
        runs = [self._launch(NONE) for _ in range(baselines)]
        self._weights = next((note["weights"] for note in runs[0][0].notes("end")), None)
        self.seconds = statistics.median(ending.seconds for _, ending in runs)
        for workload, ending in runs:
            cell = self._judge(workload, ending)
            is_clean = cell.bit_identical and not (cell.samples_lost or cell.wrong or cell.exit_codes[1:])
            _require(is_clean, f"The undisturbed run is no baseline: {cell}", workload)
        updates = runs[0][0].notes("update")
        self._victim = next(n["indices"][0] for n in updates if (n["step"], n["rank"]) == (FAULTY_STEP, 1))

    def measure(self, fault: Fault) -> Cell:
        workload, ending = self._launch(fault)
        _require(_has_fired(workload, ending), f"The fault '{fault.name}' did not fire.", workload)
        return self._judge(workload, ending)

    def _launch(self, fault: Fault) -> tuple[Workload, Ending]:
        number = len(list(self._folder.glob(f"{fault.name}*")))
        workload = Workload(self._folder / f"{fault.name}-{number}", fault, self._timeout, self._victim)
        workload.folder.mkdir(parents=True)
        ending = launch(self._train, workload, lambda: _damage_newest_checkpoint(workload))
        return workload, ending

    def _judge(self, workload: Workload, ending: Ending) -> Cell:
        updates, ends = workload.notes("update"), workload.notes("end")
        redone = len({(n["attempt"], n["step"]) for n in updates}) - len({n["step"] for n in updates})
        if ending.state != "finished":
            return Cell(ending.state, ending.exit_codes, ending.seconds, redone, [])
        uses = Counter(index for note in _lasting(updates) for index in note["indices"])
        return Cell(
            ending.state,
            ending.exit_codes,
            ending.seconds,
            redone,
            _wrong(updates, ends),
            bit_identical=all(note["weights"] == self._weights for note in ends),
            samples_lost=sum(max(0, EPOCHS - uses[index]) for index in range(SAMPLES)),
            samples_repeated=sum(max(0, count - EPOCHS) for count in uses.values()),
            seconds_lost=ending.seconds - self.seconds,
        )


def _lasting(updates: list[dict]) -> list[dict]:
    """The updates that are in the final weights: a restart discards those from its first step on."""
    kept = []
    for attempt in sorted({note["attempt"] for note in updates}):
        own = [note for note in updates if note["attempt"] == attempt]
        first = min(note["step"] for note in own)
        kept = [note for note in kept if note["step"] < first] + own
    return kept


def _wrong(updates: list[dict], ends: list[dict]) -> list[str]:
    wrong = []
    known = {updates[0]["before"]} | {note["after"] for note in updates}
    if any(note["before"] not in known for note in updates):
        wrong.append("loaded damaged weights")
    if not all(note["is_finite"] for note in ends):
        wrong.append("NaN weights")
    elif (error := max(note["validation_error"] for note in ends)) > _ROUNDING:
        wrong.append(f"validation loss off by {error:.2%}")
    if len({note["weights"] for note in ends}) > 1:
        wrong.append("ranks differ")
    return wrong


def _damage_newest_checkpoint(workload: Workload) -> None:
    if not workload.fault.damage:
        return
    contents = {file: file.read_bytes() for file in workload.run_dir.rglob("*") if file.is_file()}
    for note in reversed(workload.notes("update")):
        places = {file: data.find(bytes.fromhex(note["mark"])) for file, data in contents.items()}
        if holders := [file for file, place in places.items() if place >= 0]:
            # Lightning writes each checkpoint twice, and resumes from the copy that it wrote last.
            newest = max(holders, key=lambda file: (file.stat().st_mtime_ns, file.name))
            workload.fault.damage(newest, places[newest])
            (workload.folder / "damaged").write_text(str(newest))
            return


def _has_fired(workload: Workload, ending: Ending) -> bool:
    fault, fired = workload.fault, {note["rank"] for note in workload.notes("fired")}
    if fault.in_sample:
        return bool(fired)
    if not fault.in_step:
        return len(workload.validation_set) % RANKS != 0
    if fault is FAULTS["killed-saving"]:
        return ending.exit_codes[0][0] == -signal.SIGXFSZ
    if fault.damage and not (workload.folder / "damaged").exists():
        return False
    return fired == set(fault.ranks) and len(ending.exit_codes[-1]) == fault.ranks_after


def _require(condition: object, message: str, workload: Workload) -> None:
    if not condition:
        raise RuntimeError(
            f"{message}\nIts last output:\n{(workload.folder / 'output.log').read_text()[-4000:]}"
        )

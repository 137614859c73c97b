"""One rank's share of a batch, examined in the order in which it can fail: loading, collating, the step."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from hardy.data.batch import Batch, MicroBatch
from hardy.diagnosis.replay.debugging import Case, debug
from hardy.diagnosis.replay.isolation import Prober, Trouble
from hardy.diagnosis.replay.narrowing import Offsets, narrow
from hardy.diagnosis.replay.pieces import Piece
from hardy.diagnosis.replay.stage import Stage
from hardy.diagnosis.replay.steps import Metrics, Steps
from hardy.diagnosis.replay.target import DROPS
from hardy.errors import Failed
from hardy.faults.verdicts import Problem
from hardy.process.peers import Halt
from hardy.text import some

T = TypeVar("T")
Step = Callable[[MicroBatch], Metrics | Trouble]


@dataclass
class Report:
    seen: list[Any] = field(default_factory=list)
    """The samples that were examined."""
    culprits: list[Any] = field(default_factory=list)
    has_failed: bool = False


class Inquiry:
    def __init__(self, stage: Stage, prober: Prober, show: Callable[[str], None]) -> None:
        self._stage, self._prober, self._steps, self._show = stage, prober, Steps(stage), show
        self._limits = stage.machine.tools.settings.faults
        self._report = Report()
        self._told: set[object] = set()
        self._first: Case | None = None
        self._sound: Case | None = None
        self._running: Sequence[Any] = ()
        """The user's functions that are being examined."""

    def run(self) -> Report:
        stage, life = self._stage, self._prober.show_life
        if stage.target.loader != "train":
            for turn, batch in self._read(lambda: stage.validation_batches(life)) or ():
                for piece, offsets in self._load(batch):
                    self._step("validation_step", piece, offsets, partial(self._steps.validate, turn))
        elif found := self._read(lambda: [stage.training_batch(life)]):
            self._train(self._load(found[0]) if found[0] else [])
        if not self._report.seen and not self._report.has_failed:
            self._say(f"Rank {stage.rank} had none of these samples.")
        return self._report

    def _read(self, find: Callable[[], T]) -> T | None:
        """A stream, or a sampler, may fail on the way to the batch."""

        def attempt() -> T | Trouble:
            try:
                return find()
            except (Failed, Halt) as error:
                summary, _, story = str(error).partition("\n")
                return Trouble("error", Problem(summary, story))

        # The feed has a deadline of its own for a stream's workers, and tries three times.
        patience = 4 if self._stage.source.is_stream and self._stage.source.loader.num_workers else 1
        found = self._prober.do("reading up to the batch", patience * self._limits.sample_timeout, attempt)
        if not isinstance(found, Trouble):
            return found
        self._blame(f"Rank {self._stage.rank} cannot read up to the batch", [], found, None)
        return None

    def _train(self, loaded: list[tuple[Piece, Offsets]]) -> None:
        names = self._steps.names
        for part, name in enumerate(names):
            step = partial(self._steps.train, part)
            results = [self._step(name, piece, offsets, step) for piece, offsets in loaded]
            if part + 1 < len(names) and all(results) and loaded:
                update = partial(self._update, part, loaded)
                if trouble := self._prober.do(f"updating after {name}", self._limits.stall_timeout, update):
                    self._blame(f"The update after {name} fails", [], trouble, None)
                    return

    def _update(self, part: int, loaded: list[tuple[Piece, Offsets]]) -> None:
        self._steps.update(part, [piece.load(offsets, fill=True) for piece, offsets in loaded])

    def _load(self, batch: Batch) -> list[tuple[Piece, Offsets]]:
        """Each micro-batch, with the samples that reach the step."""
        loaded, usable = self._read(lambda: batch.load(1)), []
        if loaded is None:
            return []
        target, rank = self._stage.target, self._stage.rank
        dropped = target.samples(*DROPS, rank=rank)
        pieces = [self._stage.source.piece(micro) for micro in loaded.micro_batches]
        if indices := [index for piece in pieces for index in piece.indices]:
            self._say(f"Rank {rank}, samples {some(indices, 16)}:")
        if loaded.drops:  # A stream gave None for these, so they are in no piece.
            numbers = [number for number in dropped if all(number not in piece.indices for piece in pieces)]
            self._report.seen += numbers
            trouble = Trouble("error", Problem(loaded.drops[0].summary))
            self._blame(f"  The stream lacks {len(loaded.drops)} sample(s)", numbers, trouble, None)
        for piece in pieces:
            self._report.seen += piece.indices
            offsets = self._collate(
                piece, tuple(o for o in range(len(piece.indices)) if self._loads(piece, o))
            )
            if mended := [piece.indices[offset] for offset in offsets if piece.indices[offset] in dropped]:
                self._say(f"  Sample {some(mended)} loads now. The run dropped it, so the step goes without.")
            if offsets := tuple(offset for offset in offsets if piece.indices[offset] not in dropped):
                usable.append((piece, offsets))
        return usable

    def _ask(self, what: str, seconds: float, action: Callable[[], T]) -> T | Trouble:
        def attempt() -> T | Trouble:
            try:
                return action()
            except Exception as error:
                return Trouble.of(error)

        return self._prober.ask(what, seconds, attempt)

    def _loads(self, piece: Piece, offset: int) -> bool:
        index, load = piece.indices[offset], partial(piece.load_sample, offset)
        dataset = self._stage.source.loader.dataset
        self._running = [getattr(dataset, name, None) for name in ("__getitem__", "__getitems__")]
        if trouble := self._ask(f"loading sample {index}", self._limits.sample_timeout, load):
            self._blame(f"  Sample {index} cannot be loaded", [index], trouble, load)
        return trouble is None

    def _collate(self, piece: Piece, offsets: Offsets) -> Offsets:
        seconds, self._running = self._limits.sample_timeout, [self._stage.source.collate_fn]

        def load(some_offsets: Offsets) -> None:
            piece.load(some_offsets)

        def probe(some_offsets: Offsets) -> Trouble | None:
            return self._ask("collating", seconds, partial(load, some_offsets))

        if not offsets or (trouble := probe(offsets)) is None:
            return offsets
        # A search by halves would end at a pair, and could not tell which of the two is the odd one.
        odd = {} if trouble.is_fatal else self._ask("collating", seconds, partial(piece.find_odd, offsets))
        if isinstance(odd, dict):
            for offset, problem in odd.items():
                index, again = piece.indices[offset], partial(load, offsets)
                self._blame(f"  Sample {index} does not fit", [index], Trouble("error", problem), again)
            offsets = tuple(offset for offset in offsets if offset not in odd)
        return self._narrow("Collating", piece, offsets, probe, load)

    def _step(self, name: str, piece: Piece, offsets: Offsets, step: Step) -> bool:
        """Returns whether it works."""
        outcomes: dict[Offsets, Metrics | Trouble] = {}
        updates = self._stage.machine.optimization.updates
        self._running = [self._stage.recipe.validation_step, *(update.step for update in updates)]

        def run(some_offsets: Offsets) -> Metrics | Trouble:
            return step(piece.load(some_offsets, fill=some_offsets == offsets))

        def probe(some_offsets: Offsets) -> Trouble | None:
            found = self._ask(f"running {name}", self._limits.step_timeout, partial(run, some_offsets))
            outcomes[some_offsets] = found
            return found if isinstance(found, Trouble) else None

        rest = self._narrow(name, piece, offsets, probe, run)
        if isinstance(metrics := outcomes.get(rest), dict):
            values = some([f"{key}={value:.7g}" for key, value in metrics.items()], 4)
            which = some([piece.indices[offset] for offset in rest], 4)
            self._say(f"  {name} works on {'the rest' if rest != offsets else which}: {values or 'no loss'}")
            self._sound = self._sound or Case(partial(run, rest), False, self._running)
        return rest == offsets

    def _narrow(
        self,
        name: str,
        piece: Piece,
        offsets: Offsets,
        probe: Callable[[Offsets], Trouble | None],
        run: Callable[[Offsets], object],
    ) -> Offsets:
        """Blames the samples at fault, and returns the others."""
        found = narrow(offsets, probe)
        groups, rest = found.groups, found.rest if found.is_rest_sound else ()
        if len(groups) > 2 and not rest and all(len(group.offsets) == 1 for group in groups):
            headline = f"  {name} fails on every sample that was tried, so suspect the code or the weights"
            self._blame(headline, [], groups[0].trouble, partial(run, offsets))
            return ()
        for group in groups:
            indices = [piece.indices[offset] for offset in group.offsets]
            which = f"sample {indices[0]}" if len(indices) == 1 else f"samples {some(indices, 16)} together"
            self._blame(f"  {name} fails on {which}", indices, group.trouble, partial(run, group.as_run))
        if not found.is_rest_sound:
            self._say(f"  {name} fails on the other {len(found.rest)} too. They were not examined.")
        return rest

    def _blame(
        self, headline: str, indices: Sequence[Any], trouble: Trouble, again: Callable[[], object] | None
    ) -> None:
        self._report.has_failed = True
        self._report.culprits += indices
        self._say(f"{headline}: {trouble.problem.summary}")
        if trouble.problem.traceback and repr(trouble.signature) not in self._told:
            self._told.add(repr(trouble.signature))
            self._say(textwrap.indent(trouble.problem.traceback, "      "))
        if again is not None:
            self._first = self._first or Case(again, trouble.kind == "error", self._running)

    def _say(self, text: str) -> None:
        self._prober.once(lambda: self._show(text))

    def debug(self, even_if_sound: bool) -> bool:
        """Returns whether there was anything to debug."""
        if (case := self._first or (self._sound if even_if_sound else None)) is None:
            return False
        self._prober.ask("debugging", float("inf"), partial(debug, case, self._steps))
        return True

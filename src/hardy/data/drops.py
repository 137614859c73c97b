"""The samples that one loader leaves out: recording them, and taking them out of its tasks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hardy.data.batch import Drop, label_of, plain_index
from hardy.distributed.context import RunContext
from hardy.faults.failures import ErrorKind, Failure
from hardy.faults.skip_log import DroppedSample, SkipLog
from hardy.rundir.events import DropEvent, EventKind

_QUARANTINED = Failure(ErrorKind.EXCEPTION, "In quarantine, for an earlier failure")


class Drops:
    def __init__(self, name: str, context: RunContext, skip_log: SkipLog, shard: int | None) -> None:
        """`shard` is the data-parallel rank, if its positions and indices mean nothing to the others."""
        self._name, self._skip_log, self._shard = name, skip_log, shard
        self._progress, self._recorder = context.progress, context.recorder
        self._quarantined = skip_log.quarantined(name)

    def pass_number(self, epoch: int) -> int:
        """Validation has no epochs: the same seeds every time, and its own drops each time."""
        return epoch if self._name in ("train", "predict") else self._progress.step

    def of_pass(self, pass_number: int) -> Mapping[int, DroppedSample]:
        return self._skip_log.dropped(self._name, pass_number)

    @property
    def quarantine_size(self) -> int:
        return len(self._quarantined)

    def has_failed_before(self, label: str) -> bool:
        return label in self._progress.bad_samples.get(self._name, ()) or label in self._quarantined

    def dropped_before(self, indices: Sequence[Any]) -> list[int]:
        """The offsets of the samples that an earlier step has dropped."""
        if not (known := self._progress.bad_samples.get(self._name)):
            return []
        labels = (index if type(index) is int else label_of(index) for index in indices)
        return [offset for offset, label in enumerate(labels) if label in known]

    def is_left_out(self, position: int, pass_number: int) -> bool:
        drop = self.of_pass(pass_number).get(position)
        return drop is not None and (drop.part or 0) <= self._progress.part

    def left_out(
        self, positions: Sequence[int], indices: Sequence[Any], pass_number: int, *, is_ahead: bool
    ) -> set[int]:
        """The positions not to load. For a step that `is_ahead`, any quarantine counts."""
        found = set()
        if dropped := self.of_pass(pass_number):
            found = {place for place in dropped.keys() & positions if self.is_left_out(place, pass_number)}
        if quarantined := self._quarantined:
            step = math.inf if is_ahead else self._progress.step
            labelled = zip(positions, map(label_of, indices), strict=True)
            found.update(place for place, label in labelled if quarantined.get(label, step) < step)
        return found

    def for_vote(self, positions: Sequence[int], indices: Sequence[Any], pass_number: int) -> list[Drop]:
        """The drops among these samples. Those that a quarantine implies are recorded first."""
        left_out = self.left_out(positions, indices, pass_number, is_ahead=False)
        places, drops = left_out | (self.of_pass(pass_number).keys() & positions), []
        for position in sorted(places):
            if position not in self.of_pass(pass_number):
                self.record(position, indices[positions.index(position)], pass_number, _QUARANTINED)
            drop = self.of_pass(pass_number)[position]
            drops.append(Drop(drop.label, drop.failure, drop.is_quarantined, drop.part or 0))
        return drops

    def record(
        self,
        position: int,
        index: Any,
        pass_number: int,
        failure: Failure,
        *,
        in_step: bool = False,
        quarantine: bool = False,
        is_stream: bool = False,
    ) -> None:
        """Drop a sample from this pass. `in_step` says that it could be loaded, and a step failed on it."""
        index, progress = plain_index(index), self._progress
        is_repeat = not quarantine and not is_stream and self.has_failed_before(label_of(index))
        what = f"sample {index} of the {self._name} stream" if is_stream else f"{self._name} sample {index}"
        event = DropEvent.about(
            replace(failure, traceback="") if is_repeat else failure,
            EventKind.SAMPLE_QUARANTINED if quarantine else EventKind.SAMPLE_DROPPED,
            f"{'Quarantined' if quarantine else 'Dropped'} {what} at step {progress.step}: {failure.summary}",
            step=progress.step,
            epoch=progress.epoch,
            cursor=progress.cursor,
            loader=self._name,
            indices=[index],
            error_kind=failure.kind,
            summary=failure.summary,
            shard=self._shard,
            pass_number=pass_number,
            position=position,
            part=progress.part if in_step else None,
            is_repeat=is_repeat,
        )
        self._recorder.record(event)
        self._skip_log.drop_sample(event.decision)

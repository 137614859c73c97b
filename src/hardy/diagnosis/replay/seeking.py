"""Finding a step's batch, reading as little as the loader allows."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

from hardy.data.batch import Batch, BatchSource
from hardy.errors import UsageError


class DataPosition(NamedTuple):
    """Where the data is known to have stood, from a checkpoint or an event."""

    step: int
    epoch: int
    cursor: int


class Route(NamedTuple):
    start: DataPosition
    may_leave_epoch: bool


def plan_route(
    step: int,
    marks: Sequence[DataPosition],
    resumable: Sequence[DataPosition],
    source: BatchSource,
    is_regular: bool,
) -> Route:
    """Choose where to start reading, among `resumable` and the epochs' starts. Regular epochs have one length."""
    advance = source.advance
    beginnings = [DataPosition(mark.step - mark.cursor // advance, mark.epoch, 0) for mark in marks]
    start = max(mark for mark in [DataPosition(0, 0, 0), *beginnings, *resumable] if mark.step <= step)
    is_in_epoch = any(mark.epoch == start.epoch and mark.step > step for mark in marks)
    length = source.steps_per_epoch if is_regular else None
    if is_regular and source.layout.sharded:  # The longest shard decides, and this rank knows only its own.
        length = next((mark.step // mark.epoch for mark in sorted(beginnings) if mark.epoch), length)
    if not length:
        return Route(start, not is_in_epoch)
    ahead = step - start.step
    epochs, within = (0, 0) if is_in_epoch else divmod(start.cursor // advance + ahead, length)
    cursor = within * advance if epochs else start.cursor + ahead * advance
    return Route(DataPosition(step, start.epoch + epochs, cursor), may_leave_epoch=False)


def seek(
    step: int,
    route: Route,
    source: BatchSource,
    enter_epoch: Callable[[int, int], None],
    show_progress: Callable[[], None],
) -> Batch | None:
    """Return the batch, or None if this rank's shard had run out. `enter_epoch` gets each epoch and its first step."""
    at, epoch, cursor = route.start
    while True:
        enter_epoch(epoch, at - cursor // source.advance)
        began = at
        with closing(source.batches(epoch, cursor)) as batches:
            for batch in batches:
                if at == step:
                    return batch
                at += 1
                show_progress()
        if not route.may_leave_epoch and source.layout.sharded:
            return None
        if not route.may_leave_epoch or (at == began and not cursor):
            raise UsageError(
                f"The loader has no batch for step {step}. Has the dataset changed since the run?"
            )
        epoch, cursor = epoch + 1, 0

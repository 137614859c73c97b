"""Finding a step's batch, by as short a way as the loader allows."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

from hardy.data.batch import Batch, Feed
from hardy.errors import UsageError


class Mark(NamedTuple):
    """Where the data is known to have stood, from a checkpoint or an event."""

    step: int
    epoch: int
    cursor: int


class Way(NamedTuple):
    start: Mark
    may_leave_epoch: bool


def plan_way(
    step: int, marks: Sequence[Mark], resumable: Sequence[Mark], feed: Feed, is_regular: bool
) -> Way:
    """`resumable` are the marks at which the feed can start. A regular feed has epochs of one length."""
    advance = feed.advance
    beginnings = [Mark(mark.step - mark.cursor // advance, mark.epoch, 0) for mark in marks]
    start = max(mark for mark in [Mark(0, 0, 0), *beginnings, *resumable] if mark.step <= step)
    is_in_epoch = any(mark.epoch == start.epoch and mark.step > step for mark in marks)
    length = feed.steps_per_epoch if is_regular else None
    if is_regular and feed.layout.sharded:  # The longest shard decides, and this rank knows only its own.
        length = next((mark.step // mark.epoch for mark in sorted(beginnings) if mark.epoch), length)
    if not length:
        return Way(start, not is_in_epoch)
    ahead = step - start.step
    epochs, within = (0, 0) if is_in_epoch else divmod(start.cursor // advance + ahead, length)
    cursor = within * advance if epochs else start.cursor + ahead * advance
    return Way(Mark(step, start.epoch + epochs, cursor), may_leave_epoch=False)


def seek(
    step: int, way: Way, feed: Feed, enter_epoch: Callable[[int, int], None], show_life: Callable[[], None]
) -> Batch | None:
    """None if this rank's shard had run out. `enter_epoch` gets each epoch and its first step."""
    at, epoch, cursor = way.start
    while True:
        enter_epoch(epoch, at - cursor // feed.advance)
        began = at
        with closing(feed.batches(epoch, cursor)) as batches:
            for batch in batches:
                if at == step:
                    return batch
                at += 1
                show_life()
        if not way.may_leave_epoch and feed.layout.sharded:
            return None
        if not way.may_leave_epoch or (at == began and not cursor):
            raise UsageError(
                f"The loader has no batch for step {step}. Has the dataset changed since the run?"
            )
        epoch, cursor = epoch + 1, 0

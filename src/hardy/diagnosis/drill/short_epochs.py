"""Ending the training epochs early, so that a run of a few steps crosses their ends."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

from hardy.data import order
from hardy.data.batch import Batch, BatchSource, Unit
from hardy.data.sources import BatchSources
from hardy.diagnosis.script import substitute
from hardy.distributed.context import RunContext

_MOST_STEPS_READ_ON = 32


class ShortEpochs:
    def __init__(self, context: RunContext, steps: int, on_cut: Callable[[bool], None]) -> None:
        """Epochs end after `steps`. `on_cut` is told whether the data may go on from there in the next epoch."""
        self._settings, self._progress = context.settings, context.progress
        self._steps, self._on_cut = steps, on_cut

    def install(self) -> None:
        """Shorten the training source that this process opens."""
        open_training = BatchSources.open_training

        def open_shortened(sources: BatchSources, loader: Any, *args: Any, **options: Any) -> BatchSource:
            source = open_training(sources, loader, *args, **options)
            substitute(source, "batches", partial(self._batches, source, loader, source.batches))
            by_batch = source.layout.unit is Unit.BATCHES and loader.batch_sampler is not None
            self._shorten_sampler(loader.batch_sampler if by_batch else loader.sampler, source.advance)
            return source

        substitute(BatchSources, "open_training", open_shortened)

    def _is_last(self, epoch: int) -> bool:
        """The last of `max_epochs` takes all the steps that are left. The script may not work in a further one."""
        return epoch + 1 == self._settings.max_epochs

    def _shorten_sampler(self, shortened: Any, advance: int) -> None:
        """A resumed run takes a sampler through the earlier epochs again. They must be as short as they were."""
        walk = order.walk

        def walk_shortened(sampler: Any, key: int, epoch: int, start: int = 0) -> Iterator[Any]:
            items = walk(sampler, key, epoch, start)
            if sampler is not shortened or self._is_last(epoch):
                return items
            return islice(items, max(0, self._steps * advance - start))

        substitute(order, "walk", walk_shortened)

    def _batches(
        self,
        source: BatchSource,
        loader: Any,
        whole_epoch: Callable[[int, int], Generator[Batch, None, None]],
        epoch: int,
        cursor: int,
    ) -> Generator[Batch, None, None]:
        if self._is_last(epoch):
            left = (self._settings.max_steps or 0) - self._progress.step
        else:
            left = self._steps - cursor // source.advance
        with closing(whole_epoch(epoch, cursor)) as batches:
            for _ in range(left):
                if (batch := next(batches, None)) is None:
                    return
                yield batch
            if source.layout.unit is not Unit.STREAM_BATCHES:
                self._on_cut(source.steps_per_epoch is None)  # A sampler without a length may be endless.
            elif loader.num_workers and not loader.persistent_workers:
                self._on_cut(False)  # The next epoch's workers get fresh copies of the stream.
            else:
                # A stream may reset itself only at its end, so read on to there if that is near.
                self._on_cut(next(islice(batches, _MOST_STEPS_READ_ON, None), None) is not None)

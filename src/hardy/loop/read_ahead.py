"""The training batches, with a look at the next one before its step."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

from hardy.data.batch import Batch, BatchSource
from hardy.distributed.context import RunContext
from hardy.errors import StopTraining
from hardy.loop.step_monitor import StepMonitor
from hardy.progress import Phase
from hardy.state.registry import StateRegistry


class ReadAhead:
    def __init__(
        self,
        context: RunContext,
        source: BatchSource,
        state: StateRegistry,
        monitor: StepMonitor,
        *,
        can_go_back: bool,
    ) -> None:
        """`can_go_back` says that the source can be opened again without reading what was consumed."""
        self._context, self._source, self._state, self._monitor = context, source, state, monitor
        self._can_go_back = can_go_back
        self._batches: Generator[Batch, None, None] | None = None
        self._ahead: list[Batch | StopTraining | None] = []
        """What a look has found: a batch, an error, or the epoch's end."""
        self._has_side_effects = False
        self.has_epoch_ended = False

    @contextmanager
    def rest_of_epoch(self) -> Iterator[Iterator[Batch]]:
        self._open()
        try:
            yield iter(self._next, None)
        finally:
            self._close()

    def _open(self) -> None:
        self._batches = self._source.batches(self._context.progress.epoch, self._context.progress.cursor)

    def _close(self) -> None:
        assert self._batches is not None
        self._batches.close()
        self._batches, self._ahead = None, []

    def _next(self) -> Any:
        assert self._batches is not None
        found = self._ahead.pop() if self._ahead else next(self._batches, None)
        if isinstance(found, StopTraining):
            raise found
        self.has_epoch_ended = found is None
        return found

    def look(self) -> tuple[Batch, Any] | None:
        """Load the next batch now, for its step to use, and return it with its first micro-batch's data.

        All ranks call this together, when no hook will run before that step. Loading may change the trainer's
        state, which must be saved as it was. Then it is undone, and there are no more looks.
        """
        if (
            self._batches is None
            or self._ahead
            or self._has_side_effects
            or self._monitor.has_died_at_this_step()
        ):
            return None
        batch = data = None
        self._state.begin_step()
        with self._monitor.blaming_this_step():
            try:
                self._ahead = [batch := self._next()]
                data = None if batch is None else batch.preview()
            except StopTraining as stop:
                self._ahead = [stop]
        self._context.activity.enter(Phase.REDUCE)
        self._has_side_effects = any(
            self._context.peers.gather("look", self._state.has_step_changed_anything())
        )
        if self._has_side_effects and self._can_go_back:
            self._state.undo_step()
            self._close()
            self._open()
        with self._state.lock:
            self._state.keep_step()
        return None if batch is None or data is None or self._has_side_effects else (batch, data)

"""Collecting the ranks' rows, deciding when they become a part, and writing that beside the next batches."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa
import torch.distributed as dist

from hardy.checkpoint.storage_errors import explain_storage_error, retry_io
from hardy.loop.owned_run import OwnedRun
from hardy.prediction.gathering import gather_tables
from hardy.prediction.held_rows import HeldRows
from hardy.prediction.parts import Footer, join_rows, write_part
from hardy.progress import Phase
from hardy.rundir.ownership import ClaimLost
from hardy.rundir.storage import Folder

PART_BYTES = 32 << 20
_BYTES_PER_COLUMN = 1 << 10
"""About what holding one batch's column takes, besides its values."""
_SHORTEST_SECONDS, _LONGEST_SECONDS = 1.0, 60.0


class PartWriter:
    """All ranks call `close_part` and `wait` together. Rank 0 writes, one part at a time."""

    def __init__(self, run: OwnedRun, output: Folder, group: dist.ProcessGroup | None, last: Footer) -> None:
        self.last = last
        """Of the part that was closed last."""
        self._run, self._context, self._output, self._group = run, run.context, output, group
        self._rows = HeldRows()
        self._steps, self._bytes, self._step_bytes = 0, 0, 0.0
        """The bytes are those of all ranks, judging by this one's."""
        self._began = time.monotonic()
        self._due_at = self._next_due()
        self._thread = ThreadPoolExecutor(1, "hardy-save")
        self._writing: Future[None] | None = None

    def add(self, tables: list[pa.Table], steps: int) -> None:
        """Take this rank's rows of some steps."""
        self._steps += steps
        for table in tables:
            self._rows.add(table)
        size = self._context.peers.size * sum(
            t.get_total_buffer_size() + _BYTES_PER_COLUMN * t.num_columns for t in tables
        )
        self._bytes, self._step_bytes = self._bytes + size, size / steps

    @property
    def steps_left(self) -> float:
        """Until `trainer.checkpoint.every_steps` closes the part. It is the same on all ranks."""
        return (self._context.settings.checkpoint.every_steps or math.inf) - self._steps

    @property
    def steps_that_fit(self) -> float:
        """About how many more make the part full."""
        return min(self.steps_left, (PART_BYTES - self._bytes) / max(1.0, self._step_bytes) + 1)

    def is_due_or_has_failed(self) -> bool:
        """For the vote."""
        return (
            self._bytes >= PART_BYTES
            or time.monotonic() >= self._due_at
            or (self._writing is not None and self._writing.done() and self._writing.exception() is not None)
        )

    def _next_due(self) -> float:
        """The intervals double, so that a job which is killed soon after each start still advances."""
        now, every = time.monotonic(), self._context.settings.checkpoint.every
        longest = _LONGEST_SECONDS if every == "auto" else min(every, _LONGEST_SECONDS)
        return now + min(longest, max(_SHORTEST_SECONDS, now - self._began))

    def close_part(self, sample_debt: float) -> None:
        """Start writing all rows so far."""
        peers, progress = self._context.peers, self._context.progress
        self.wait()
        tables = gather_tables(self._rows.take(), peers, self._group)
        self._bytes = self._steps = 0
        self.last = replace(
            self.last,
            parts=self.last.parts + 1,
            samples=progress.step,
            left_out=progress.skipped_samples,
            sample_debt=sample_debt,
        )
        if peers.rank == 0:
            self._writing = self._thread.submit(self._write, tables, self.last)
        self._due_at = self._next_due()

    def wait(self) -> None:
        """Return when all closed parts are stored. After a failure it always raises, so that no gap can follow."""
        self._context.activity.enter(Phase.SAVE)
        self._context.peers.run_on_all("written", lambda: self._writing and self._writing.result())

    def _write(self, tables: list[pa.Table], footer: Footer) -> None:
        output, activity, began = self._output, self._context.activity, time.monotonic()

        def write() -> None:
            with activity.in_background(f"writing {footer.name}"):
                self._run.ownership.confirm()  # Or a deleted folder would show as a missing part.
                write_part(output, join_rows(output, tables, footer), footer, self._run.ownership.confirm)

        try:
            retry_io(write, self._context.settings.faults.outage_timeout, f"write to {output}")
        except ClaimLost:
            raise
        except OSError as error:
            raise explain_storage_error(error, f"{footer.name} cannot be written to {output}") from None
        activity.save_seconds = max(time.monotonic() - began, 0.9 * activity.save_seconds)
        self._run.note_saved(str(footer.name), footer.samples)

    def close(self) -> None:
        self._thread.shutdown()

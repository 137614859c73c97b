"""A callback that records a few steps with `torch.profiler`."""

import gzip
import inspect
import shutil
import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import profiler

from hardy.callbacks import Callback, Handlers, Hook
from hardy.distributed.context import RunContext
from hardy.errors import UsageError
from hardy.progress import Phase
from hardy.rundir.events import notice
from hardy.rundir.storage import open_folder
from hardy.trainer import Trainer


class Profiler(Callback):
    """Writes one trace of `steps` steps for each of `ranks`, to `profiles/` in the run folder.

    It begins at step `start`, or as soon after that as this process has warmed up. A run that is interrupted
    before the trace is written records it after the resume. `options` go to `torch.profiler.profile`.
    """

    def __init__(
        self, start: int = 10, steps: int = 5, *, ranks: Collection[int] = (0,), **options: Any
    ) -> None:
        if start < 0 or steps < 1:
            raise UsageError(f"A Profiler needs a start from 0 and steps from 1, not {start} and {steps}.")
        if taken := options.keys() & {"schedule", "on_trace_ready"}:
            raise UsageError(f"Profiler sets '{min(taken)}' itself. Choose the steps with start= and steps=.")
        if unknown := options.keys() - inspect.signature(profiler.profile).parameters.keys():
            raise UsageError(
                f"torch.profiler.profile has no option '{min(unknown)}', which Profiler was given."
            )
        self._start, self._steps, self._ranks, self._options = start, steps, ranks, options
        self._profile: profiler.profile | None = None
        self._is_done, self._recorded = False, 0

    def _hardy_hooks(self, trainer: Trainer) -> Handlers:
        if trainer.rank not in self._ranks:
            return {}
        self._folder = open_folder(trainer.run_dir) / "profiles"
        self._file = f"step-{self._start}-rank-{trainer.rank}.pt.trace.json.gz"
        return {
            Hook.SETUP: self._set_up,
            Hook.STEP_START: self._before_step,
            Hook.STEP_END: self._after_step,
            Hook.TEARDOWN: self._tear_down,
        }

    def _set_up(self, context: RunContext, *_: object) -> None:
        self._context, self._is_done = context, self._folder.size(self._file) is not None

    def _before_step(self) -> None:
        is_warm = self._context.activity.steps > 0 or self._context.progress.step == 0
        if (
            not self._is_done
            and self._profile is None
            and self._context.progress.step >= self._start
            and is_warm
        ):
            self._context.activity.enter(Phase.HOOK)
            self._profile, self._recorded = profiler.profile(**self._options), 0
            self._profile.start()

    def _after_step(self) -> None:
        self._recorded += 1
        if self._recorded >= self._steps:
            self._stop(writes=True)

    def _tear_down(self) -> None:
        self._stop(writes=self._context.progress.ended)

    def _stop(self, writes: bool) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        self._context.activity.enter(Phase.HOOK)  # Saving a trace may take far longer than a step.
        profile.stop()
        if not writes:
            return
        self._is_done = True
        try:
            self._write(profile)
            message = f"Profiled {self._recorded} step(s): {self._folder / self._file}"
        except OSError as error:
            message = f"WARNING: the profile could not be written to {self._folder}: {error}"
        self._context.recorder.record(replace(notice(message), rank=self._context.peers.rank))

    def _write(self, profile: profiler.profile) -> None:
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(str(path := Path(folder) / "trace.json"))
            with (
                path.open("rb") as trace,
                self._folder.create(self._file) as file,
                gzip.open(file, "wb") as packed,
            ):
                shutil.copyfileobj(trace, packed)

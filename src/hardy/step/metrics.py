"""Collecting a step's metrics over its updates, and passing them to the recorder."""

from dataclasses import dataclass

from hardy.progress import Progress
from hardy.reporting.recorder import Recorder
from hardy.transfers import Number, Readback


@dataclass(frozen=True)
class _LateLogs:
    """What `on_after_update` logged, on its way from the GPU."""

    step: int
    names: list[str]
    readback: Readback

    def values(self) -> dict[str, float]:
        return dict(zip(self.names, self.readback.collect(), strict=True))


class StepMetrics:
    def __init__(self, progress: Progress, recorder: Recorder) -> None:
        self._progress, self._recorder = progress, recorder
        self._values: dict[str, float] = {}
        self._late: _LateLogs | None = None

    def begin_step(self) -> None:
        self._values = dict(self._progress.part_metrics)

    def add(self, values: dict[str, float]) -> None:
        self._values |= values
        self._progress.metrics.update(values)

    def add_late(self, logged: dict[str, Number]) -> None:
        """Add values that may still be on the GPU, without waiting for them."""
        self._late = _LateLogs(self._progress.step + 1, list(logged), Readback(list(logged.values())))

    def flush_late(self) -> None:
        """Record those. Call it when the device has been waited for anyway."""
        late, self._late = self._late, None  # A rescue may call this from its own thread.
        if late is not None:
            self._recorder.log_metrics(late.step, late.values())

    def end_update(self) -> None:
        """Record the step's metrics if this was its last update, or else keep them in the progress."""
        progress = self._progress
        progress.part_metrics = dict(self._values) if progress.part else {}
        if progress.part:
            return
        late = {}
        if self._late is not None and not self._late.readback.is_remote:
            late, self._late = self._late.values(), None
        if self._values:
            self._recorder.log_metrics(progress.step, self._values | late)

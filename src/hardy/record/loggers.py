"""Sends the run's metrics to the user's Fabric or Lightning loggers, from a background thread."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hardy.record.recorder import Recorder
from hardy.storage import Folder


class Loggers:
    """Exists on rank 0 only. A logger that fails costs a warning and nothing else."""

    def __init__(
        self, make: Callable[[], Any], run: Folder, config: Mapping[str, Any], step: int, recorder: Recorder
    ) -> None:
        self._recorder = recorder
        made = make()
        self._loggers = [] if made is None else list(made) if isinstance(made, Sequence) else [made]
        if self._loggers:
            recorder.unsent_rows = deque(maxlen=200_000)
        self._each(lambda logger: logger.log_hyperparams(dict(config)))

    def flush(self) -> None:
        rows = self._recorder.unsent_rows
        while rows:
            row = dict(rows.popleft())
            step, _ = row.pop("step"), row.pop("time")
            self._each(lambda logger, row=row, step=step: logger.log_metrics(row, step=step))
        self._each(lambda logger: logger.save())

    def close(self, state: str) -> None:
        self.flush()
        self._each(lambda logger: logger.finalize("failed" if state == "failed" else "success"))

    def _each(self, action: Callable[..., object]) -> None:
        for logger in self._loggers:
            try:
                action(logger)
            except Exception as error:
                name = type(logger).__name__
                self._recorder.tell(
                    "logger_failed", f"{name} failed: {error!r}. Training goes on.", cause=name
                )

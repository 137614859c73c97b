"""What differs between loggers: how one finds its earlier self, and whether it can take values back.

They are told apart by class name: Lightning ships each in several packages, all slow to import.
"""

import os
import secrets
import sys
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hardy.errors import RunState
from hardy.reporting.loggers import wandb_files
from hardy.rundir.storage import open_folder
from hardy.text import redact

_IDENTIFYING = ("_version", "_run_id", "_experiment_key")
"""Where Lightning's loggers keep the version or id that they make up when given none."""
_STATUSES = {RunState.FINISHED: "success", RunState.FAILED: "failed"}
_STATE_KEY = "hardy.state"
_WANDB_EXIT_CODES = {RunState.FINISHED: 0, RunState.INTERRUPTED: 75, RunState.STOPPED: 255}
"""255 is what W&B itself reports after Ctrl-C."""
_MLFLOW_VALUE_LENGTH = 250  # Lightning cuts parameters to this.


class LoggerAdapter:
    """The adapter for any logger, which cannot take back what it has been sent."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger
        self._unset = [name for name in _IDENTIFYING if getattr(logger, name, "") is None]

    def identify(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Take on the identity of the earlier attempts, or make one. Returns it."""
        for name in self._unset:
            if name in earlier:
                setattr(self.logger, name, earlier[name])
        version = getattr(self.logger, "version", None)  # Asking makes one up.
        made = {name: getattr(self.logger, name) for name in self._unset}
        identity = {name: value for name, value in made.items() if isinstance(value, int | str)}
        if isinstance(folder := getattr(self.logger, "log_dir", None), str):
            return identity | {"place": redact(folder) if "://" in folder else os.path.abspath(folder)}
        return identity | {"place": redact(str(version))}

    def is_empty(self) -> bool:
        """Whether it is known to hold no values, whatever it was sent."""
        return False

    def open(self) -> None:
        getattr(self.logger, "experiment", None)

    def last_delivered(self) -> int | None:
        """After a kill: the last step that got past its client's buffers, if it can tell."""
        return None

    def forget_after(self, step: int) -> int | None:
        """Take back the later values. Returns the last step that it may still hold, or None if it cannot."""
        return None

    def send_config(self, config: dict[str, Any]) -> None:
        self.logger.log_hyperparams(config)

    def finalize(self, state: RunState) -> None:
        self.logger.finalize(_STATUSES.get(state, "finished"))


class TensorBoardAdapter(LoggerAdapter):
    def _files_begun(self) -> list[int]:
        parts = (name.split(".") for name in open_folder(self.logger.log_dir).names())
        return [int(p[3]) for p in parts if p[2:3] == ["tfevents"] and p[3:] and p[3].isdigit()]

    def is_empty(self) -> bool:
        return not self._files_begun()

    def open(self) -> None:
        # Files are read in the order of their names, which tell the time only to the second.
        time.sleep(min(1.0, max(0.0, max(self._files_begun(), default=0) + 1 - time.time())))
        super().open()

    def forget_after(self, step: int) -> int:
        writer = self.logger.experiment._get_file_writer()
        module = sys.modules[type(writer).__module__]  # torch's or tensorboardX's.
        start = module.SessionLog(status=module.SessionLog.START)
        writer.add_event(module.Event(session_log=start), step + 1)
        return step


class CsvAdapter(LoggerAdapter):
    """CSVLogger deletes its file whenever it starts, so the file is written again from the run's journal."""

    def is_empty(self) -> bool:
        return True

    def open(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Experiment logs directory")
            super().open()

    def forget_after(self, step: int) -> int:
        writer = self.logger.experiment
        writer.metrics.clear()
        with suppress(FileNotFoundError):
            writer._fs.rm_file(writer.metrics_file_path)
        return -1


class WandbAdapter(LoggerAdapter):
    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._running = logger._experiment or getattr(sys.modules.get("wandb"), "run", None)

    def identify(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        if self._running is not None:
            return {"place": self._running.id}
        options = self.logger._wandb_init
        chosen = options["id"] or os.environ.get("WANDB_RUN_ID") or earlier.get("place")
        options["id"] = self.logger._id = chosen or secrets.token_hex(4)
        return {"place": options["id"]}

    def last_delivered(self) -> int:
        run = self.logger.experiment
        if not run.offline:
            return int(run.summary.get(wandb_files.STEP_KEY, -1))
        files = Path(run.dir).parents[1].glob(f"offline-run-*-{run.id}/*.wandb")
        return max(map(wandb_files.last_step, files), default=-1)

    def open(self) -> None:
        self.logger.experiment.summary[_STATE_KEY] = str(RunState.RUNNING)

    def finalize(self, state: RunState) -> None:
        super().finalize(state)
        run = self.logger.experiment
        run.summary[_STATE_KEY] = str(state)
        if state is RunState.INTERRUPTED and not run.sweep_id:  # A sweep would give the run to a second job.
            run.mark_preempting()
        if self._running is None:  # Left open, the run would take in the next trainer's values too.
            run.finish(exit_code=_WANDB_EXIT_CODES.get(state, 1))


class MlflowAdapter(LoggerAdapter):
    def open(self) -> None:
        self.logger.experiment.update_run(self.logger.run_id, status="RUNNING")
        self._tag(_STATE_KEY, RunState.RUNNING)

    def send_config(self, config: dict[str, Any]) -> None:
        """MLflow refuses to change a parameter, so a new value becomes a tag."""
        data = self.logger.experiment.get_run(self.logger.run_id).data
        super().send_config({key: value for key, value in config.items() if key not in data.params})
        for key in config.keys() & data.params.keys():
            text, tag = str(config[key])[:_MLFLOW_VALUE_LENGTH], f"changed.{key}"
            if text != data.tags.get(tag, data.params[key]):
                self._tag(tag, text)

    def finalize(self, state: RunState) -> None:
        self._tag(_STATE_KEY, state)
        self.logger.finalize(_STATUSES.get(state, "KILLED"))  # The nearest of its states.

    def _tag(self, name: str, value: str) -> None:
        self.logger.experiment.set_tag(self.logger.run_id, name, str(value))


_KINDS = {
    "TensorBoardLogger": TensorBoardAdapter,
    "CSVLogger": CsvAdapter,
    "WandbLogger": WandbAdapter,
    "MLFlowLogger": MlflowAdapter,
}
_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning", "wandb")


def adapter_for(logger: Any) -> LoggerAdapter:
    for kind in type(logger).__mro__:
        if kind.__name__ in _KINDS and kind.__module__.partition(".")[0] in _PACKAGES:
            return _KINDS[kind.__name__](logger)
    return LoggerAdapter(logger)

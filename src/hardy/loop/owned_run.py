"""This attempt's part in the run folder, from taking it over to recording how the attempt ended."""

import sys
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import psutil

from hardy.checkpoint.catalog import Name
from hardy.checkpoint.storage_errors import retry_io
from hardy.cluster import current_job
from hardy.credentials import hide_in_arguments
from hardy.distributed.alarm import Alarm
from hardy.distributed.context import RunContext
from hardy.errors import Crashed, HardyError, RunState, Stopped
from hardy.launch.client import LauncherClient
from hardy.loop.heartbeat import StatusHeartbeat, record_timing
from hardy.loop.resume_plan import ResumePlan
from hardy.periodic import PeriodicThread
from hardy.reporting.console import say
from hardy.reporting.recorder import Recorder
from hardy.reporting.status_writer import StatusWriter
from hardy.rundir import event_index
from hardy.rundir.events import EndEvent, EventKind, StartEvent, notice
from hardy.rundir.in_flight import InFlightStep
from hardy.rundir.ownership import Ownership
from hardy.rundir.status import Owner, Status, beat_seconds, clear_stop_request, is_prediction, read_status
from hardy.rundir.storage import Folder


class OwnedRun:
    def __init__(
        self, context: RunContext, folder: Folder, plan: ResumePlan, launcher: LauncherClient
    ) -> None:
        rank = context.peers.rank
        self.ownership = Ownership(folder, plan.attempt, plan.claim, on_lost=context.stops.request)
        folder = self.ownership.run
        self.context = replace(context, recorder=Recorder(rank, context.progress, folder, plan.attempt))
        """With a recorder that writes to the run folder."""
        self.folder, self.plan, self._launcher = folder, plan, launcher
        self.in_flight = InFlightStep(folder if rank == 0 else None, plan.attempt)
        self._has_restored = False
        self.heartbeat = StatusHeartbeat(
            self.context, self.ownership, launcher, None if rank else self._status
        )
        update = partial(event_index.update_index, folder, plan.attempt)
        seconds, on_error = event_index.UPDATE_SECONDS, self.context.recorder.record_thread_error
        self._indexer = None if rank else PeriodicThread("hardy-index", seconds, update, on_error)

    @cached_property
    def _status(self) -> StatusWriter:
        """The writer of status.json. Other ranks than 0 need one only after an alarm."""
        context, earlier = self.context, read_status(self.folder) or Status(RunState.RUNNING, epoch=0)
        status = replace(
            earlier,
            state=RunState.RUNNING,
            reason=None,
            seconds_per_step=None,
            attempt=self.plan.attempt,
            world_size=context.peers.size,
            restarts=self.plan.restarts,
            beat=0,
            beat_seconds=beat_seconds(self.folder),
            owner=Owner.of_this_process(self._launcher.id),
            launch=self._launcher.id,
            command=_command_line(),
            cwd=psutil.Process().cwd(),
            is_prediction=is_prediction(self.folder),
        )
        writer = StatusWriter(self.folder, context.progress, context.settings.checkpoint.monitor, status)
        if self._has_restored:
            writer.follow_progress()
        return writer

    def record_start(
        self,
        loaded: str | None,
        snapshot: Name | None,
        total_steps: int | None,
        hosts: list[str],
        sharded_loaders: list[str],
    ) -> None:
        """Record the `start` event, once the state is restored. It came from `loaded` or `snapshot`, if set."""
        self._has_restored = True
        context, progress, job = self.context, self.context.progress, current_job()
        if context.peers.rank:
            return
        lost_step = self._status.current().checkpoint_step if loaded is None and snapshot is None else None
        self._status.update(total_steps=total_steps)
        if not self.plan.is_new_run and snapshot is None:
            self._status.update(checkpoint=loaded, checkpoint_step=progress.step if loaded else None)
        self._status.follow_progress()
        source = "a snapshot in memory" if snapshot else loaded
        what = f"Resuming from {source}" if source else f"Starting in {self.folder}"
        where = f"{what} at step {progress.step}"
        if predicts := is_prediction(self.folder):
            where = f"Predicting into {self.folder.parent} from sample {progress.step} of {total_steps}"
        start = StartEvent(
            EventKind.START,
            f"{where}, on {context.peers.size} {context.device.type} rank(s).",
            began=self._launcher.process_started,
            world_size=context.peers.size,
            hosts=hosts,
            job=job,
            launch=self._launcher.id,
            fresh=self.plan.is_fresh,
            checkpoint=loaded,
            snapshot=str(snapshot) if snapshot else None,
            updates=progress.updates,
            sharded_loaders=sharded_loaders,
        )
        context.recorder.record(start)
        for warning in self.plan.warnings:
            context.recorder.record(notice(warning))
        if job and job.requeued and self.plan.attempt == 1 and not predicts:  # Training may have come first.
            warning = (
                f"WARNING: this job was requeued, but {self.folder} is empty, so training starts from the beginning. "
                "Is trainer.run_dir timestamped, or on a disk that only one node sees? Use a fixed, shared folder."
            )
            context.recorder.record(notice(warning))
        elif lost_step:
            gone = "parts up to sample" if predicts else "checkpoints up to step"
            context.recorder.record(notice(f"WARNING: the {gone} {lost_step} are gone. Starting over."))
        with suppress(OSError):
            self._status.write()

    def note_checkpoint(self, name: Name) -> None:
        self.note_saved(str(name), name.step)

    def note_saved(self, name: str, step: int) -> None:
        with suppress(OSError):
            self._status.update(checkpoint=name, checkpoint_step=step)

    def stop_heartbeat(self, timeout: float) -> None:
        self.heartbeat.close(timeout)
        record_timing(self.context)

    def record_end(self, error: HardyError | None, alarm: Alarm | None) -> None:
        """Record the attempt's `end` event. Without `error`, the run has finished."""
        running = self.in_flight.current
        end = EndEvent(
            EventKind.END,
            "Finished." if error is None else str(error),
            cause="Finished." if error is None else error.cause,
            state=RunState.FINISHED if error is None else error.state,
            exit_code=0 if error is None else error.exit_code,
            crashed=isinstance(error, Crashed),
            culprit=alarm.culprit if alarm else None,
            alarm=alarm.kind if alarm else None,
            blameless=alarm is None or alarm.blameless,
            in_step=running.batch.step if running and running.batch.loader == "train" else None,
            in_flight=running,
        )
        self.context.recorder.record(end, quiet=True)

    def write_last_status(self, error: HardyError | None, timeout: float) -> None:
        def write() -> None:
            if self.ownership.is_replaced():
                return
            self._status.write(*((RunState.FINISHED, None) if error is None else (error.state, str(error))))
            if isinstance(error, Stopped):
                clear_stop_request(self.folder)

        try:
            retry_io(write, timeout, "write the run's status")
        except OSError as storage_error:
            say(f"Could not write the run's status: {storage_error}")

    def close(self) -> None:
        self.in_flight.close()
        self.heartbeat.close()
        if self._indexer is not None:
            self._indexer.close(timeout=1)  # The index is only a cache.


def _command_line() -> list[str]:
    """What follows `python` to run this script again, with any credentials hidden."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    script = (
        ["-m", spec.name.removesuffix(".__main__")]
        if spec is not None and spec.name != "__main__"
        else sys.argv[:1]
    )
    return script + hide_in_arguments(sys.argv[1:])

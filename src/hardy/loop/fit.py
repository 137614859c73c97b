"""`Trainer.fit`: take the run over, build and restore it, assemble the loop, and run that."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from hardy.allocator import keeping_freed_memory
from hardy.callbacks import Hook
from hardy.checkpoint.catalog import Catalog, locate
from hardy.checkpoint.saver import Saver
from hardy.checkpoint.schedule import SaveSchedule
from hardy.checkpoint.store import CheckpointStore
from hardy.cluster import node_name
from hardy.config.settings import Settings
from hardy.data.batch import Unit
from hardy.data.sources import BatchSources
from hardy.data.stream_reader import keeps_own_state
from hardy.distributed.context import RunContext
from hardy.errors import Failed, RunState, StopTraining, UsageError
from hardy.faults.restarts import most_attempts_without_progress, without_progress
from hardy.loop.assembly import assemble_loop
from hardy.loop.build import Built, build
from hardy.loop.data_check import DataCheck
from hardy.loop.fatal_batches import FatalBatches
from hardy.loop.fit_start import open_loggers, start_fit
from hardy.loop.limits import is_complete
from hardy.loop.move_in.run import Training
from hardy.loop.owned_run import OwnedRun
from hardy.loop.provenance import Provenance, report_changes
from hardy.loop.read_ahead import ReadAhead
from hardy.loop.recorded_skips import RecordedSkips
from hardy.loop.rescue import Rescuer
from hardy.loop.restore import Restorer
from hardy.loop.result import Result
from hardy.loop.resume_plan import ResumePlan
from hardy.loop.session import Session
from hardy.loop.sharded_rescue import ShardedRescuer
from hardy.loop.snapshot_resume import SnapshotResume
from hardy.loop.spec import MakeSpec, TrainerSpec
from hardy.loop.start_up import StartUp
from hardy.loop.step_monitor import StepMonitor
from hardy.progress import Progress
from hardy.records import to_json
from hardy.reporting.console import say
from hardy.reporting.loggers.manager import are_loggers_behind
from hardy.rundir.events import Event, EventKind
from hardy.rundir.storage import Folder
from hardy.snapshot.node import NodeMemory
from hardy.snapshot.periodic import PeriodicSnapshots
from hardy.snapshot.rescue import rescue_to_memory


def fit(make_spec: MakeSpec, start_up: StartUp, session: Session) -> Result:
    launcher = session.launcher
    # The next attempt starts beside a rescuer that still holds its GPU, and ends it only here.
    may_overlap = launcher.is_first_session and not torch.cuda.is_initialized()
    memory = NodeMemory(session.context.peers, launcher.slots(), str(session.run_dir))
    if not (memory.newest and memory.newest.is_rescue):
        session.connect()
    run = session.acquire_run(memory.newest)
    context, plan, progress = run.context, run.plan, run.context.progress
    store = _open_store(run, session)
    resume = SnapshotResume(context, plan, memory, store)
    if resume.in_flight:
        session.finish_before_leaving(resume.in_flight)
    _refuse_crash_loop(context, plan)
    strategy = session.connect()
    spec = start_up.wrap(make_spec(context, strategy, None if plan.is_new_run else plan.layout))
    recorded_skips = RecordedSkips(run, strategy.data_rank.rank)
    skip_log = recorded_skips.log
    sources = BatchSources(context, strategy.data_rank, spec.classify_error, skip_log)
    session.cleanup.callback(sources.close)
    built = build(
        spec, context, session.lock, strategy, sources, saved_layout=plan.layout, is_new_run=plan.is_new_run
    )
    for section in ("checkpoint", "early_stopping"):
        if getattr(context.settings, section).monitor and not built.val_sources:
            raise StopTraining(
                UsageError(f"trainer.{section}.monitor needs a validation: define val_dataloader().")
            )
    restorer = Restorer(
        context, built.state, built.meta, built.train_source, session.config.flat, recorded_skips.after_load
    )
    snapshot = resume.restore(restorer, session.own_group)
    loaded = None if snapshot else _restore(restorer, run, resume.checkpoints, spec, built)
    if loaded is None and snapshot is None:
        strategy.sync_initial_state(built.state.attributes)
    source = built.train_source
    assert source is not None
    hosts, provenance = (
        context.peers.gather("hosts", node_name()),
        Provenance.of_this_job(context, strategy.shards),
    )
    fatal = FatalBatches(context, strategy, plan.attempts, run.in_flight)
    monitor = StepMonitor(
        context,
        plan,
        fatal,
        skip_log,
        hosts=hosts,
        has_snapshot=snapshot is not None,
        after_first_step=partial(launcher.report_first_step, start_up.cost(launcher.seconds_before_session)),
    )
    can_go_back = source.layout.unit is not Unit.STREAM_BATCHES or keeps_own_state(built.train_loader.dataset)
    batches = ReadAhead(context, source, built.state, monitor, can_go_back=can_go_back)
    data = DataCheck(context, source, built.train_loader, built.state, batches, built.adjustments)
    about = {
        "config": session.config.flat,
        "layout": to_json(source.layout),
        "provenance": to_json(provenance),
    }

    def describe() -> dict[str, Any]:
        return about | {"data": data.describe()}

    saver = Saver(
        context,
        built.state,
        store,
        about=describe,
        local_ranks=session.place.local_size,
        before_commit=partial(spec.callbacks.call, Hook.BEFORE_COMMIT),
        in_flight=resume.in_flight,
    )
    snapshots = PeriodicSnapshots(context, built.state, memory, run.ownership, describe)
    session.cleanup.callback(lambda: memory.free() if session.final_state is RunState.FINISHED else None)
    session.cleanup.callback(saver.close)
    session.cleanup.callback(snapshots.close)
    if restorer.manifest is not None and not plan.is_new_run:
        data.expect(restorer.about_data)
        report_changes(restorer.manifest, provenance, source.layout, context)
    loop = assemble_loop(
        spec,
        built,
        run,
        session,
        strategy,
        saver=saver,
        snapshots=snapshots,
        monitor=monitor,
        fatal=fatal,
        batches=batches,
        data=data,
        restorer=restorer,
        skip_log=skip_log,
    )
    every_source = {"train": source, **built.val_sources}
    run.record_start(
        loaded,
        snapshot,
        spec.view.total_steps,
        hosts,
        [name for name, own in every_source.items() if own.layout.sharded],
    )
    if (loaded and not plan.is_new_run) or (snapshot and resume.is_saved):
        saver.note_restored()
        if context.peers.rank == 0:
            saver.prune()
    spec.callbacks.call(Hook.SETUP, context, built.state, saver, built.train_loader)
    if progress.ended and is_complete(progress, context.settings) and not plan.is_new_run:
        if context.peers.rank == 0 and are_loggers_behind(run.folder):
            open_loggers(spec, run, session)
        _say(
            context,
            f"{run.folder} had already finished, at step {progress.step}. Its final state is restored.",
        )
    else:
        start_fit(spec, built, run, session, has_snapshots=memory.is_on_all_nodes)
        to_memory = partial(rescue_to_memory, memory=memory, store=store, context=context)
        session.start_training(
            (ShardedRescuer if strategy.shards > 1 else Rescuer)(
                context,
                run.ownership,
                state=built.state,
                saver=saver,
                monitor=monitor,
                metrics=loop.metrics,
                to_memory=to_memory if may_overlap and memory.is_on_all_nodes else None,
            )
        )
        run.heartbeat.show_progress()
        with keeping_freed_memory() if context.device.type == "cpu" else nullcontext():
            loop.run()
        why = _describe_early_stop(progress, context.settings)
        _say(context, f"Finished at step {progress.step}{why}.{_describe_skips(progress, run.folder)}")
    best = progress.best_step, progress.best_value
    return Result(
        progress.step, progress.epoch, dict(progress.metrics), str(run.folder), *best, progress.inexact_from
    )


def _refuse_crash_loop(context: RunContext, plan: ResumePlan) -> None:
    stalled = without_progress(plan.attempts, plan.updates)
    if len(stalled) < most_attempts_without_progress(context.settings.faults.retries):
        return
    if steps := [attempt.died_in.batch.step for attempt in stalled if attempt.died_in is not None]:
        event = Event(EventKind.SKIPS_REVERTED, "Skipping steps did not help.", rank=0, step=min(steps))
        context.recorder.record(event, quiet=True)
    problem = (
        f"{len(stalled)} attempts in a row have made no progress. The first ended with:\n{stalled[0].reason}"
    )
    raise StopTraining(Failed(problem))


def _restore(
    restorer: Restorer, run: OwnedRun, checkpoints: tuple[str, ...], spec: TrainerSpec, built: Built
) -> str | None:
    """Load the run's state or its initial weights. Returns the checkpoint that was loaded, if any."""
    plan, settings = run.plan, run.context.settings
    if plan.is_new_run and settings.resume_from:
        if not checkpoints:
            training = Training(spec.view.optimizers, built.schedulers, built.precision, spec.is_lightning)
            return restorer.from_file(settings.resume_from, training, spec.adopt)
        root = run.context.peers.run_on_all("locate", lambda: locate(str(settings.resume_from))[0].parent)
        return str(root / restorer.from_first_good(root, checkpoints, is_own=False))
    if checkpoints:
        return restorer.from_first_good(Catalog(run.folder).root, checkpoints, is_own=True)
    restorer.from_start()
    return None


def _open_store(run: OwnedRun, session: Session) -> CheckpointStore:
    uptime = sum(attempt.seconds for attempt in run.plan.attempts)
    crashes = sum(attempt.crashed for attempt in run.plan.attempts)
    return CheckpointStore(
        run.context,
        run.ownership,
        SaveSchedule(run.context.settings.checkpoint, uptime, crashes),
        writer_peers=session.channel.writer_peers,
        after_commit=run.note_checkpoint,
    )


def _say(context: RunContext, message: str) -> None:
    if context.peers.rank == 0:
        say(message)


def _describe_early_stop(progress: Progress, settings: Settings) -> str:
    (name, mode), patience = settings.stopping_metric, settings.early_stopping.patience
    if not patience or progress.stale_validations < patience:
        return ""
    return f", early: {name} has not {'risen' if mode == 'max' else 'fallen'} in {patience} validation(s)"


def _describe_skips(progress: Progress, run_dir: Folder) -> str:
    samples, steps = progress.skipped_samples, progress.skipped_steps
    text = f" {samples} sample(s) were dropped and {steps} step(s) skipped; see: hardy events {run_dir}"
    return text if samples or steps else ""

"""`Trainer.fit`: take the run over, build and restore it, assemble the loop, and run that."""

from functools import partial
from typing import Any

import torch

from hardy.callbacks import Hook
from hardy.checkpoint.catalog import Catalog, locate
from hardy.checkpoint.saver import Saver
from hardy.checkpoint.schedule import SaveSchedule
from hardy.checkpoint.store import CheckpointStore
from hardy.cluster import cores_on_node, node_name
from hardy.data.batch import Unit
from hardy.data.sources import BatchSources
from hardy.data.stream_reader import keeps_own_state
from hardy.distributed.context import RunContext
from hardy.errors import Failed, RunState, StopTraining, UsageError
from hardy.faults.restarts import most_attempts_without_progress, without_progress
from hardy.faults.skip_log import SkipLog
from hardy.loop.build import Built, build, make_evaluator, make_transactions, place_modules
from hardy.loop.checkpoints import Checkpoints
from hardy.loop.data_check import DataCheck
from hardy.loop.fatal_batches import FatalBatches
from hardy.loop.limits import is_complete
from hardy.loop.owned_run import OwnedRun
from hardy.loop.provenance import Provenance, report_changes
from hardy.loop.read_ahead import ReadAhead
from hardy.loop.recorded_skips import RecordedSkips
from hardy.loop.rescue import Rescuer
from hardy.loop.restore import Restorer
from hardy.loop.result import Result
from hardy.loop.resume_plan import ResumePlan
from hardy.loop.rollback import Rollback
from hardy.loop.session import Session
from hardy.loop.snapshot_resume import SnapshotResume
from hardy.loop.spec import MakeSpec, TrainerSpec
from hardy.loop.start_up import StartUp
from hardy.loop.step_monitor import StepMonitor
from hardy.loop.training import TrainingLoop
from hardy.loop.unused_settings import unused_settings
from hardy.loop.validation import Validation
from hardy.parallel.strategy import Strategy
from hardy.periodic import PeriodicThread
from hardy.progress import Progress
from hardy.records import to_json
from hardy.reporting.console import say
from hardy.reporting.loggers.manager import Loggers, are_loggers_behind
from hardy.rundir.events import Event, EventKind, notice
from hardy.rundir.status import beat_seconds
from hardy.rundir.storage import Folder
from hardy.snapshot.node import NodeMemory
from hardy.snapshot.periodic import PeriodicSnapshots
from hardy.snapshot.rescue import rescue_to_memory
from hardy.step.metrics import StepMetrics
from hardy.step.sample_search import SampleSearch
from hardy.step.skips import StepSkips
from hardy.step.stepper import Stepper
from hardy.step.vote import Vote
from hardy.step.waiting import Waiting
from hardy.text import abbreviate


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
    built = build(spec, context, session.lock, sources, saved_layout=plan.layout, is_new_run=plan.is_new_run)
    if context.settings.checkpoint.monitor and not built.val_sources:
        raise StopTraining(
            UsageError("trainer.checkpoint.monitor needs a validation: define val_dataloader().")
        )
    restorer = Restorer(
        context, built.state, built.train_source, session.config.flat, recorded_skips.after_load
    )
    snapshot = resume.restore(restorer, session.own_group)
    loaded = None if snapshot else _restore(restorer, run, resume.checkpoints)
    if loaded is None and snapshot is None:
        strategy.sync_initial_state(built.state.attributes)
    source = built.train_source
    assert source is not None
    hosts, provenance = context.peers.gather("hosts", node_name()), Provenance.of_this_job(context)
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
    loop = _assemble_loop(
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
            _open_loggers(spec, run, session)
        _say(
            context,
            f"{run.folder} had already finished, at step {progress.step}. Its final state is restored.",
        )
    else:
        _start(spec, built, run, session, has_snapshots=memory.is_on_all_nodes)
        to_memory = partial(rescue_to_memory, memory=memory, store=store, context=context)
        session.start_training(
            Rescuer(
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
        loop.run()
        _say(context, f"Finished at step {progress.step}.{_describe_skips(progress, run.folder)}")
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


def _restore(restorer: Restorer, run: OwnedRun, checkpoints: tuple[str, ...]) -> str | None:
    """Load the run's state or its initial weights. Returns the checkpoint that was loaded, if any."""
    plan, settings = run.plan, run.context.settings
    if plan.is_new_run and settings.resume_from:
        root = run.context.peers.run_on_all("locate", lambda: locate(str(settings.resume_from))[0].parent)
        return str(root / restorer.from_first_good(root, checkpoints, is_own=False))
    if checkpoints:
        return restorer.from_first_good(Catalog(run.folder).root, checkpoints, is_own=True)
    if settings.init_from:
        restorer.from_weights(settings.init_from)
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


def _assemble_loop(
    spec: TrainerSpec,
    built: Built,
    run: OwnedRun,
    session: Session,
    strategy: Strategy,
    *,
    saver: Saver,
    snapshots: PeriodicSnapshots,
    monitor: StepMonitor,
    fatal: FatalBatches,
    batches: ReadAhead,
    data: DataCheck,
    restorer: Restorer,
    skip_log: SkipLog,
) -> TrainingLoop:
    context, state, source = run.context, built.state, built.train_source
    assert source is not None
    vote = Vote(context, saver.is_due_or_has_failed, snapshots.is_due)
    metrics = StepMetrics(context.progress, context.recorder)
    transactions = make_transactions(spec, context, built, strategy, vote)
    for transaction in transactions:
        session.cleanup.callback(transaction.close)
    skips = StepSkips(context, state, skip_log, source.layout, parts=len(transactions))
    rollback = Rollback(
        context,
        Catalog(run.folder),
        state=state,
        saver=saver,
        snapshots=snapshots,
        restorer=restorer,
        data=data,
        skip_log=skip_log,
        earlier_rollbacks=run.plan.rollbacks,
    )
    stepper = Stepper(
        context,
        transactions,
        source,
        state=state,
        schedulers=built.schedulers,
        skips=skips,
        search=SampleSearch(context, strategy, skips),
        waiting=Waiting(context, "The training step", run.in_flight),
        metrics=metrics,
        vote=vote,
        callbacks=spec.callbacks,
        check_weights=rollback.check_weights,
        note_loaded=data.note_loaded,
    )
    checkpoints = Checkpoints(
        context,
        saver,
        snapshots,
        monitor=monitor,
        skips=skips,
        metrics=metrics,
        rollback=rollback,
        unsaved=built.unsaved,
        data=data,
    )
    evaluator = make_evaluator(spec, context, built, strategy, skip_log, fatal)
    validation = Validation(
        context,
        evaluator,
        state=state,
        strategy=strategy,
        hooks=built.hooks,
        schedulers=built.schedulers,
        checkpoints=checkpoints,
    )
    return TrainingLoop(
        context,
        batches,
        data,
        stepper,
        monitor,
        skips,
        metrics,
        built.hooks,
        validation,
        checkpoints,
        rollback,
        vote,
    )


def _start(spec: TrainerSpec, built: Built, run: OwnedRun, session: Session, has_snapshots: bool) -> None:
    """Open the loggers, call `on_fit_start`, and check that the state is complete and can be saved."""
    context, progress, state = run.context, run.context.progress, built.state
    if run.plan.is_new_run and is_complete(progress, context.settings):
        warning = (
            f"WARNING: nothing is left to train: resume_from is at step {progress.step}, in epoch "
            f"{progress.epoch}. max_steps and max_epochs count from the start of that run."
        )
        context.recorder.record(notice(warning))
    progress.ended = False
    if context.peers.rank == 0:
        _open_loggers(spec, run, session)
    built.hooks.call_and_record(Hook.FIT_START)
    place_modules(state.attributes, built.precision)
    if missing := state.load_pending():
        raise UsageError(
            f"The checkpoint holds self.{abbreviate(missing)}, which the trainer does not have at start-up. "
            "Create it in configure_model(), or drop it with trainer.checkpoint.exclude."
        )
    state.refresh()
    assert built.train_source is not None
    layout, names = built.train_source.layout, state.attributes.names()
    for warning in unused_settings(context.settings, layout, names, validates=bool(built.val_sources)):
        context.recorder.record(notice(warning))
    workers, cores = getattr(built.train_loader, "num_workers", 0) * session.place.local_size, cores_on_node()
    if cores and workers > cores:
        warning = (
            f"WARNING: {workers} loader workers share the {cores} core(s) that the job has on {node_name()}. "
            "Ask for more with 'hardy submit --cpus-per-rank', or lower num_workers."
        )
        context.recorder.record(notice(warning))
    state.metrics.pool()
    context.peers.run_on_all("savable", state.capture)
    if (
        context.peers.size > 1
        and not has_snapshots
        and any(context.peers.gather("own part", state.has_per_rank_state()))
    ):
        message = (
            "Each rank has state of its own, so there is no rescue checkpoint. "
            "After a crash, the run resumes from the last regular one. The snapshots of 'hardy run' lose less."
        )
        context.recorder.record(notice(message))


def _open_loggers(spec: TrainerSpec, run: OwnedRun, session: Session) -> None:
    context = run.context
    loggers = Loggers(
        spec.configure_loggers, run.folder, session.config.flat, context.progress.step, context.recorder
    )
    session.cleanup.callback(lambda: loggers.close(session.final_state))
    seconds, on_error = beat_seconds(run.folder), context.recorder.record_thread_error
    session.cleanup.callback(PeriodicThread("hardy-loggers", seconds, loggers.flush, on_error).close)


def _say(context: RunContext, message: str) -> None:
    if context.peers.rank == 0:
        say(message)


def _describe_skips(progress: Progress, run_dir: Folder) -> str:
    samples, steps = progress.skipped_samples, progress.skipped_steps
    text = f" {samples} sample(s) were dropped and {steps} step(s) skipped; see: hardy events {run_dir}"
    return text if samples or steps else ""

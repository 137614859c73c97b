"""Puts the training loop together, from what an attempt has built and restored."""

from hardy.checkpoint.catalog import Catalog
from hardy.checkpoint.saver import Saver
from hardy.faults.skip_log import SkipLog
from hardy.loop.build import Built, make_evaluator, make_transactions
from hardy.loop.checkpoints import Checkpoints
from hardy.loop.data_check import DataCheck
from hardy.loop.fatal_batches import FatalBatches
from hardy.loop.owned_run import OwnedRun
from hardy.loop.read_ahead import ReadAhead
from hardy.loop.restore import Restorer
from hardy.loop.rollback import Rollback
from hardy.loop.session import Session
from hardy.loop.spec import TrainerSpec
from hardy.loop.step_monitor import StepMonitor
from hardy.loop.training import TrainingLoop
from hardy.loop.validation import Validation
from hardy.parallel.strategy import Strategy
from hardy.snapshot.periodic import PeriodicSnapshots
from hardy.step.metrics import StepMetrics
from hardy.step.sample_search import SampleSearch
from hardy.step.skips import StepSkips
from hardy.step.stepper import Stepper
from hardy.step.vote import Vote
from hardy.step.waiting import Waiting


def assemble_loop(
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
        evaluation_weights=built.evaluation_weights,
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

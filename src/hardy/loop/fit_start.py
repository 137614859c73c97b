"""What comes between restoring and the first step: loggers, `on_fit_start` and checks of the set-up."""

from hardy.callbacks import Hook
from hardy.cluster import cores_on_node, node_name
from hardy.errors import UsageError
from hardy.loop.build import Built, place_modules
from hardy.loop.frozen_base import suggest_leaving_out
from hardy.loop.limits import is_complete
from hardy.loop.owned_run import OwnedRun
from hardy.loop.session import Session
from hardy.loop.spec import TrainerSpec
from hardy.loop.unused_settings import unused_settings
from hardy.periodic import PeriodicThread
from hardy.reporting.loggers.manager import Loggers
from hardy.rundir.events import notice
from hardy.rundir.status import beat_seconds
from hardy.text import abbreviate


def start_fit(spec: TrainerSpec, built: Built, run: OwnedRun, session: Session, has_snapshots: bool) -> None:
    """Open the loggers, call `on_fit_start`, and check that the state is complete and can be saved."""
    context, progress, state = run.context, run.context.progress, built.state
    if run.plan.is_new_run and is_complete(progress, context.settings):
        warning = (
            f"WARNING: nothing is left to train: resume_from is at step {progress.step}, in epoch "
            f"{progress.epoch}. max_steps and max_epochs count from the start of that run."
        )
        context.recorder.record(notice(warning))
    if progress.end_changed_weights and not is_complete(progress, context.settings):
        progress.mark_inexact("the run went on from weights that its last hook had changed")
        warning = (
            "WARNING: a hook changed the weights when this run finished, and training goes on from those. For the "
            f"trained ones, name the first checkpoint of step {progress.step} in resume_from, with a new run_dir."
        )
        context.recorder.record(notice(warning))
    progress.ended = progress.end_changed_weights = False
    if context.peers.rank == 0:
        open_loggers(spec, run, session)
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
    if suggestion := suggest_leaving_out(state):
        context.recorder.record(notice(suggestion))
    workers, cores = getattr(built.train_loader, "num_workers", 0) * session.place.local_size, cores_on_node()
    if cores and workers > cores:
        warning = (
            f"WARNING: {workers} loader workers share the {cores} core(s) that the job has on {node_name()}. "
            "Ask for more with 'hardy submit --cpus-per-rank', or lower num_workers."
        )
        context.recorder.record(notice(warning))
    state.metrics.pool()
    context.peers.run_on_all("savable", state.capture)
    if state.shards == context.peers.size > 1 and not has_snapshots:
        message = (
            "Each shard of the model is on one rank only, so when a rank dies, the run resumes from the last regular "
            "checkpoint. The snapshots of 'hardy run' lose less, and with a smaller trainer.shard_size nothing is lost."
        )
        context.recorder.record(notice(message))
    elif (
        context.peers.size > 1
        and not has_snapshots
        and any(context.peers.gather("own part", state.has_per_rank_state()))
    ):
        message = (
            "Each rank has state of its own, so there is no rescue checkpoint. "
            "After a crash, the run resumes from the last regular one. The snapshots of 'hardy run' lose less."
        )
        context.recorder.record(notice(message))


def open_loggers(spec: TrainerSpec, run: OwnedRun, session: Session) -> None:
    context = run.context
    loggers = Loggers(
        spec.configure_loggers, run.folder, session.config.flat, context.progress.step, context.recorder
    )
    spec.view.loggers = loggers.given
    session.cleanup.callback(lambda: loggers.close(session.final_state))
    seconds, on_error = beat_seconds(run.folder), context.recorder.record_thread_error
    session.cleanup.callback(PeriodicThread("hardy-loggers", seconds, loggers.flush, on_error).close)

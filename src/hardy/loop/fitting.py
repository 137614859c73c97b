"""`fit` and `validate`: from a trainer's recipe to a running loop."""

from contextlib import suppress
from dataclasses import asdict

from hardy.checkpoint.catalog import Catalog, Name, locate
from hardy.checkpoint.ownership import Ownership
from hardy.checkpoint.saver import Office, Saver, ShowProgress
from hardy.data.batch import Feed
from hardy.errors import Failed, UsageError
from hardy.faults.restarts import most_attempts_without_progress, without_progress
from hardy.loop.assembly import Machine, assemble, equalise_replicas, place_modules
from hardy.loop.boundaries import Boundaries
from hardy.loop.guard import Guard
from hardy.loop.heartbeat import Repeater
from hardy.loop.recipe import Recipe, View
from hardy.loop.rescue import Rescue
from hardy.loop.restoring import Restorer
from hardy.loop.result import Result
from hardy.loop.rollback import Rollback
from hardy.loop.session import Session
from hardy.loop.training import Loop
from hardy.process.peers import Halt
from hardy.process.scheduler import current_job, node_name
from hardy.record.loggers import Loggers, are_loggers_behind
from hardy.record.progress_bar import say
from hardy.record.status_writer import beat_seconds
from hardy.step.stepper import Hooks, Stepper
from hardy.step.transaction import Transaction
from hardy.text import some


def fit(recipe: Recipe, view: View, session: Session) -> Result:
    owned, progress = session.own_run(), view.progress
    _refuse_crash_loop(session)
    machine = assemble(recipe, view, session, session.briefing.layout)
    assert machine.feed is not None
    if session.settings.checkpoint.monitor and not machine.evaluator.feeds:
        raise Halt(UsageError("trainer.checkpoint.monitor needs a validation: define val_dataloader()."))
    loaded = _restore(machine, session)
    boundaries, saver = Boundaries(machine, recipe), _open_saver(machine, machine.feed, owned, session)
    hosts = session.world.peers.gather("hosts", node_name())
    loop, rescue = _build_loop(recipe, view, machine, machine.feed, boundaries, saver, session, hosts)
    _record_start(loaded, hosts, view, session)
    if loaded and not session.briefing.is_foreign:
        saver.note_restored()
        if session.world.rank == 0:
            saver.prune()
    if progress.ended and loop.is_complete() and not session.briefing.is_foreign:
        if session.world.rank == 0 and are_loggers_behind(session.run):
            _open_loggers(recipe, session)
        _say(
            session,
            f"{session.run} had already finished, at step {progress.step}. Its final state is restored.",
        )
    else:
        if session.briefing.is_foreign and loop.is_complete():
            message = (
                f"WARNING: nothing is left to train: resume_from is at step {progress.step}, in epoch "
                f"{progress.epoch}. max_steps and max_epochs count from the start of that run."
            )
            session.recorder.announce("notice", message)
        progress.ended = False
        _begin(recipe, machine, boundaries, rescue, session)
        loop.run()
        _say(session, f"Finished at step {progress.step}." + _skips_told(session))
    best = progress.best_step, progress.best_value
    return Result(
        progress.step, progress.epoch, dict(progress.metrics), str(session.run), *best, progress.inexact_from
    )


def validate(
    recipe: Recipe, view: View, session: Session, checkpoint: str | None, is_built: bool
) -> dict[str, float]:
    """Reads the run folder at most, so it may run beside the job that trains in it."""
    settings, peers = session.settings, session.world.peers
    machine = assemble(recipe, view, session, None, keep_model=is_built and checkpoint is None)
    if not machine.evaluator.feeds:
        raise Halt(UsageError("validate() needs val_dataloader() to return a DataLoader."))
    restorer, which = Restorer(machine, session), checkpoint if checkpoint in ("latest", "best") else None
    source = settings.run_dir if which else checkpoint
    if checkpoint is None and not is_built:
        has_own = peers.broadcast("has own", any(name.step for name in Catalog(session.run).list().usable))
        source = settings.run_dir if has_own else settings.resume_from
        if source is None and settings.init_from:
            restorer.from_weights(settings.init_from)
        elif source is None:
            _say(session, f"{session.run} has no checkpoint, so this validates the model as configured.")
    if source is not None:
        folders = peers.agree("locate", lambda: locate(source, which or "latest"))
        names = peers.broadcast("names", [folder.name for folder in folders])
        restorer.from_first_good(folders[0].parent, names, is_own=False)
    return Boundaries(machine, recipe).finish_metrics(machine.evaluator.run().metrics)


def _say(session: Session, message: str) -> None:
    if session.world.rank == 0:
        say(message)


def _skips_told(session: Session) -> str:
    samples, steps = session.progress.skipped_samples, session.progress.skipped_steps
    told = f" {samples} sample(s) were dropped and {steps} step(s) skipped; see: hardy events {session.run}"
    return told if samples or steps else ""


def _refuse_crash_loop(session: Session) -> None:
    briefing = session.briefing
    stalled = without_progress(briefing.attempts, briefing.updates)
    if len(stalled) >= most_attempts_without_progress(session.settings.faults.retries):
        if steps := [attempt.died_in_step for attempt in stalled if attempt.died_in_step is not None]:
            session.recorder.note_once("skips_withdrawn", "Skipping steps did not help.", step=min(steps))
        raise Halt(
            Failed(
                f"{len(stalled)} attempts in a row have made no progress. The first ended thus:\n{stalled[0].reason}"
            )
        )


def _restore(machine: Machine, session: Session) -> str | None:
    """Returns the checkpoint that was loaded, if any."""
    briefing, settings, restorer = session.briefing, session.settings, Restorer(machine, session)
    for decision in briefing.decisions:
        machine.tools.around.ledger.add(decision, session.world.rank)
    if briefing.is_foreign and settings.resume_from:
        root = session.world.peers.agree("locate", lambda: locate(str(settings.resume_from))[0].parent)
        return str(root / restorer.from_first_good(root, briefing.checkpoints, is_own=False))
    if briefing.checkpoints:
        return restorer.from_first_good(Catalog(session.run).root, briefing.checkpoints, is_own=True)
    if settings.init_from:
        restorer.from_weights(settings.init_from)
    if session.world.size > 1:
        equalise_replicas(machine)
    return None


def _open_saver(machine: Machine, feed: Feed, owned: Ownership, session: Session) -> Saver:
    def on_commit(name: Name) -> None:
        if session.ending.status is not None:
            with suppress(OSError):
                session.ending.status().facts.update(checkpoint=str(name), checkpoint_step=name.step)

    attempts = session.briefing.attempts
    uptime, failures = (
        sum(attempt.seconds for attempt in attempts),
        sum(attempt.crashed for attempt in attempts),
    )
    office = Office(owned, session.world, session.activity, session.recorder, on_commit, uptime, failures)
    about = {"config": session.config.flat, "layout": asdict(feed.layout)}
    saver = Saver(machine.state, session.progress, session.settings, about, office)
    session.cleanup.callback(saver.close)
    session.gate.before_change = saver.snapshot.await_copy
    machine.tools.vote.saves_need_attention = saver.needs_attention
    if session.time_limit is not None:
        session.time_limit.save_seconds = lambda: saver.seconds
    return saver


def _build_loop(
    recipe: Recipe,
    view: View,
    machine: Machine,
    feed: Feed,
    boundaries: Boundaries,
    saver: Saver,
    session: Session,
    hosts: list[str],
) -> tuple[Loop, Rescue]:
    tools, rollback = machine.tools, Rollback(machine, saver, session)
    transactions = [
        Transaction(update, part, tools, machine.modules, recipe.hooks)
        for part, update in enumerate(machine.optimization.updates)
    ]
    hooks = Hooks(
        after_update=recipe.hooks.get("on_after_update"),
        show_outputs=lambda outputs: setattr(view, "step_outputs", outputs),
        check_weights=rollback.check_weights,
        mark=machine.state.mark,
    )
    stepper = Stepper(transactions, feed, machine.schedule, hooks, tools)
    session.cleanup.callback(stepper.close)
    guard = Guard(stepper, tools.around, session, hosts)

    def can_rescue() -> bool:
        return (session.world.size == 1 or not machine.state.has_own_part()) and not guard.is_on_probation()

    def rescue(turn: int, show_progress: ShowProgress) -> bool:
        stepper.read_late_logs()
        session.recorder.adopt_recent_metrics()
        return saver.rescue(tools.undo.before(), turn, show_progress)

    session.ending.can_rescue = can_rescue
    return Loop(feed, stepper, boundaries, saver, rollback, guard, tools), rescue


def _record_start(loaded: str | None, hosts: list[str], view: View, session: Session) -> None:
    progress, briefing, job = view.progress, session.briefing, current_job()
    if session.world.rank or session.ending.status is None:
        return
    status = session.ending.status()
    lost_step = status.facts["checkpoint_step"] if loaded is None else None
    status.facts["total_steps"] = view.total_steps
    if not briefing.is_foreign:
        status.facts.update(checkpoint=loaded, checkpoint_step=loaded and progress.step)
    status.follow_progress(session.settings.checkpoint.monitor)
    message = f"Resuming from {loaded}" if loaded else f"Starting in {session.run}"
    session.recorder.tell(
        "start",
        f"{message} at step {progress.step}, on {session.world.size} {session.world.device.type} rank(s).",
        began=session.launcher.process_started,
        world_size=session.world.size,
        hosts=hosts,
        job=job and asdict(job),
        launch=session.launcher.id,
        fresh=briefing.is_fresh,
        checkpoint=loaded,
        updates=progress.updates,
    )
    if job and job.requeued and briefing.attempt == 1:
        session.recorder.tell(
            "notice",
            f"WARNING: this job was requeued, but {session.run} is empty, so training starts from the beginning. "
            "Is trainer.run_dir timestamped, or on a disk that only one node sees? Use a fixed, shared folder.",
        )
    elif lost_step:
        session.recorder.tell(
            "notice", f"WARNING: the checkpoints up to step {lost_step} are gone. Starting over."
        )
    with suppress(OSError):
        status.write()


def _begin(
    recipe: Recipe, machine: Machine, boundaries: Boundaries, rescue: Rescue, session: Session
) -> None:
    ending, state = session.ending, machine.state
    if session.world.rank == 0:
        _open_loggers(recipe, session)
    boundaries.call_and_record("on_fit_start")
    place_modules(machine.attributes, machine.tools.precision)
    if homeless := state.place_homeless():
        raise UsageError(
            f"The checkpoint holds self.{some(homeless)}, which the trainer does not have at start-up. Create it in "
            "configure_model(), or drop it with trainer.checkpoint.exclude."
        )
    machine.tools.undo.refresh()
    session.world.peers.agree("savable", state.capture)
    if session.world.size > 1 and any(session.world.peers.gather("own part", state.has_own_part())):
        message = "Each rank has state of its own, so none can save alone. A crash goes back to the last checkpoint."
        session.recorder.announce("notice", message)
    ending.rescue = rescue
    if ending.heartbeat is not None:
        ending.heartbeat.show_progress()


def _open_loggers(recipe: Recipe, session: Session) -> None:
    loggers = Loggers(
        recipe.configure_loggers, session.run, session.config.flat, session.progress.step, session.recorder
    )
    session.cleanup.callback(lambda: loggers.close(session.state))
    session.cleanup.callback(Repeater("hardy-loggers", beat_seconds(session.run), loggers.flush).close)

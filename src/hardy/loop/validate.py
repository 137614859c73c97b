"""`Trainer.validate`. It only reads the run folder, so it may run beside the job that trains in it."""

from hardy.checkpoint.catalog import Catalog, locate
from hardy.data.sources import BatchSources
from hardy.distributed.context import RunContext
from hardy.errors import StopTraining, UsageError
from hardy.faults.skip_log import SkipLog
from hardy.loop.build import build, make_evaluator
from hardy.loop.restore import Restorer
from hardy.loop.session import Session
from hardy.loop.spec import MakeSpec
from hardy.rundir.events import notice
from hardy.rundir.storage import Folder


def validate(
    make_spec: MakeSpec, checkpoint: str | None, has_model: bool, session: Session
) -> dict[str, float]:
    """Validate a checkpoint, or else the model that an earlier call has left, if the trainer `has_model`."""
    context, strategy, skip_log = session.context, session.connect(), SkipLog()
    spec = make_spec(context, strategy, None)
    sources = BatchSources(context, strategy.data_rank, spec.classify_error, skip_log)
    session.cleanup.callback(sources.close)
    keep_model = has_model and checkpoint is None
    built = build(spec, context, session.lock, strategy, sources, keep_model=keep_model)
    if not built.val_sources:
        raise StopTraining(UsageError("validate() needs val_dataloader() to return a DataLoader."))
    if not keep_model:
        restorer = Restorer(context, built.state, built.meta, built.train_source, session.config.flat)
        _restore(restorer, checkpoint, context, session.run_dir)
    evaluator = make_evaluator(spec, context, built, strategy, skip_log)
    with built.state.eval_mode():
        return built.hooks.end_validation(evaluator.run().metrics)


def _restore(restorer: Restorer, checkpoint: str | None, context: RunContext, run_dir: Folder) -> None:
    settings, peers = context.settings, context.peers
    which = checkpoint if checkpoint in ("latest", "best") else None
    location = settings.run_dir if which else checkpoint
    if checkpoint is None:
        has_own = peers.broadcast("has own", any(name.step for name in Catalog(run_dir).list().usable))
        location = settings.run_dir if has_own else settings.resume_from
    if location is not None:
        folders = peers.run_on_all("locate", lambda: locate(location, which or "latest"))
        names = peers.broadcast("names", [folder.name for folder in folders])
        restorer.from_first_good(folders[0].parent, names, is_own=False)
        return
    restorer.from_start()
    if not settings.init_from:
        context.recorder.record(
            notice(f"{run_dir} has no checkpoint, so this validates the model as configured.")
        )

"""Building the model and loading its weights outside `fit`. It only reads the run folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hardy.checkpoint.catalog import Catalog
from hardy.checkpoint.export import averages_in
from hardy.data.sources import BatchSources
from hardy.distributed.context import RunContext
from hardy.loop.build import Built, build
from hardy.loop.restore import Restorer
from hardy.loop.session import Session
from hardy.loop.spec import TrainerSpec
from hardy.parallel.strategy import Strategy
from hardy.rundir.events import notice
from hardy.rundir.storage import Folder


@dataclass(frozen=True)
class Loaded(Built):
    weights_from: str
    """In words."""


def load_model(
    spec: TrainerSpec,
    context: RunContext,
    session: Session,
    strategy: Strategy,
    sources: BatchSources,
    *,
    run_dir: Folder,
    checkpoint: str | None,
    has_model: bool,
) -> Loaded:
    """Load a checkpoint, or else keep the model that an earlier call has left, if the trainer `has_model`."""
    keep_model = has_model and checkpoint is None
    built = build(spec, context, session.lock, strategy, sources, keep_model=keep_model)
    if keep_model:
        weights_from = f"the trainer's model, at step {context.progress.step} of {run_dir}"
    else:
        weights_from = _restore(spec, built, session.config.flat, checkpoint, context, strategy, run_dir)
    return Loaded(**vars(built), weights_from=weights_from)


def _restore(
    spec: TrainerSpec,
    built: Built,
    config: Mapping[str, Any],
    checkpoint: str | None,
    context: RunContext,
    strategy: Strategy,
    run_dir: Folder,
) -> str:
    settings, peers = context.settings, context.peers
    restorer = Restorer(context, built.state, built.meta, built.train_source, config)
    which = checkpoint if checkpoint in ("latest", "best") else None
    location = settings.run_dir if which else checkpoint
    if checkpoint is None:
        has_own = peers.broadcast("has own", any(name.step for name in Catalog(run_dir).list().usable))
        location = settings.run_dir if has_own else settings.resume_from
    if location is not None:
        found = restorer.from_other_run(location, which or "latest", spec.adopt)
        held = restorer.manifest.state["attributes"] if restorer.manifest else {}
        for name in sorted(averages_in(held) - built.state.attributes.callbacks().keys()):
            message = (
                f"The trainer lacks {name}, so the trained weights are used, and not their saved average."
            )
            context.recorder.record(notice(message))
        return found
    restorer.from_start()
    strategy.sync_initial_state(built.state.attributes)
    if not settings.init_from:
        context.recorder.record(notice(f"{run_dir} has no checkpoint, so this uses the model as configured."))
    return f"trainer.init_from={settings.init_from}" if settings.init_from else "the model as configured"

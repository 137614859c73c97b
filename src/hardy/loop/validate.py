"""`Trainer.validate` and `Trainer.test`. They may run beside the job that trains."""

from hardy.data.sources import BatchSources
from hardy.errors import StopTraining, UsageError
from hardy.faults.skip_log import SkipLog
from hardy.loop.build import make_evaluator
from hardy.loop.model_loading import load_model
from hardy.loop.session import Session
from hardy.loop.spec import MakeSpec


def validate(
    make_spec: MakeSpec, checkpoint: str | None, has_model: bool, session: Session
) -> dict[str, float]:
    context, strategy, skip_log = session.context, session.connect(), SkipLog()
    spec = make_spec(context, strategy, None)
    sources = BatchSources(context, strategy.data_rank, spec.classify_error, skip_log)
    session.cleanup.callback(sources.close)
    built = load_model(
        spec,
        context,
        session,
        strategy,
        sources,
        run_dir=session.run_dir,
        checkpoint=checkpoint,
        has_model=has_model,
    )
    if not built.val_sources:
        call = "test" if spec.split == "test" else "validate"
        raise StopTraining(UsageError(f"{call}() needs {spec.split}_dataloader() to return a DataLoader."))
    evaluator = make_evaluator(spec, context, built, strategy, skip_log)
    with built.state.eval_mode(), built.evaluation_weights():
        return built.hooks.end_validation(evaluator.run().metrics, spec.split)

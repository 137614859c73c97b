"""One attempt at a prediction: load the model, check that it may continue the output, and run the loop."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from hardy import seeds
from hardy.allocator import keeping_freed_memory
from hardy.cluster import node_name
from hardy.data.batch import BatchSource
from hardy.data.sources import BatchSources
from hardy.distributed.context import RunContext
from hardy.faults.skip_log import SkipLog
from hardy.loop.fatal_batches import FatalBatches
from hardy.loop.model_loading import Loaded, load_model
from hardy.loop.owned_run import OwnedRun
from hardy.loop.recorded_skips import RecordedSkips
from hardy.loop.session import Session
from hardy.loop.spec import TrainerSpec
from hardy.parallel.strategy import Strategy
from hardy.prediction.job import Prediction, PredictionJob
from hardy.prediction.loop import PredictionLoop
from hardy.prediction.origin import Origin, fingerprint_weights, require_same
from hardy.prediction.parts import Footer
from hardy.prediction.resume import open_output, report_config_changes
from hardy.prediction.retries import PredictionRetries
from hardy.prediction.step import PredictStep
from hardy.prediction.writer import PartWriter
from hardy.progress import Phase
from hardy.reporting.console import say
from hardy.step.budget import SkipBudget
from hardy.step.vote import Vote


def predict(job: PredictionJob, session: Session) -> Prediction:
    output, strategy = session.run_dir.parent, session.connect()
    run, last = open_output(
        session, session.launcher.script_started if job.has_model else session.launcher.started
    )
    context = run.context if run else session.context
    skip_log = RecordedSkips(run, strategy.data_rank.rank).log if run else SkipLog()
    model_context = replace(context, progress=job.model_progress)
    spec = replace(
        job.make_spec(model_context, strategy, None), train_dataloader=None, val_dataloader=lambda: None
    )
    sources = BatchSources(context, strategy.data_rank, spec.classify_error, skip_log)
    session.cleanup.callback(sources.close)
    built = load_model(
        spec,
        model_context,
        session,
        strategy,
        sources,
        run_dir=job.run_dir,
        checkpoint=job.checkpoint,
        has_model=job.has_model,
    )
    source = sources.open_prediction(partial(_make_loader, spec, context))
    with built.state.eval_mode(), built.evaluation_weights(), torch.no_grad():
        origin = _origin(built, strategy, source)
        if last.parts:
            context.peers.run_on_rank_zero("origin", partial(require_same, last.origin, origin, str(output)))
        else:
            last = Footer(origin)
        if context.peers.rank == 0:
            report_config_changes(context, session.run_dir, session.config.flat, last)
        if run is not None:
            step = PredictStep(
                context,
                spec.predict_step,
                built.precision,
                strategy,
                spec.view,
                source.layout.batch_size or 1,
            )
            loop = _assemble(run, session, spec, source, step, skip_log, last)
            hosts = context.peers.gather("hosts", node_name())
            run.record_start(last.name, None, origin.dataset_size, hosts, [])
            run.heartbeat.show_progress()
            with keeping_freed_memory() if context.device.type == "cpu" else nullcontext():
                last = loop.run()
    result = Prediction(str(output), last.samples - last.left_out, last.left_out)
    if context.peers.rank == 0:
        lost = f" {result.left_out} were left out; see: hardy events {output}" * bool(result.left_out)
        say(f"{output} {'is' if run else 'was already'} complete, with {result.samples} sample(s).{lost}")
    return result


def _make_loader(spec: TrainerSpec, context: RunContext) -> Any:
    context.activity.enter(Phase.START)
    seed = seeds.of_method(context.settings.seed, spec.predict_dataloader, "predict_dataloader")
    seeds.seed_all(seed, context.device)
    return spec.predict_dataloader()


def _origin(built: Loaded, strategy: Strategy, source: BatchSource) -> Origin:
    modules = built.state.attributes.modules()
    weights = {name: fingerprint_weights(module, strategy) for name, module in modules.items()}
    return Origin(weights, built.weights_from, source.layout.dataset_size or 0, source.layout.split)


def _assemble(
    run: OwnedRun,
    session: Session,
    spec: TrainerSpec,
    source: BatchSource,
    step: PredictStep,
    skip_log: SkipLog,
    last: Footer,
) -> PredictionLoop:
    context, strategy = run.context, session.connect()
    writer = PartWriter(run, session.run_dir.parent, session.own_group, last)
    session.cleanup.callback(writer.close)
    fatal = FatalBatches(context, strategy, run.plan.attempts, run.in_flight)
    vote = Vote(context, writer.is_due_or_has_failed)
    retries = PredictionRetries(context, strategy, fatal, spec.classify_error, "The prediction step", vote)
    budget = SkipBudget("predict", context, skip_log, source.layout)
    budget.sample_debt = last.sample_debt
    return PredictionLoop(context, source, step, retries, budget, writer)

"""What `hardy run` starts in a drill: the user's script, with its state traced and the faults injected."""

import os
import signal
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from hardy.callbacks import Handlers, Hook
from hardy.checkpoint.catalog import Catalog, Name, locate
from hardy.checkpoint.saver import Saver
from hardy.checkpoint.torch_files import is_foreign_file
from hardy.checkpoint.weights import read_file
from hardy.config.settings import Settings
from hardy.data.batch import Batch, Layout, Loaded, plain_index
from hardy.diagnosis.drill import fingerprints
from hardy.diagnosis.drill.plan import Fault, FaultKind, Plan
from hardy.diagnosis.drill.short_epochs import ShortEpochs
from hardy.diagnosis.sandbox import Sandbox
from hardy.diagnosis.script import run_script
from hardy.distributed.context import RunContext
from hardy.errors import UsageError
from hardy.launch.flags import Program
from hardy.loop.move_in.position import counted_steps
from hardy.loop.resume_plan import newest_manifest
from hardy.loop.spec import TrainerSpec
from hardy.parallel.strategy import Strategy
from hardy.progress import Phase
from hardy.rundir.journal import Journal
from hardy.rundir.storage import Folder, open_folder
from hardy.state.registry import StateRegistry
from hardy.trainer import Trainer

_VALIDATION_BATCHES = 2
_EPOCHS, _FEWEST_EPOCH_STEPS = 3, 3


def main(plan: Plan) -> NoReturn:
    program = Program(plan.target, plan.args, plan.is_module)
    run_script(program, Sandbox(plan.folder), partial(_fit_traced, plan), partial(_shorten, plan.steps))


def _first_step(location: str, settings: Settings) -> int:
    if not is_foreign_file(file := open_folder(location)):
        saved = newest_manifest(locate(location))
        return saved.step if saved else 0
    if (step := counted_steps(read_file(file, lazily=True), settings.accumulate_grad_batches)) is None:
        raise UsageError(
            f"{file} has no count of steps, which a drill needs. Start the run once, and drill with its "
            "folder in trainer.resume_from."
        )
    return step


def _shorten(steps: int, settings: Settings) -> dict[str, Any]:
    last = (_first_step(settings.resume_from, settings) if settings.resume_from else 0) + steps
    batches = _VALIDATION_BATCHES * int(os.environ["WORLD_SIZE"])
    return {
        "max_steps": min(last, settings.max_steps or last),
        "time_limit": None,
        "early_stopping.patience": None,
        "validation.every_steps": min(settings.validation.every_steps or steps, max(2, steps // 3)),
        "validation.every_epochs": None,
        "validation.max_batches": min(batches, settings.validation.max_batches or batches),
        "checkpoint.every_steps": max(2, steps // 4),
        "checkpoint.every": "auto",
        "checkpoint.keep": 3,
        "checkpoint.milestone_steps": None,
    }


def _fit_traced(plan: Plan, trainer: Trainer) -> None:
    tracer = Tracer(plan, trainer)
    if trainer.rank == 0 and tracer.last_fault is FaultKind.DAMAGE:
        _damage_newest(Path(trainer.run_dir))

    def make_spec(context: RunContext, strategy: Strategy, saved_layout: Layout | None) -> TrainerSpec:
        if plan.cuts_epochs:
            steps = min(plan.steps, context.settings.max_steps or plan.steps)
            ShortEpochs(context, max(_FEWEST_EPOCH_STEPS, steps // _EPOCHS), tracer.trace_cut).install()
        spec = trainer._hardy_spec(context, strategy, saved_layout)
        # Without loggers, since a tracker would list the drill as runs.
        return replace(spec, listeners=(*spec.listeners, tracer.handlers), configure_loggers=lambda: None)

    trainer._hardy_fit(make_spec)
    tracer.trace_end()


class _Running(NamedTuple):
    context: RunContext
    state: StateRegistry
    saver: Saver


class Tracer:
    """Listens to a run's hooks: it writes fingerprints of the state and the batches, and injects the next fault."""

    def __init__(self, plan: Plan, trainer: Trainer) -> None:
        self._trainer = trainer
        self._journal = Journal(Folder(str(plan.folder / "trace")), f"rank{trainer.rank}-{os.getpid()}")
        # No rank can reach a step, and so a fault, until all have counted here.
        self._injected = sum(row["moment"] == "fault" for row in plan.trace())
        self.last_fault = plan.faults[self._injected - 1].kind if self._injected else None
        self._fault = next((f for f in plan.faults[self._injected :][:1] if f.rank == trainer.rank), None)
        self._running: _Running | None = None
        self._step = 0
        self.handlers: Handlers = {
            Hook.SETUP: self._on_setup,
            Hook.STEP_START: self._on_step_start,
            Hook.BATCH_LOADED: self._on_batch_loaded,
            Hook.STEP_END: lambda: self._trace_state("after", self._step),
            Hook.BEFORE_COMMIT: self._on_before_commit,
        }

    def trace_cut(self, may_go_on: bool) -> None:
        self._trace("cut", self._trainer.step, may_go_on=may_go_on)

    def trace_end(self) -> None:
        self._trace_state("end", self._trainer.step)

    def _on_setup(self, context: RunContext, state: StateRegistry, saver: Saver, loader: Any) -> None:
        self._running = _Running(context, state, saver)
        generators = [
            found
            for name in ("dataset", "collate_fn")
            for found in fingerprints.generators_in(getattr(loader, name, None), name)
        ]
        trainer = self._trainer
        self._trace(
            "start", trainer.step, epoch=trainer.epoch, run_dir=trainer.run_dir, generators=generators
        )

    def _on_step_start(self) -> None:
        self._step = self._trainer.step
        self._trace_state("before", self._step)

    def _on_batch_loaded(self, batch: Batch, loaded: Loaded) -> None:
        table = {"samples": fingerprints.fingerprint(plain_index(list(batch.indices)))}
        for micro in loaded.micro_batches:
            for name, value in fingerprints.of_batch(micro.data).items():
                table[name] = table.get(name, "") + value
        self._trace("batch", self._step, values=table)
        if self._running and (fault := self._due(self._step)) and fault.kind is not FaultKind.KILL_IN_SAVE:
            self._running.saver.join()  # Or a short run might have no checkpoint to resume from.
            self._inject(fault, self._step)

    def _on_before_commit(self, name: Name) -> None:
        if (fault := self._due(name.step)) and fault.kind is FaultKind.KILL_IN_SAVE:
            self._inject(fault, name.step)

    def _due(self, step: int) -> Fault | None:
        return self._fault if self._fault is not None and step >= self._fault.step else None

    def _inject(self, fault: Fault, step: int) -> None:
        self._fault = None
        self._trace("fault", step, time=time.time())
        os.kill(os.getpid(), signal.SIGTERM if fault.kind is FaultKind.PREEMPT else signal.SIGKILL)

    def _trace_state(self, moment: str, step: int) -> None:
        assert self._running is not None
        context, state, _ = self._running
        context.activity.enter(Phase.HOOK)  # Hashing a large model is slow work, and no hang.
        saved = fingerprints.of_saved(state.capture())
        unsaved = fingerprints.of_unsaved(state.attributes, self._trainer._hardy_private)
        self._trace(moment, step, values=saved, unsaved=unsaved, epoch=self._trainer.epoch)

    def _trace(self, moment: str, step: int, **details: Any) -> None:
        row = {"moment": moment, "step": step, "rank": self._trainer.rank, "faults": self._injected}
        self._journal.add(row | details)
        self._journal.flush()


def _damage_newest(run: Path) -> None:
    """Flip one bit. A run whose folder changes at every start has nothing to damage."""
    catalog = Catalog(Folder(str(run)))
    for name in catalog.list().usable[-1:]:
        largest = max(Path(catalog.folder(name).path).glob("*.safetensors"), key=lambda f: f.stat().st_size)
        with largest.open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            flipped = file.read(1)[0] ^ 1
            file.seek(-1, os.SEEK_END)
            file.write(bytes([flipped]))


if __name__ == "__main__":
    del sys.path[0]  # The current folder, which `-m` put there. The script gets what Python would give it.
    main(Plan.read(Path(sys.argv[1])))

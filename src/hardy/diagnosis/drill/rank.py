"""What `hardy run` starts in a drill: the user's script, with its state traced and the faults injected."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from hardy.checkpoint.catalog import Catalog, Name, locate
from hardy.config.settings import Settings
from hardy.data.batch import Batch, Loaded, plain_index
from hardy.diagnosis.drill import fingerprints
from hardy.diagnosis.drill.plan import Fault, Plan
from hardy.diagnosis.sandbox import Sandbox
from hardy.diagnosis.script import run_script, substitute
from hardy.launch.flags import Program
from hardy.loop import fitting
from hardy.loop.assembly import Machine, assemble
from hardy.loop.briefing import newest_manifest
from hardy.loop.recipe import Recipe
from hardy.record.journal import Journal
from hardy.step.stepper import Stepper
from hardy.storage import Folder
from hardy.trainer import Trainer

_VALIDATION_BATCHES = 2


class Drilled:
    _trainer: Trainer
    _machine: Machine

    def __init__(self, plan: Plan) -> None:
        self._plan, self._rank = plan, int(os.environ["RANK"])
        self._fit = Trainer.fit
        self._journal = Journal(Folder(str(plan.folder / "trace")), f"rank{self._rank}-{os.getpid()}")
        # No rank can reach a step, and so a fault, until all have counted here.
        self._struck = sum(row["moment"] == "fault" for row in plan.trace())
        self._fault: Fault | None = next(
            (f for f in plan.faults[self._struck :][:1] if f.rank == self._rank), None
        )
        self._generators: list[str] = []
        self._has_started = False

    def run(self) -> NoReturn:
        plan = self._plan
        run_script(
            Program(plan.target, plan.args, plan.is_module), Sandbox(plan.folder), self._drill, self._shorten
        )

    def _shorten(self, settings: Settings) -> dict[str, Any]:
        saved = newest_manifest(locate(settings.resume_from)) if settings.resume_from else None
        last, steps = (saved.step if saved else 0) + self._plan.steps, self._plan.steps
        batches = _VALIDATION_BATCHES * int(os.environ["WORLD_SIZE"])
        return {
            "max_steps": min(last, settings.max_steps or last),
            "time_limit": None,
            "early_stopping.patience": None,
            "validation.every_steps": min(settings.validation.every_steps or steps, max(2, steps // 3)),
            "validation.max_batches": min(batches, settings.validation.max_batches or batches),
            "checkpoint.every_steps": max(2, steps // 4),
            "checkpoint.every": "auto",
            "checkpoint.keep": 3,
            "checkpoint.milestone_steps": None,
        }

    def _drill(self, trainer: Trainer) -> NoReturn:
        self._trainer = trainer
        if self._rank == 0 and self._struck and self._plan.faults[self._struck - 1].kind == "damage":
            _damage_newest(Path(trainer.run_dir))
        run_step, commit = Stepper.run, Catalog.commit

        def commit_unless_killed(catalog: Catalog, name: Name, data: bytes) -> None:
            self._strike(name.step, "kill in save")
            commit(catalog, name, data)

        substitute(fitting, "assemble", self._assemble)
        substitute(Stepper, "run", lambda stepper, batch: self._step(lambda b: run_step(stepper, b), batch))
        substitute(Catalog, "commit", commit_unless_killed)
        # A tracker would list the drill as runs.
        substitute(type(trainer), "configure_loggers", lambda _: None)
        self._fit(trainer)
        self._note_state("end", trainer.step)
        raise SystemExit(0)

    def _assemble(self, recipe: Recipe, *args: Any, **options: Any) -> Machine:
        make_loader = recipe.train_dataloader
        assert make_loader is not None

        def train_dataloader() -> Any:
            loader = make_loader()
            for name in ("dataset", "collate_fn"):
                self._generators += fingerprints.generators_in(getattr(loader, name, None), name)
            return loader

        train_dataloader.__name__ = make_loader.__name__  # Its seed is derived from its name.
        self._machine = assemble(replace(recipe, train_dataloader=train_dataloader), *args, **options)
        return self._machine

    def _step(self, run: Callable[[Batch], Any], batch: Batch) -> Any:
        trainer, step = self._trainer, self._trainer.step

        def load(pieces: int) -> Loaded:
            loaded = batch.load(pieces)
            table = {"samples": fingerprints.fingerprint(plain_index(list(batch.indices)))}
            for micro in loaded.micro_batches:
                for name, value in fingerprints.of_batch(micro.data).items():
                    table[name] = table.get(name, "") + value
            self._note("batch", step, values=table)
            self._strike(step, "kill", "preempt", "damage")
            return loaded

        if not self._has_started:
            self._has_started = True
            self._note("start", step, run_dir=trainer.run_dir, generators=self._generators)
        self._note_state("before", step)
        ballot = run(batch._replace(load=load))
        self._note_state("after", step)
        return ballot

    def _note_state(self, moment: str, step: int) -> None:
        machine = self._machine
        machine.tools.around.activity.enter("hook")  # Hashing a large model is slow work, and no hang.
        saved, unsaved = (
            fingerprints.of_saved(machine.state.capture()),
            fingerprints.of_unsaved(machine.attributes, type(self._trainer)),
        )
        self._note(moment, step, values=saved, unsaved=unsaved, epoch=self._trainer.epoch)

    def _note(self, moment: str, step: int, **details: Any) -> None:
        self._journal.add(
            {"moment": moment, "step": step, "rank": self._rank, "faults": self._struck} | details
        )
        self._journal.flush()

    def _strike(self, step: int, *kinds: str) -> None:
        if (fault := self._fault) is None or fault.kind not in kinds or step < fault.step:
            return
        self._fault = None
        for thread in threading.enumerate():
            if thread.name == "hardy-save" and thread is not threading.current_thread():
                thread.join()  # Or a short run might have no checkpoint to resume from.
        self._note("fault", step, time=time.time())
        os.kill(os.getpid(), signal.SIGTERM if fault.kind == "preempt" else signal.SIGKILL)


def _damage_newest(run: Path) -> None:
    """One flipped bit. A run whose folder changes at every start has nothing to damage."""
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
    Drilled(Plan.read(Path(sys.argv[1]))).run()

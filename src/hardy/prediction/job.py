"""`Trainer.predict`."""

from dataclasses import dataclass

from hardy.loop.session import Session
from hardy.loop.spec import MakeSpec
from hardy.progress import Progress
from hardy.rundir.storage import Folder, open_folder


@dataclass(frozen=True)
class Prediction:
    """What `predict` returns."""


@dataclass(frozen=True)
class PredictionJob:
    make_spec: MakeSpec
    output: str
    checkpoint: str | None
    has_model: bool
    """Whether an earlier call has left a model in the trainer."""
    run_dir: Folder
    """Of the training run."""
    model_progress: Progress
    """What `self.step` and `self.epoch` show. The session has a progress of its own."""

    @property
    def folder(self) -> Folder:
        """The session's run folder."""
        return open_folder(self.output) / "_hardy"

    def run(self, session: Session) -> Prediction:
        raise NotImplementedError

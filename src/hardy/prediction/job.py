"""`Trainer.predict`, as the trainer sees it. pyarrow is imported only when it runs."""

from dataclasses import dataclass
from importlib.util import find_spec

from hardy.errors import UsageError
from hardy.loop.session import Session
from hardy.loop.spec import MakeSpec
from hardy.progress import Progress
from hardy.rundir.status import PREDICTION_RUN
from hardy.rundir.storage import Folder, open_folder


@dataclass(frozen=True)
class Prediction:
    """A finished prediction, over all its attempts."""

    output: str
    samples: int
    """The rows written."""
    left_out: int
    """The dataset's other samples, which failed."""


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
    """What `self.step` and `self.epoch` show. The session has a progress of its own, whose steps are samples."""

    def __post_init__(self) -> None:
        if find_spec("pyarrow") is None:
            raise UsageError("predict() writes Parquet, which needs pyarrow. Run: pip install pyarrow")

    @property
    def folder(self) -> Folder:
        """The session's run folder."""
        return open_folder(self.output) / PREDICTION_RUN

    def run(self, session: Session) -> Prediction:
        from hardy.prediction.predict import predict

        return predict(self, session)

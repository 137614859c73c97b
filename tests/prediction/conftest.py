import pytest
import torch  # noqa: F401  Before pyarrow, whose wheel would load an older libstdc++ than a conda torch needs.
from prediction.tools import Predicting


@pytest.fixture
def predicting(tmp_path, preload):
    """Makes jobs that predict into `job.output`: `predicting(trainer, **changes)`."""
    preload("hardy.prediction.predict", "hardy.parallel.fsdp.strategy", "pandas")
    made = []

    def make(*args, **changes):
        made.append(Predicting(tmp_path / f"job{len(made)}", *args, **changes))
        return made[-1]

    yield make
    for job in made:
        job.close()

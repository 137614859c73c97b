import pytest
from sharded.tools import FSDP, IMPORTS, Sharded


@pytest.fixture(autouse=True)
def warm(preload):
    preload(*IMPORTS)


@pytest.fixture
def sharded(jobs):
    """Makes jobs under `trainer.strategy=fsdp`: `sharded(trainer, cfg, **changes)`."""
    return lambda trainer=Sharded, cfg=None, **changes: jobs(trainer, cfg, **(FSDP | changes))


@pytest.fixture
def calm(undisturbed):
    """The final state of an undisturbed sharded run: `calm(ranks, **changes)`."""
    return lambda ranks, **changes: undisturbed(ranks, trainer=Sharded, **(FSDP | changes))

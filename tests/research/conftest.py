import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "examples"))


@pytest.fixture
def example(jobs):
    """`example(trainer, name, **changes)` makes a job with the config `configs/<name>.yaml`."""
    from omegaconf import OmegaConf

    def make(trainer, name, **changes):
        cfg = OmegaConf.to_container(OmegaConf.load(ROOT / f"configs/{name}.yaml"))
        return jobs(trainer, cfg, **changes)

    return make

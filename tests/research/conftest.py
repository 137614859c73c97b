import multiprocessing.forkserver
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "examples"))


@pytest.fixture(scope="session")
def fork_servers():
    return {}


@pytest.fixture
def preload(fork_servers, monkeypatch):
    """`preload(*modules)` has this test's ranks forked from a server that imported those once."""

    def use(*modules):
        if modules not in fork_servers:
            fork_servers[modules] = multiprocessing.forkserver.ForkServer()
            fork_servers[modules].set_forkserver_preload([*modules, "harness.rank"])
        connect = fork_servers[modules].connect_to_new_process
        monkeypatch.setattr(multiprocessing.forkserver, "connect_to_new_process", connect)

    return use


@pytest.fixture
def example(jobs):
    """`example(trainer, name, **changes)` makes a job with the config `configs/<name>.yaml`."""
    from omegaconf import OmegaConf

    def make(trainer, name, **changes):
        cfg = OmegaConf.to_container(OmegaConf.load(ROOT / f"configs/{name}.yaml"))
        return jobs(trainer, cfg, **changes)

    return make

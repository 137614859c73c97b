import gc
import multiprocessing.forkserver
import os
import signal

import pytest

from hardy.launch.forkserver.preload import lasting_imports

# A loader worker that is forked here must not collect a test's garbage: a store would wait for its thread.
os.register_at_fork(after_in_child=gc.freeze)

# Under nohup the jobs would inherit an ignored SIGHUP, which hardy respects. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.hookimpl(hookwrapper=True)
def pytest_collection():
    with lasting_imports():
        yield


@pytest.fixture
def jobs(tmp_path):
    """Makes jobs, each with a folder of its own: `jobs(trainer, cfg, **changes)`."""
    from harness import Job

    made = []

    def make(*args, **changes):
        made.append(Job(tmp_path / f"job{len(made)}", *args, **changes))
        return made[-1]

    yield make
    for job in made:
        job.close()


@pytest.fixture
def job(jobs):
    return jobs()


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The final state of the toy when nothing goes wrong: `undisturbed(ranks, **changes)`."""
    from harness import Job

    known = {}

    def state(ranks=1, **changes):
        key = ranks, repr(sorted(changes.items()))
        if key not in known:
            known[key] = Job(tmp_path_factory.mktemp("undisturbed"), **changes).run(ranks).state
        return known[key]

    return state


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

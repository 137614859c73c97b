"""Cluster tests mostly wait. So each gets a cluster of its own, and they run side by side."""

import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from schedulers.cluster import Cluster

_AT_ONCE = 4
_PROGRAMS = {
    "hosts": ["ip"],
    "slurm": ["ip", "slurmctld", "munged"],
    "sge": ["ip", "sge_qmaster", "sge_execd"],
}


def scenario(service, *, mostly_waits=False, **site):
    """Makes a test of a function that takes a running `Cluster`. `site` has the variables of its script."""

    def decorate(play):
        @pytest.mark.service
        @pytest.mark.xdist_group("schedulers")
        @pytest.mark.timeout(900)
        def test(scenarios):
            require(service)
            scenarios.outcome(test)

        test.play, test.service, test.mostly_waits, test.site = play, service, mostly_waits, site
        return test

    return decorate


def require(service):
    if reason := _why_unavailable(service):
        (pytest.fail if os.environ.get("HARDY_REQUIRE_SERVICES") == "1" else pytest.skip)(reason)


def _why_unavailable(service):
    if missing := [program for program in _PROGRAMS[service] if not shutil.which(program)]:
        return f"{missing[0]} is not installed; .ci/install-services installs it"
    namespaces = ["unshare", "--net", "--mount", "--pid", "--fork", "true"]
    if os.geteuid() or subprocess.run(namespaces, capture_output=True).returncode:
        return "the test hosts need root, with the right to create namespaces"
    return None


class Scenarios:
    """Starts all the selected ones as soon as the first is asked for."""

    def __init__(self, items):
        tests = [item.function for item in items if hasattr(getattr(item, "function", None), "play")]
        self._pool = ThreadPoolExecutor(_AT_ONCE)
        self._futures = {
            test: self._pool.submit(_play, test)
            for test in sorted(tests, key=lambda test: not test.mostly_waits)
            if not _why_unavailable(test.service)
        }

    def outcome(self, test):
        self._futures[test].result()

    def close(self):
        Cluster.abandoned.set()
        self._pool.shutdown(cancel_futures=True)


@contextmanager
def running(service, **site):
    cluster = Cluster(service)
    cluster.env |= site
    try:
        cluster.up()
        yield cluster
    except BaseException as error:
        error.add_note(f"The jobs' logs:\n{cluster.log()[-12000:]}")
        for log in ("slurmctld.log", "qmaster/messages"):
            if (path := cluster.root / log).exists():
                error.add_note(f"{log}:\n{path.read_text()[-2500:]}")
        raise
    finally:
        cluster.down()


def _play(test):
    with running(test.service, **test.site) as cluster:
        test.play(cluster)


_undisturbed = {}
_computing = threading.Lock()


def undisturbed_weights(ranks):
    with _computing:
        if ranks not in _undisturbed:
            with running("hosts") as machine:
                launcher = ["python"] if ranks == 1 else ["hardy", "run", f"--nproc-per-node={ranks}"]
                machine.user(*launcher, "train.py")
                assert machine.status()["attempt"] == 1
                _undisturbed[ranks] = machine.results()[0]["weights"]
        return _undisturbed[ranks]

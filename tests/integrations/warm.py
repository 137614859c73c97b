"""Jobs whose ranks are forked from a server of their own, so that only these tests pay for Lightning."""

import sys
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

import pytest
from harness import Job

EXAMPLES = Path(__file__).parents[2] / "examples"

_server = forkserver.ForkServer()
_server.set_forkserver_preload(["integrations.heavy"])


class WarmJob(Job):
    def start(self, *args, **options):
        with (
            patch.object(forkserver, "connect_to_new_process", _server.connect_to_new_process),
            patch.object(sys, "path", [*sys.path, str(EXAMPLES)]),
        ):
            return super().start(*args, **options)


@pytest.fixture
def warm_jobs(tmp_path):
    made = []

    def make(*args, **changes):
        made.append(WarmJob(tmp_path / f"warm{len(made)}", *args, **changes))
        return made[-1]

    yield make
    for job in made:
        job.close()

import pytest
from launch.conftest import network, site, starter  # noqa: F401
from launch.launching import Site
from recovery.tools import Watched


@pytest.fixture
def run(site):  # noqa: F811
    """Starts the job under `hardy run`: `run(*flags, **options)`."""
    return lambda *flags, **options: Watched(site, options).start(*flags)


@pytest.fixture(scope="session")
def calm(tmp_path_factory, starter):  # noqa: F811
    """The weights after an undisturbed run with neither snapshots nor a standby: `calm(ranks, **options)`."""
    known = {}

    def weights(ranks, **options):
        if (key := (ranks, repr(options))) not in known:
            own = Site(tmp_path_factory.mktemp("calm"), starter)
            known[key] = Watched(own, options).start(f"--nproc-per-node={ranks}", "--no-snapshots").finish()
            own.close()
        return known[key]

    return weights

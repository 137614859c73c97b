import pytest
from launch.launching import Site, WarmStarter
from launch.network import Network


@pytest.fixture(scope="session")
def starter():
    starter = WarmStarter()
    yield starter
    starter.close()


@pytest.fixture
def site(tmp_path, starter):
    site = Site(tmp_path, starter)
    yield site
    site.close()


@pytest.fixture
def network(tmp_path):
    network = Network(tmp_path / "hosts")
    yield network
    network.close()

from contextlib import closing

import pytest
from schedulers.scenarios import Scenarios


@pytest.fixture(scope="session")
def scenarios(request):
    with closing(Scenarios(request.session.items)) as running:
        yield running

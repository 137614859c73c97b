import pytest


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

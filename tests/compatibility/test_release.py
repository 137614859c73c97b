"""What a release began, today's code finishes, in the bits of that release's undisturbed run.

The releases come from git. These tests must outlive any change to hardy's modules, so they use only its documented
interface: the programs in `programs/`, the `hardy` command, and the JSON files of a run folder.
"""

import compileall
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from schedulers.scenarios import require, running

RELEASES = ["cbbd88b"]

HERE = Path(__file__).resolve().parent
PROGRAMS = HERE / "programs"
TODAY = Path(find_spec("hardy").origin).parents[1]
# What nearly every run imports.
LIBRARIES = [
    "torch._dynamo",
    "torch.distributed.optim",
    "numpy.random",
    "omegaconf",
    "psutil",
    "rich.console",
]

# On one xdist worker, so that they share one fork server.
forked = pytest.mark.xdist_group("release")


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """The release's `src` folder. Its `examples` and `configs` are beside it."""
    command = ["git", "archive", request.param, "src", "examples", "configs"]
    try:
        archive = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        why = getattr(error, "stderr", b"git is not installed").decode().strip()
        reason = f"needs a git clone with the commit {request.param}, as after git fetch --unshallow: {why}"
        (pytest.fail if os.environ.get("HARDY_REQUIRE_SERVICES") == "1" else pytest.skip)(reason)
    folder = tmp_path_factory.mktemp(request.param)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    compileall.compile_dir(folder / "src", quiet=1)
    return folder / "src"


@pytest.fixture(scope="module")
def fork_server():
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, HERE / "fork_server.py"], env=env, text=True, **pipes) as server:
        yield server


@pytest.fixture
def projects(fork_server, tmp_path):
    """`projects(*command, ranks=1, preload=())` makes a `Project` in a new folder."""

    def make(*command, ranks=1, preload=()):
        folder = tmp_path / f"project{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        return Project(fork_server, folder, command, ranks, preload)

    return make


class Project:
    """A user's folder and training command. Each method takes `source`, the folder to import hardy from."""

    def __init__(self, server, folder, command, ranks, preload):
        self.folder, self.command, self.ranks = folder, command, ranks
        self._server, self._preload = server, [*LIBRARIES, *preload]

    def python(self, source, *words, envs=({},)):
        """Runs one process for each of `envs`. Returns their exit codes, and what they printed."""
        log = self.folder / "log"
        log.write_text("")
        request = {"source": source, "words": words, "envs": envs, "cwd": self.folder, "log": log}
        request["preload"] = self._preload
        print(json.dumps(request, default=str), file=self._server.stdin, flush=True)
        codes = json.loads(self._server.stdout.readline())
        output, imported = log.read_text(), f"Imported {source}/hardy/__init__.py\n"
        print(*words, codes, output)  # For pytest to show after a failure.
        assert output.count(imported.strip()) == len(envs)
        return codes, output.removeprefix(imported)

    def hardy(self, source, *words):
        codes, output = self.python(source, "-m", "hardy", *words)
        assert codes == [0]
        return output

    def train(self, source, **faults):
        """The exit codes. Every fault must fire."""
        envs = [{name: str(number) for name, number in faults.items()} for _ in range(self.ranks)]
        with socket.socket() as reserved:  # Bound but not listening: rank 0 can take the port, others not.
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            for rank, env in enumerate(envs if self.ranks > 1 else []):
                env |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
                env |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(self.ranks))
                env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserved.getsockname()[1])}
                env |= {"GLOO_SOCKET_IFNAME": "lo"}
            codes, _ = self.python(source, *self.command, envs=envs)
        assert [name for name in faults if not (self.folder / f"fired-{name}").exists()] == []
        return codes

    def finish(self, source, **faults):
        """Trains one of `programs/` to its end, and returns its `outcome`."""
        assert self.train(source, **faults) == [0] * self.ranks
        return outcome(self.folder, source, self.ranks)

    def events(self, kind):
        return events(self.folder / "run", kind)


def rows(folder):
    files = sorted(folder.glob("*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def events(run, kind):
    return [event for event in rows(run / "events") if event["kind"] == kind]


def metrics(run):
    """The last value of each metric at each step."""
    found = {(row["step"], name): value for row in rows(run / "metrics") for name, value in row.items()}
    return {f"{name} at {step}": value for (step, name), value in found.items() if name != "time"}


def outcome(folder, source, ranks):
    """The final state of each rank, and the metrics of the whole run."""
    found = {"recorded": metrics(folder / "run")}
    for rank in range(ranks):
        report = json.loads((folder / f"report-{rank}.json").read_text())
        assert Path(report["hardy"]).is_relative_to(source)
        found |= {f"{name} of rank {rank}": value for name, value in report["bits"].items()}
    return found


def assert_today_finishes_as_the_release_would(release, make_project, *, saved_at_kill):
    """On two ranks: from step 0, after a SIGTERM in step 9, and after one rank's SIGKILL in step 11."""
    expected = make_project().finish(release)
    assert make_project().finish(TODAY) == expected

    terminated = make_project()
    assert terminated.train(release, SIGTERM=9) == [75, 75]
    assert terminated.finish(TODAY) == expected
    assert [start["step"] for start in terminated.events("start")] == [0, 10]
    assert terminated.events("start")[1]["cursor"] > 0, "in mid-epoch"

    killed = make_project()
    assert killed.train(release, SIGKILL=11) == [75, -signal.SIGKILL]
    assert killed.finish(TODAY) == expected
    assert [start["step"] for start in killed.events("start")] == [0, saved_at_kill]


@forked
def test_a_sharded_optimizer_and_every_kind_of_state_resume_exactly(release, projects):
    def project():
        return projects(PROGRAMS / "zero.py", ranks=2)

    # The survivor lacks the other shard, so the run goes back to the periodic checkpoint.
    assert_today_finishes_as_the_release_would(release, project, saved_at_kill=8)


@forked
@pytest.mark.parametrize("stateful", [True, False], ids=["with a state_dict", "read again"])
def test_a_stream_with_workers_resumes_exactly_in_mid_epoch(release, projects, stateful):
    def project():
        return projects(PROGRAMS / "stream.py", f"stateful={stateful}", ranks=2)

    assert_today_finishes_as_the_release_would(release, project, saved_at_kill=11)


@forked
def test_a_stream_that_reads_its_worker_s_seed_ends_the_epoch_as_it_began_and_is_then_not_exact(
    release, projects
):
    expected, project = (projects(PROGRAMS / "stream.py", "stateful=false", "by_seed=true") for _ in range(2))
    then = expected.finish(release)
    assert project.train(release, SIGTERM=9) == [75]
    now = project.finish(TODAY)
    losses = [[found["recorded"][f"train/loss at {step}"] for step in range(1, 19)] for found in (then, now)]
    assert losses[0][:16] == losses[1][:16] and losses[0][17] != losses[1][17]
    assert now["inexact_from of rank 0"] == 10


@forked
def test_a_lightning_module_with_its_data_module_and_metrics_resumes_exactly(release, projects):
    def project():
        return projects(PROGRAMS / "lightning_module.py", ranks=2, preload=["lightning"])

    assert_today_finishes_as_the_release_would(release, project, saved_at_kill=11)


@forked
def test_a_decorated_method_or_a_lambda_draws_the_same_random_numbers(release, projects):
    then, now = (projects(PROGRAMS / "decorated.py").finish(source) for source in (release, TODAY))
    assert now == then


BAD = {"BAD_SAMPLE": 42, "BAD_STEP": 12}


@pytest.fixture
def killed_after_skips(release, projects):
    """The release dropped a sample and skipped a step after its last checkpoint. Only its events say so."""
    project = projects(PROGRAMS / "flaky.py")
    assert project.train(release, **BAD, SIGKILL=14) == [-signal.SIGKILL]
    [dropped], [skipped] = project.events("sample_dropped"), project.events("step_skipped")
    assert (dropped["indices"], dropped["step"] > 8, skipped["step"]) == ([42], True, 12)
    return project


@forked
def test_recorded_skips_are_replayed_though_the_sample_and_the_step_work_again(
    release, projects, killed_after_skips
):
    expected = projects(PROGRAMS / "flaky.py").finish(release, **BAD)
    assert killed_after_skips.finish(TODAY) == expected
    assert [start["step"] for start in killed_after_skips.events("start")] == [0, 8]
    status = json.loads(killed_after_skips.hardy(TODAY, "status", "run", "--json"))
    assert (status["state"], status["skipped_samples"], status["skipped_steps"]) == ("finished", 1, 1)


@forked
def test_the_commands_read_a_run_that_was_killed_after_skips(release, killed_after_skips):
    project = killed_after_skips
    then, now = (json.loads(project.hardy(source, "status", "run", "--json")) for source in (release, TODAY))
    for key in ("state", "step", "attempt", "checkpoint", "skipped_samples", "skipped_steps", "inexact_from"):
        assert now[key] == then[key], key
    assert "is gone" in project.hardy(TODAY, "status", "run")

    then, now = (project.hardy(source, "events", "run", "--json").splitlines() for source in (release, TODAY))
    for old, new in zip(then, now, strict=True):
        assert json.loads(old).items() <= json.loads(new).items()
    listed = project.hardy(TODAY, "events", "run")
    assert "a damaged sample" in listed and "a failing step" in listed

    assert "step-00000008" in project.hardy(TODAY, "verify", "run")
    project.hardy(TODAY, "report", "run", "-o", "report.html")
    page = (project.folder / "report.html").read_text()
    assert "a damaged sample" in page and "a failing step" in page


DIGITS = ["sklearn.datasets"]
GPT2 = [
    f"transformers.models.{part}"
    for part in ("auto.modeling_auto", "auto.tokenization_auto", "gpt2.modeling_gpt2")
]
SMALL_GPT = "model.width=16 model.layers=1 trainer.max_steps=6 trainer.validation.max_batches=2"
# The overrides that keep each one short, and its slow imports. demo.py takes none, and trains digits.py in full.
EXAMPLES = {
    "char_gpt": (SMALL_GPT, []),
    # The release skips the whole step of the NaN sample. Today that needs replace_dropped; else only the sample goes.
    "damaged_digits": (
        "width=4 batch_size=256 trainer.max_epochs=1 trainer.faults.replace_dropped=true",
        DIGITS,
    ),
    "digits": ("trainer.max_steps=6", DIGITS),
    "fine_tune": ("model=../project0/tiny context=16 trainer.compile=false trainer.max_steps=6", GPT2),
    "gan": ("trainer.max_steps=6", DIGITS),
    "hydra_digits": ("+trainer.max_steps=6", [*DIGITS, "hydra"]),
    "lightning_digits": ("trainer.max_steps=6", [*DIGITS, "lightning"]),
    "multi_task": ("trainer.max_steps=6", DIGITS),
    "population": ("width=4 batch_size=256 first_rates=[0.01,0.1] rounds=2 epochs_per_round=1", DIGITS),
    "streaming": (SMALL_GPT, []),
    "teacher": ("batch_size=256 trainer.max_epochs=2", DIGITS),
    "token_budget": (SMALL_GPT, []),
}


@forked
@pytest.mark.parametrize("name", EXAMPLES)
def test_a_released_example_runs_unchanged_and_gives_the_same_bits(release, projects, name):
    overrides, preload = EXAMPLES[name]
    ranks = 2 if name in ("multi_task", "teacher") else 1  # These have a sharded optimizer and an all-reduce.
    if name == "fine_tune":
        assert projects(PROGRAMS / "tiny_gpt2.py", preload=preload).train(release) == [0]

    def results(source):
        script = release.parent / f"examples/{name}.py"
        project = projects(script, *overrides.split(), ranks=ranks, preload=preload)
        assert project.train(source) == [0] * ranks
        found = {}
        for status in project.folder.glob("runs/**/status.json"):
            run = status.parent.relative_to(project.folder)
            project.hardy(source, "export", run, "-o", "weights.safetensors")
            weights = load_file(project.folder / "weights.safetensors")
            found[run] = {key: array.tobytes() for key, array in weights.items()}, metrics(status.parent)
        assert found
        return found

    assert results(TODAY) == results(release)


# Every Python command of the job goes through this. Only the first allocation's `hardy run` gets the release.
UPGRADE = """
if [[ ${SLURM_RESTART_COUNT:-0} == 0 && $3 == hardy ]]; then
    export PYTHONPATH=$ROOT/release SIGTERM=9
else
    export PYTHONPATH=$ROOT/today
fi
echo "$3 $("$1" -c 'import hardy; print(hardy.__file__)')" >>imported
exec "$@"
"""


@pytest.mark.service
@pytest.mark.xdist_group("schedulers")
def test_a_slurm_job_that_the_release_submitted_is_requeued_and_finished_by_todays_code(release):
    require("slurm")
    with running("slurm") as cluster:
        # Copies, which the cluster's user can read.
        old, new = cluster.root / "release", cluster.root / "today"
        shutil.copytree(release, old)
        shutil.copytree(TODAY / "hardy", new / "hardy")
        shutil.copytree(PROGRAMS, cluster.folder, dirs_exist_ok=True)
        (cluster.folder / "upgrade.sh").write_text(UPGRADE)
        cluster.env |= {"ROOT": str(cluster.root), "PYTHONPATH": str(old)}

        cluster.user("python", "flaky.py")
        expected = outcome(cluster.folder, old, ranks=1)
        shutil.rmtree(cluster.folder / "run")

        submit = ["python", "-m", "hardy", "submit", "slurm", "--container=bash upgrade.sh", "flaky.py"]
        job = cluster.user(*submit).stdout.strip()
        cluster.wait_for("the job to end", lambda: not cluster.admin("squeue", "--noheader"))
        assert {"JobState=COMPLETED", "Restarts=1"} <= set(
            cluster.admin("scontrol", "show", "job", job).split()
        )
        assert (cluster.folder / "fired-SIGTERM").exists()
        commands = [
            ("hardy", old),
            ("hardy.launch.requeue", new),
            ("hardy", new),
            ("hardy.launch.requeue", new),
        ]
        assert (cluster.folder / "imported").read_text().splitlines() == [
            f"{module} {source}/hardy/__init__.py" for module, source in commands
        ]
        assert "is saved at step 10" in cluster.log(), "the release's progress is recognised"
        assert [start["step"] for start in events(cluster.folder / "run", "start")] == [0, 10]
        assert outcome(cluster.folder, new, ranks=1) == expected
        cluster.env["PYTHONPATH"] = str(new)
        cluster.check_commands("finished", job)

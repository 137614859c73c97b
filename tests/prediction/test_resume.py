"""Whatever ends a prediction, the next start completes it: every sample once, in order, with the same bits."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from harness import Fault, at, kill, send, sleep
from prediction.tools import Learner, make_model, plain_loop

import hardy
from hardy import cli
from hardy.launch import requeue
from hardy.launch.protocol import VARIABLE, ReportDir
from hardy.prediction import loop, writer
from hardy.rundir.storage import Folder

BY_TIME_ALONE = {"trainer.checkpoint.every_steps": None}
FSDP = {"trainer.strategy": "fsdp"}


def expose_commits():
    """Gives faults a place just before each part appears, and one just after."""
    link = os.link

    def exposed(draft, name):
        if name.endswith(".parquet"):
            at("before part")
        link(draft, name)
        if name.endswith(".parquet"):
            at("after part")

    os.link = exposed


def test_a_large_job_that_is_killed_ten_times_and_loses_a_rank_writes_every_sample_once(predicting):
    size, batch = 100_000, 250
    calm, job = (
        predicting(size=size, batch_size=batch, trainer__checkpoint__every_steps=7) for _ in range(2)
    )
    assert calm.attempt().code == 0
    rounds = [
        (3, kill(0, "step", skip=15)),
        (3, kill(1, "step", skip=16)),
        (3, kill(0, "before part", skip=1)),
        (3, kill(2, "sample", skip=3900)),
        (3, send(signal.SIGKILL, 0, "after part", to_group=True)),
        (2, kill(1, "step", skip=20)),
        (2, kill(0, "step", skip=14)),
        (2, kill(0, "after part", skip=2)),
        (2, kill(1, "returned", skip=17)),
        (2, kill(0, "before part", skip=3)),
    ]
    written = []
    for ranks, fault in rounds:
        assert job.attempt(ranks, [fault], before=expose_commits).codes[fault.rank] == -signal.SIGKILL
        assert job.indices == list(range(len(job.indices)))
        written.append(len(job.indices))
    assert written == sorted(set(written)) and written[-1] < size
    outcome = job.attempt(2, [])
    assert [(result.samples, result.left_out) for result in outcome.returned] == [(size, 0)] * 2
    assert job.indices == list(range(size))
    assert job.table.equals(calm.table)
    assert job.table["vector"].to_pylist() == plain_loop(make_model(), size, batch)
    assert [name for name in os.listdir(job.output) if not name.startswith("part-")] == ["_hardy"]
    assert sum(job.status["restarts"].values()) == 10


def test_a_sharded_job_is_finished_by_other_ranks_and_another_strategy(predicting):
    calm, job = predicting(size=203), predicting(size=203, trainer__checkpoint__every_steps=2)
    calm.attempt()
    job.attempt(3, [kill(1, "step", skip=5)], **FSDP)
    job.attempt(1, [kill(0, "step", skip=5)])
    assert 0 < len(job.indices) < 203
    assert job.attempt(2, [], **FSDP).code == 0, job.log
    assert job.table.equals(calm.table)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_loses_nothing_and_the_batch_size_may_change(predicting, ranks):
    job = predicting(size=2000, **BY_TIME_ALONE)
    faults = [sleep(0, place="step", times=None), send(signal.SIGTERM, ranks - 1, "step", skip=2)]
    assert job.attempt(ranks, faults).code == 75
    assert job.indices == list(range(8 * job.plan.matches(0)))
    assert job.attempt(ranks, [], batch_size=5).code == 0
    assert job.indices == list(range(2000))
    assert "were predicted with another batch_size" in job.log


def test_a_time_limit_and_hardy_stop_lose_nothing(predicting, capsys):
    job = predicting(size=8000, **BY_TIME_ALONE)
    assert job.attempt(1, [sleep(0.05, place="step", times=None)], trainer__time_limit=2).code == 75
    assert job.indices == list(range(8 * job.plan.matches(0))) and "time limit" in job.log
    before, attempt = len(job.indices), job.start(1, [sleep(0.05, place="step", times=None)])
    job.wait_until(
        lambda: len(job.parts) and job.status["attempt"] == 2 and job.status["checkpoint_step"] > before
    )
    second = job.attempt(1)
    assert second.code == 1 and f"{job.output} is in use" in second.log
    assert cli.main(["status", job.output]) == 0
    page = capsys.readouterr().out
    assert page.startswith(f"{job.output}: running") and "of 8,000" in page and "ETA" in page
    assert cli.main(["stop", job.output]) == 0
    assert attempt.wait().code == 130
    assert job.indices == list(range(before + 8 * job.plan.matches(0)))


def test_the_time_limit_counts_the_training_before_the_prediction(predicting):
    job = predicting(Learner, trainer__max_steps=1)
    job.attempt(action=lambda trainer: trainer.fit())
    output = job.output
    outcome = job.attempt(
        action=lambda trainer: (trainer.fit(), time.sleep(2), trainer.predict(output)), trainer__time_limit=2
    )
    assert outcome.code == 75 and job.indices == list(range(8))


def test_a_job_whose_output_is_deleted_does_not_write_the_rest_there(predicting):
    job = predicting()
    output = job.output
    outcome = job.attempt(1, [Fault("predict", lambda _: os.rename(output, f"{output}-moved"), index=100)])
    assert outcome.code == 1 and not job.parts


def test_parts_are_closed_by_size(predicting):
    job = predicting(**BY_TIME_ALONE)
    job.attempt(before=lambda: setattr(writer, "PART_BYTES", 20_000))
    assert len(job.parts) > 3 and job.indices == list(range(200))


def test_a_rank_does_not_wait_for_the_others_after_each_batch(predicting):
    job = predicting(**BY_TIME_ALONE)
    passed = job.folder / "passed"

    def wait_for_other_rank(_):
        while not passed.exists():
            time.sleep(0.01)

    faults = [
        Fault("predict", wait_for_other_rank, index=16),
        Fault("predict", lambda _: passed.touch(), index=56),
    ]
    outcome = job.attempt(2, faults, before=lambda: setattr(loop, "_SECONDS_BETWEEN_VOTES", 1000.0))
    assert outcome.code == 0 and job.indices == list(range(200))


def test_a_replaced_jobs_late_part_overlaps_nothing(predicting):
    rival, job = predicting(trainer__checkpoint__every_steps=3), predicting()
    rival.attempt()
    late, place = rival.parts[0], f"{job.output}/part-00000000.parquet"
    outcome = job.run(1, [Fault("step", lambda _: os.link(late, place))])
    assert (outcome.code, outcome.attempts) == (0, 2) and "Another job has written" in job.log
    assert job.table.equals(rival.table)


@pytest.mark.parametrize(("number", "times", "code"), [(errno.EIO, 2, 0), (errno.EACCES, 1, 1)])
def test_a_failed_write_is_retried_or_ends_the_job_without_a_gap(predicting, number, times, code):
    def fail(_):
        raise OSError(number, os.strerror(number))

    def expose():
        claim = Folder.claim
        Folder.claim = lambda self, name, *data, **how: at(name) or claim(self, name, *data, **how)

    job = predicting()
    assert job.attempt(2, [Fault("part-00000001.parquet", fail, times=times)], before=expose).code == code
    assert job.indices == list(range(80 if code else 200))
    assert ("part-00000001.parquet cannot be written" in job.log) == bool(code)


def test_a_job_that_never_gets_anywhere_gives_up(predicting):
    job = predicting(trainer__faults__retries=0)
    outcome = job.run(1, [kill(place="configure", times=None)])
    assert (outcome.code, outcome.attempts) == (
        1,
        4,
    ) and "3 attempts in a row have made no progress" in job.log


def test_one_script_trains_and_predicts_through_requeues(predicting, monkeypatch, capsys):
    job = predicting(Learner, trainer__max_steps=6)
    job.output = output = f"{job.run_dir}/embeddings"
    note = job.folder / "job.run"
    for name, value in {"SLURM_JOB_ID": "7", "HARDY_RUN_DIR_FILE": str(note), "PATH": ""}.items():
        monkeypatch.setenv(name, value)

    def script(trainer):
        trainer.fit()
        return trainer.predict(output), trainer.step, trainer.model.training, trainer.model.state_dict()

    def allocation(*faults):
        code = job.attempt(1, faults, action=script).code
        verdict = requeue.main(["--max-idle=1", str(code if code >= 0 else 128 - code)])
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
        return verdict, verdict and json.loads((job.folder / "job.run.json").read_text())["idle_rounds"]

    assert allocation(send(signal.SIGTERM, step=3)) == (75, 0)
    assert [allocation(send(signal.SIGTERM, place="step", skip=3)) for _ in range(3)] == [(75, 0)] * 3
    assert allocation(kill(place="step")) == (75, 1)
    result, step, is_training, weights = job.attempt(1, [], action=script).returned[0]
    assert (result.samples, step, is_training) == (200, 6, True)
    assert "WARNING: this job was requeued" not in job.log
    (model := make_model()).load_state_dict(weights)
    assert job.table["vector"].to_pylist() == plain_loop(model, 200, 8)

    files = job.files
    job.arm([kill(place="step")])
    assert job.attempt(action=script).returned[0][0] == result and job.files == files
    capsys.readouterr()
    assert cli.main(["status", "--json", str(job.folder)]) == 0
    listed = [(run["run"], run["state"], run["step"]) for run in json.loads(capsys.readouterr().out)]
    assert listed == [(job.run_dir, "finished", 6), (output, "finished", 200)]
    assert cli.main(["events", output]) == 0 and "from sample 32 of 200" in capsys.readouterr().out
    assert cli.main(["events", str(job.folder)]) == 0 and "Predicting" not in capsys.readouterr().out


class Averaging(Learner):
    def configure_callbacks(self):
        self.average = hardy.EMA(0.5)
        return [self.average]


@pytest.mark.parametrize("changes", [{}, FSDP], ids=["ddp", "fsdp"])
def test_a_job_that_only_predicts_goes_on_with_the_averaged_weights_of_fit(predicting, changes):
    job = predicting(Averaging, trainer__max_steps=4, **changes)
    output = job.output

    def script(trainer):
        trainer.fit()
        trainer.predict(output)

    assert job.attempt(2, [send(signal.SIGTERM, 1, "step", skip=2)], action=script).code == 75, job.log
    run = {file: file.stat().st_mtime_ns for file in (job.folder / "run").rglob("*")}
    job.arm([kill(place="train loader"), kill(place="optimizers")])
    assert job.attempt(2).code == 0, job.log
    assert run == {file: file.stat().st_mtime_ns for file in (job.folder / "run").rglob("*")}

    def weights(trainer):
        trainer.fit()
        return trainer.model.state_dict(), trainer.average.state_dict()

    trained, averaged = job.attempt(1, [], action=weights, trainer__strategy="ddp").returned[0]
    assert not torch.equal(trained["2.weight"], averaged["2.weight"])
    (model := make_model()).load_state_dict(trained | averaged)
    assert job.table["vector"].to_pylist() == plain_loop(model, 200, 8)


def test_the_weights_may_come_from_init_from(predicting):
    job, model = predicting(), make_model()
    torch.nn.init.ones_(model[2].weight)
    torch.save(model.state_dict(), job.folder / "weights.pt")
    job.attempt(trainer__init_from=str(job.folder / "weights.pt"))
    assert job.table["vector"].to_pylist() == plain_loop(model, 200, 8)
    assert not (job.folder / "run").exists()


def test_the_output_may_be_a_url(predicting):
    def script(trainer):
        import fsspec

        with pytest.raises(SystemExit):
            trainer.predict("memory://bucket/out")
        result = trainer.predict("memory://bucket/out")
        return result, pq.read_table("/bucket/out", filesystem=fsspec.filesystem("memory"))

    result, table = (
        predicting().attempt(1, [send(signal.SIGTERM, place="step", skip=6)], action=script).returned[0]
    )
    assert result.output == "memory://bucket/out" and table["index"].to_pylist() == list(range(200))


def test_hardy_run_restarts_a_script_that_trains_and_predicts(predicting):
    job = predicting()
    command = [
        sys.executable,
        "-m",
        "hardy",
        "run",
        "--nproc-per-node=2",
        Path(__file__).with_name("script.py"),
    ]
    done = subprocess.run(command, cwd=job.folder, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("Restarting.") == 3, done.stderr
    assert len(list(job.folder.glob("died-*"))) == 3 and job.indices == list(range(200))


def test_the_launcher_counts_crashes_by_the_predictions_progress(predicting):
    job = predicting(Learner, trainer__max_steps=2)
    output, reports = job.output, ReportDir(job.folder)
    job.attempt(
        2,
        [kill(1, "predict", index=104)],
        action=lambda trainer: (trainer.fit(), trainer.predict(output)),
        env={VARIABLE: str(job.folder)},
    )
    report, _ = reports.read_exit(0)
    assert report.crashed and 80 <= report.step <= 96

"""Row C6: loggers get one value for each step, whatever happens to the run, and cannot harm it."""

import csv
import json
import os
import signal
import sqlite3
import sys
import threading
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import Fault, Toy, at, hang, kill, raises, send

from hardy.reporting.loggers import manager as loggers_module
from hardy.reporting.loggers import wandb_files

NAMES = ("train/loss", "lr", "val/loss")


def logging_to(make):
    return type("Logged", (Toy,), {"configure_loggers": lambda self: make()})


def real_loggers():
    from lightning.fabric import loggers as fabric
    from lightning.pytorch import loggers as lightning

    return [
        fabric.TensorBoardLogger("logs", "fabric-board"),
        lightning.TensorBoardLogger("logs", "lightning-board"),
        fabric.CSVLogger("logs", "fabric-csv"),
        lightning.CSVLogger("logs", "lightning-csv"),
    ]


def read_back(_):
    """Every folder's points, by TensorBoard's own reader or from the CSV file. Runs in a rank."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    found = {}
    for folder in Path("logs").glob("*/*"):
        points = found[f"{folder.parent.name}/{folder.name}"] = defaultdict(list)
        if "csv" in folder.parent.name:
            for row in csv.DictReader((folder / "metrics.csv").read_text().splitlines()):
                for name in filter(row.get, NAMES):
                    points[name].append((int(row["step"]), float(row[name])))
        else:
            events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
            for name in NAMES:
                points[name] = [(e.step, e.tensor_proto.float_val[0]) for e in events.Tensors(name)]
    return found


def assert_level(points, job):
    for name in NAMES:
        steps, values = zip(*sorted(job.metric(name).items()), strict=True)
        assert [step for step, _ in points[name]] == list(steps), name
        assert [value for _, value in points[name]] == pytest.approx(values, 1e-6), name


def assert_real_loggers_level(job):
    found = job.run(action=read_back).returned[0]
    kinds = ("fabric-board", "fabric-csv", "lightning-board", "lightning-csv")
    assert sorted(found) == [f"{kind}/version_0" for kind in kinds]
    for points in found.values():
        assert_level(points, job)
    assert not job.events("logger_failed")


def once_sent(step):
    """Holds the step after next back until every logger has saved this one."""

    def wait(value):
        while any(json.loads(f.read_text())["step"] < step for f in Path("run/loggers").glob("*.json")):
            time.sleep(0.02)
        return value

    return Fault("forward", wait, step=step + 1)


def test_tensorboard_and_csv_hold_each_step_once_after_kills(warm_jobs):
    job = warm_jobs(logging_to(real_loggers), wandb_api_key="hunter2hunter2", store="s3://me:hunter2@bucket")
    ahead_of_the_checkpoint = [once_sent(6), kill(step=7)]
    behind_it = kill(step=18)
    before_a_validation = send(signal.SIGTERM, step=25)
    assert job.run(1, [*ahead_of_the_checkpoint, behind_it, before_a_validation]).code == 0, job.log
    assert list(job.metric("train/loss")) == list(range(1, 40))
    assert_real_loggers_level(job)
    stored = [file.read_bytes() for file in job.folder.glob("logs/**/*") if file.is_file()]
    assert any(b"batch_size" in data for data in stored) and not any(b"hunter2" in data for data in stored)


def test_a_restart_keeps_what_the_user_wrote_to_tensorboard_for_steps_that_stand(warm_jobs):
    class Illustrated(Toy):
        def configure_loggers(self):
            self.board = real_loggers()[0]
            return self.board

        def on_before_update(self):
            if self.rank == 0:
                self.board.experiment.add_scalar("own", 1.0, self.step)
                self.board.experiment.flush()

    def own_steps(_):
        from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

        return {
            event.step for event in EventAccumulator("logs/fabric-board/version_0").Reload().Tensors("own")
        }

    job = warm_jobs(Illustrated, trainer__max_steps=9)
    assert job.run(2, [once_sent(2), kill(1, step=6)]).code == 0, job.log
    assert job.run(action=own_steps).returned[0] == set(range(9))


def test_a_rescue_by_another_rank_leaves_no_gap(warm_jobs):
    job = warm_jobs(logging_to(real_loggers))
    assert job.run(2, [kill(0, step=10)]).code == 0, job.log
    assert sorted(job.metric("train/loss")) == list(range(1, 22))
    assert_real_loggers_level(job)


def test_a_rollback_replaces_the_values_that_were_sent(warm_jobs):
    def spoil(trainer):
        trainer.model.last.bias.data.fill_(float("nan"))

    job = warm_jobs(logging_to(real_loggers))
    assert job.attempt(1, [once_sent(9), Fault("after update", spoil, step=10)]).code == 0, job.log
    assert job.events("rollback")
    found = job.run(action=read_back).returned[0]
    for points in found.values():
        assert [step for step, _ in points["train/loss"]] == [step for step in range(1, 40) if step != 11]


class Remote:
    """Stands in for a tracker that makes up a run id and cannot take anything back."""

    _run_id = None

    @property
    def version(self):
        self._run_id = self._run_id or os.urandom(4).hex()
        return self._run_id

    def log_hyperparams(self, params):
        at("hyperparameters")

    def log_metrics(self, metrics, step):
        at("log", step=step)
        with open(f"remote-{self.version}", "a") as file:
            file.write(json.dumps([step, metrics]) + "\n")

    def save(self): ...

    def finalize(self, status):
        Path("final").write_text(status)


def received(job):
    (file,) = job.folder.glob("remote-*")
    points = defaultdict(list)
    for step, metrics in map(json.loads, file.read_text().splitlines()):
        for name, value in metrics.items():
            points[name].append((step, value))
    return points


def test_any_other_tracker_keeps_its_run_id_and_gets_each_step_once(jobs):
    job = jobs(logging_to(Remote))
    assert job.run(1, [once_sent(6), kill(step=7), send(signal.SIGTERM, step=12)]).code == 0, job.log
    assert_level(received(job), job)
    assert (job.folder / "final").read_text() == "success"


def test_a_logger_that_fails_for_a_while_only_warns_and_then_catches_up(jobs, undisturbed):
    job, error = jobs(logging_to(Remote)), ConnectionError("bad key hunter2hunter2")
    faults = [raises(error, place="hyperparameters"), raises(error, place="log", step=3, times=2)]
    assert job.attempt(1, faults, env={"WANDB_API_KEY": "hunter2hunter2"}).state == undisturbed(1)
    assert_level(received(job), job)
    assert len(job.events("logger_failed")) == 3
    assert "Remote failed" in job.log and "hunter2" not in job.log + str(job.events())


def test_a_logger_that_calls_exit_does_not_end_its_thread(jobs):
    job = jobs(logging_to(Remote))
    assert job.attempt(1, [raises(SystemExit(1), place="log", step=3)]).code == 0
    assert_level(received(job), job)
    assert "SystemExit" in job.events("logger_failed")[0]["message"]


def test_one_step_that_a_logger_rejects_does_not_hold_up_the_rest(jobs):
    job = jobs(logging_to(Remote))
    assert job.attempt(1, [raises(ValueError("no"), place="log", step=3, times=None)]).code == 0
    assert [step for step, _ in received(job)["lr"]] == [step for step in range(1, 40) if step != 3]


def impatient():
    loggers_module.CALL_TIMEOUT = 1.0


def test_a_logger_that_hangs_only_warns_and_the_same_command_sends_it_the_rest(jobs, undisturbed):
    job = jobs(logging_to(Remote))
    assert job.run(2, [hang(place="log", step=1)], before=impatient).state == undisturbed(2)
    assert "Remote has not answered" in job.log
    assert "had already finished" in job.run(2).log
    assert_level(received(job), job)


@pytest.mark.parametrize("fault", [hang(place="build"), raises(ConnectionError("no server"), place="build")])
def test_a_logger_that_cannot_be_built_only_warns(jobs, undisturbed, fault):
    job = jobs(logging_to(lambda: at("build")))
    assert job.run(1, [fault], before=impatient).state == undisturbed(1)
    assert "configure_loggers() failed" in job.log


def test_what_is_no_logger_is_refused(jobs):
    job = jobs(logging_to(lambda: "tensorboard"))
    assert job.run(2).code == 2 and "Fabric or Lightning loggers, not str" in job.log


def test_a_missing_library_gives_the_install_command(warm_jobs):
    def without_wandb():
        from lightning.pytorch.loggers import wandb

        wandb._WANDB_AVAILABLE = type(wandb._WANDB_AVAILABLE)("wandb>=999")
        return wandb.WandbLogger()

    job = warm_jobs(logging_to(without_wandb))
    assert job.run().code == 2 and "pip install 'hardy[wandb]'" in job.log


def wandb_stand_in():
    """Lightning's real WandbLogger, on a stand-in for the wandb package."""
    from lightning.pytorch.loggers import wandb as adapter

    def init(id, resume, **_):
        assert id and resume == "allow" and threading.current_thread() is not threading.main_thread()
        remote = Remote()
        remote._run_id, summary = id, {}
        if (file := Path(f"remote-{id}")).exists():  # The kill took all but three steps with it.
            file.write_text("".join(file.read_text().splitlines(keepends=True)[:3]))
            summary["trainer/global_step"] = 3
        return SimpleNamespace(
            id=id,
            offline=False,
            sweep_id=os.environ.get("SWEEP"),
            mark_preempting=Path("preempting").touch,
            summary=summary,
            config=SimpleNamespace(update=lambda *_, **__: None),
            log=lambda row: remote.log_metrics(row, row["trainer/global_step"]),
            finish=lambda exit_code: remote.finalize(f"exit {exit_code}"),
        )

    package = SimpleNamespace(init=init, run=None, Run=Remote, RunDisabled=Remote)
    sys.modules.update(dict.fromkeys(["wandb", "wandb.sdk", "wandb.sdk.lib", "wandb.wandb_run"], package))
    adapter._WANDB_AVAILABLE = True
    return adapter.WandbLogger(project="toy")


def test_weights_and_biases_resumes_its_run_gets_what_a_kill_lost_and_is_finished(warm_jobs):
    job = warm_jobs(logging_to(wandb_stand_in))
    assert job.run(1, [once_sent(6), kill(step=7)]).code == 0, job.log
    assert_level(received(job), job)
    assert (job.folder / "final").read_text() == "exit 0"


def test_an_interrupted_run_of_a_sweep_is_not_handed_to_another_agent(warm_jobs):
    job = warm_jobs(logging_to(wandb_stand_in))
    assert job.attempt(1, [send(signal.SIGTERM, step=5)], env={"SWEEP": "abc"}).code == 75
    assert (job.folder / "final").read_text() == "exit 75" and not (job.folder / "preempting").exists()


def test_weights_and_biases_is_told_of_a_preemption(warm_jobs):
    records = pytest.importorskip("wandb.proto.wandb_internal_pb2")

    def offline():
        from lightning.pytorch.loggers import WandbLogger

        return WandbLogger(project="toy", offline=True)

    job = warm_jobs(logging_to(offline))
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(job.folder)}
    assert job.attempt(1, [send(signal.SIGTERM, step=5)], env=quiet, before=patient_with_loggers).code == 75
    (file,) = job.folder.glob("wandb/offline-run-*/*.wandb")
    written = [records.Record.FromString(data) for data in wandb_files._records(file.read_bytes())]
    kinds = [record.WhichOneof("record_type") for record in written]
    assert (
        kinds.index("preempting") < kinds.index("exit") and written[kinds.index("exit")].exit.exit_code == 75
    )


def patient_with_loggers():
    loggers_module._TIMEOUT_WHEN_INTERRUPTED = 60  # The machine may be busy.


def test_mlflow_shows_each_true_state_and_takes_a_changed_setting(warm_jobs):
    def mlflow():
        from lightning.pytorch.loggers import MLFlowLogger

        return MLFlowLogger(tracking_uri="sqlite:///mlflow.db")

    def stored(query):
        with closing(sqlite3.connect(job.folder / "mlflow.db")) as database:
            return database.execute(query).fetchall()

    def states():
        return stored("select status, value from runs join tags using (run_uuid) where key = 'hardy.state'")

    job = warm_jobs(logging_to(mlflow), trainer__max_steps=8)
    options = {"env": {"MLFLOW_DISABLE_TELEMETRY": "true"}, "before": patient_with_loggers}
    assert job.attempt(1, [send(signal.SIGTERM, step=3)], **options).code == 75
    assert states() == [("KILLED", "interrupted")]
    second = job.start(1, [Fault("forward", wait_for_file("go"), step=6)], trainer__max_steps=12, **options)
    job.wait_until(lambda: states() == [("RUNNING", "running")])
    (job.folder / "go").touch()
    assert (
        second.wait().code == 0 and states() == [("FINISHED", "finished")] and not job.events("logger_failed")
    )
    assert stored("select value from params where key = 'trainer.max_steps'") == [("8",)]
    assert stored("select key, value from tags where key like 'changed.%'") == [
        ("changed.trainer.max_steps", "12")
    ]
    assert dict(stored("select step, value from metrics where key = 'train/loss'")) == job.metric(
        "train/loss"
    )


def wait_for_file(name):
    def wait(value):
        while not Path(name).exists():
            time.sleep(0.02)
        return value

    return wait


def test_offline_weights_and_biases_holds_each_step_once_after_a_kill(warm_jobs):
    pytest.importorskip("wandb")

    class Wordy(Toy):
        def configure_loggers(self):
            from lightning.pytorch.loggers import WandbLogger

            return WandbLogger(project="toy", offline=True)

        def on_before_update(self):  # So that some steps reach the file, which is written in blocks.
            self.log("x" * 10_000, 1.0)

    def once_written(value):
        while sum(file.stat().st_size for file in Path().glob("wandb/offline-run-*/*.wandb")) < 32768:
            time.sleep(0.02)
        return value

    job, faults = warm_jobs(Wordy), [once_sent(9), Fault("forward", once_written, step=10), kill(step=11)]
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(job.folder)}
    assert job.run(1, faults, env=quiet).code == 0, job.log
    files = sorted(job.folder.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    before, after = (list(wandb_files.steps(file.read_bytes())) for file in files)
    assert before and before + after == list(range(1, 40))

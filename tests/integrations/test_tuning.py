"""Trials that continue from each other, and many trainers in one process."""

import code
import gc
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist
from harness import Fault, Toy, at, kill, send
from harness.job import configured
from harness.rank import fit, plain


class Constant(Toy):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.parameters(), lr=self.cfg.lr)


def test_a_trial_continues_from_another_as_if_the_rate_had_been_set_by_hand(jobs):
    class ByHand(Constant):
        def on_epoch_start(self):
            super().on_epoch_start()
            self.optimizers[0].param_groups[0]["lr"] = 0.03 if self.epoch else 0.01

    parent = jobs(Constant, trainer__max_epochs=1)
    parent.run(2)
    before = {file: file.read_bytes() for file in parent.folder.glob("run/**/*") if file.is_file()}
    child = jobs(Constant, lr=0.03, trainer__resume_from=str(parent.checkpoints[-1]))
    state, expected = child.run(2, [kill(0, step=7), kill(1, step=13)]).state, jobs(ByHand).run(2).state
    assert (state["model"], state["ema"]) == (expected["model"], expected["ema"])
    assert set(child.metric("lr").values()) == {0.03} and min(child.metric("lr")) == 8
    assert before == {file: file.read_bytes() for file in parent.folder.glob("run/**/*") if file.is_file()}


def the_example(cfg):
    import population

    population.Trial.on_before_update = lambda self: at("forward", step=self.step)
    changes = ["rounds=2", "epochs_per_round=1", "first_rates=[1e-5,3e-2]", "width=8"]
    best, result = population.evolve(population.hardy.load_config(population.CONFIG, args=changes))
    return plain(best.model.state_dict()), result.metrics, best.cfg.trainer.resume_from.partition("runs/")[2]


def test_the_example_learns_and_ends_in_the_same_bits_after_a_kill(warm_jobs):
    killed = warm_jobs(dict, {}).run(2, [kill(1, step=30, skip=1)], action=the_example)
    assert killed.code == 0 and killed.attempts == 2, killed.log
    assert killed.returned == warm_jobs(dict, {}).run(2, action=the_example).returned
    _, metrics, parent = killed.returned[0]
    assert metrics["val/acc"] > 0.85 and parent.endswith("round-0/trial-1")


class Quiet:
    def log_metrics(self, *_, **__): ...

    log_hyperparams = save = finalize = log_metrics


class Trial(Toy):
    def configure_loggers(self):
        return Quiet()

    def training_step(self, batch):
        at(self.cfg.fate, step=self.step)
        return super().training_step(batch)

    def on_epoch_start(self):
        super().on_epoch_start()
        at(f"{self.cfg.fate} hook", step=self.step)


def belongings():
    gc.collect()
    me = psutil.Process()
    return {
        "threads": sorted(thread.name for thread in threading.enumerate()),
        "descriptors": sorted(
            os.path.realpath(f"/proc/self/fd/{n}").split(":")[0] for n in os.listdir("/proc/self/fd")
        ),
        "children": [child.pid for child in me.children(recursive=True)],
        "handlers": {int(number): repr(signal.getsignal(number)) for number in signal.valid_signals()},
        "groups": len(dist.distributed_c10d._world.pg_map),
        "excepthook": repr(sys.excepthook),
        "environment": dict(os.environ),
    }


def one_after_another(fates, call):
    def run(cfg):
        found = []
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:  # The default group stays, for code after fit().
            Toy(configured(cfg, {"trainer.run_dir": "first", "trainer.max_epochs": 1})).fit()
        multiprocessing.RawArray("q", 1)  # The standard library keeps its first block of shared memory.
        before = belongings()
        for fate in fates:
            trainer = Trial(configured(cfg, {"fate": fate, "trainer.run_dir": f"run-{fate}"}))
            try:
                ending = call(trainer)
            except SystemExit as error:
                ending = error.code
            after = belongings()
            found.append(
                (ending, {key: (before[key], after[key]) for key in before if before[key] != after[key]})
            )
        return found

    return run


def typo(_):
    raise NameError("A new one each time: its traceback holds the batch.")


def directly(trainer):
    return fit(trainer)["state"]


def in_a_thread(trainer):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(directly, trainer).result()


def at_a_prompt(trainer):
    sys.ps1, names = ">>> ", {"trainer": trainer, "directly": directly}
    code.InteractiveConsole(names).push("state = directly(trainer)")
    return names["state"]


@pytest.mark.parametrize(
    ("ranks", "call"), [(1, at_a_prompt), (1, in_a_thread), (2, directly), (2, in_a_thread)]
)
def test_trainers_in_one_process_leave_nothing_behind_however_they_end(jobs, undisturbed, ranks, call):
    whole = undisturbed(ranks, trainer__max_epochs=1)
    story = [("buggy", 1), ("calm", whole)]
    faults = [Fault("buggy", typo, times=None)]
    if call is not in_a_thread:  # Only the main thread can handle signals.
        story += [("preempted", 75), ("preempted", whole), ("stopped", 130)]
        faults += [send(signal.SIGTERM, 0, "preempted", step=3), send(signal.SIGINT, 0, "stopped", step=3)]
    if ranks == 1:  # With more, an error outside a step ends the processes.
        story += [("broken", 1)]
        faults += [Fault("broken hook", typo)]
    fates, endings = zip(*story, strict=True)
    outcome = jobs(dict, num_workers=1, trainer__max_epochs=1).run(
        ranks, faults, action=one_after_another(fates, call)
    )
    assert outcome.code == 0, outcome.log
    for found in outcome.returned:
        assert [left for _, left in found] == [{}] * len(fates)
        assert tuple(ending for ending, _ in found) == endings

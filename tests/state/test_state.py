"""State in unusual places: it is resumed and undone, or else warned of."""

import math
import random
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import Fault, Samples, Toy, kill, raises, send
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

STOP = [send(signal.SIGTERM, 0, step=9)]


class SelfShuffling:
    def __init__(self):
        self.batches, self.rng, self.passes = (
            [list(range(n, n + 5)) for n in range(0, 50, 5)],
            random.Random(1),
            0,
        )

    def __iter__(self):
        random.shuffle(self.batches)
        self.rng.shuffle(self.batches)
        self.passes += 1
        return iter(self.batches[self.passes :])


def test_a_sampler_that_changes_itself_resumes_and_rolls_back_exactly(jobs):
    class Bucketed(Toy):
        def train_dataloader(self):
            return DataLoader(Samples(50), batch_sampler=SelfShuffling())

    spoil = Fault("after update", lambda trainer: trainer.model.last.bias.data.fill_(math.nan), 1, step=9)
    outcome = jobs(Bucketed).run(2, [kill(1, step=2), kill(0, step=7), spoil, kill(1, step=11)])
    assert outcome.state == jobs(Bucketed).run(2).state
    assert outcome.result["step"] == 5 + 4 + 4


def test_second_names_own_generators_and_growing_buffers_are_resumed(jobs):
    class Unusual(Toy):
        def configure_model(self):
            model = super().configure_model()
            self.history = self.rank_state["history"] = []
            self.generators = [np.random.default_rng(self.rank), np.random.RandomState(0), random.Random(0)]
            model.register_buffer("seen", torch.zeros(0))
            return model

        def training_step(self, batch):
            self.history.append(sum(float(generator.random()) for generator in self.generators))
            self.model.seen = torch.cat([self.model.seen, torch.ones(1)])
            return super().training_step(batch)

    states = jobs(Unusual).run(2, [raises(RuntimeError("once"), 1, step=3), kill(1, step=9)]).states
    assert states == jobs(Unusual).run(2).states
    assert len({draw for state in states for draw in state["rank_state"]["history"]}) == 2 * 21
    assert states[0]["model"]["seen"][1] == (21,)


def test_a_hook_that_changes_what_no_checkpoint_holds_is_warned_of_once(jobs):
    class Forgetful(Toy):
        def on_epoch_start(self):
            self.model.first[3].p = 0.1 * (self.epoch + 2)
            self.late = nn.Linear(1, 1)

    log = jobs(Forgetful).run(1).log
    assert (
        log.count("on_epoch_start changed self.model.first.3.p")
        == log.count("added or removed self.late")
        == 1
    )
    assert "WARNING" not in jobs().run(1).log


def test_only_attributes_that_still_are_second_names_follow_the_state(jobs):
    class Aliased(Toy):
        def configure_model(self):
            self.start = self.state["level"] = torch.ones(())
            self.state["logs"] = {"steps": []}
            self.steps = self.state["logs"]["steps"]
            return super().configure_model()

        def training_step(self, batch):
            self.state["level"] = self.state["level"] + self.start
            self.steps.append(self.step)
            return super().training_step(batch)

    state = jobs(Aliased).run(2, [raises(RuntimeError("once"), 1, step=0), kill(1, step=9)]).state
    assert state["state"]["logs"] == {"steps": list(range(21))}
    assert state == jobs(Aliased).run(2).state


def test_a_learning_rate_changed_in_the_step_is_undone_and_rescued_as_it_was(jobs):
    class Decaying(Toy):
        def training_step(self, batch):
            self.optimizers[0].param_groups[0]["lr"] *= 0.9
            return super().training_step(batch)

    faults = [raises(RuntimeError("once"), 1, step=3), kill(1, "backward", step=9)]
    assert jobs(Decaying).run(2, faults).state == jobs(Decaying).run(2).state


def test_a_plain_attribute_that_steps_change_is_warned_of_once(jobs):
    class Counting(Toy):
        def configure_model(self):
            self.count, self.scratch, self.shadow = 0, None, {"w": torch.zeros(2)}
            self.helper = SimpleNamespace(average=torch.zeros(2))
            model = super().configure_model()
            model.outputs = []
            return model

        def training_step(self, batch):
            self.count, self.scratch = self.count + 1, self.step
            self.shadow["w"] += 1
            self.helper.average += 1
            self.model.outputs.append(self.step)
            return super().training_step(batch)

    log = jobs(Counting).run().log
    assert (
        log.count("WARNING")
        == log.count("self.count, self.shadow, self.helper, self.model.outputs has changed")
        == 1
    )


def test_a_value_that_is_set_again_at_start_up_gets_no_warning(jobs):
    class Careful(Toy):
        def on_fit_start(self):
            self.temperature = 1 / (1 + self.epoch)

        on_epoch_start = on_fit_start

    assert "WARNING" not in jobs(Careful).run().log


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_stream_that_shuffles_its_own_list_resumes_and_retries_exactly(jobs, kind):
    class Shuffling(IterableDataset):
        def __init__(self):
            self.indices, self.samples = kind(range(50)), Samples(50)

        def __iter__(self):
            np.random.shuffle(self.indices)
            return (self.samples[int(index)] for index in self.indices)

    class Streaming(Toy):
        def train_dataloader(self):
            return DataLoader(Shuffling(), 4)

    calm, faults = jobs(Streaming), [kill(step=18), raises(OSError("once"), place="sample", index=7)]
    assert jobs(Streaming).run(1, faults).state == calm.run().state
    assert calm.batches[0] != calm.batches[13]


def test_set_epoch_reaches_a_dataset_inside_wrappers_that_validation_shares(jobs):
    class Ageing(Samples):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return super().__getitem__(index) | {"epoch": self.epoch}

    class Sharing(Toy):
        def train_dataloader(self):
            self.data = Ageing(30)
            return DataLoader(ConcatDataset([Subset(self.data, range(20))]), 4)

        def val_dataloader(self):
            return DataLoader(Subset(self.data, range(20, 30)), 4)

        def training_step(self, batch):
            self.state.setdefault("epochs", []).append(int(batch["epoch"][0]))
            return super().training_step(batch)

    state = jobs(Sharing, trainer__validation__every_steps=2).run().state
    assert state["state"]["epochs"] == [0] * 5 + [1] * 5 + [2] * 5


@pytest.mark.parametrize(("first", "inexact_from"), [(0, None), (1, 10)])
def test_another_split_of_the_same_size_is_warned_of(jobs, first, inexact_from):
    def split_from(start):
        loader = lambda _: DataLoader(Subset(Samples(60), list(range(start, start + 50))), 4)  # noqa: E731
        return type("Split", (Toy,), {"train_dataloader": loader})

    job = jobs(split_from(0))
    job.attempt(1, STOP)
    job.trainer = split_from(first)
    outcome = job.run()
    assert (outcome.result["inexact_from"], "holds other samples" in outcome.log) == (
        inexact_from,
        bool(first),
    )


def test_a_run_with_a_long_list_in_its_config_is_resumed(jobs, undisturbed):
    job = jobs(files=[f"shard-{number}.tar" for number in range(10_000)])
    assert job.run(1, STOP).state == undisturbed(1)
    assert [event["step"] for event in job.events("start")] == [0, 10]

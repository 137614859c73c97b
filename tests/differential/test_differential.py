"""hardy against a plain PyTorch loop, on generated combinations.

    pytest tests/differential                                 # The quick form.
    HARDY_DIFFERENTIAL=0:500 pytest -n 2 tests/differential   # Seeds 0 to 499.
    HARDY_DIFFERENTIAL=17,23 pytest tests/differential        # These seeds.

Seeds from 1000 on run under `trainer.strategy=fsdp`.
To cover something new, add a row to a table in data.py, model.py or optimization.py.
"""

import os
import random
from collections import Counter
from functools import partial

import pytest
import torch
from differential import data
from differential.combinations import ALL_ROWS, STOCK_LOADERS, covering_seeds, generate
from differential.epochs import candidates, real_epochs, samples_in
from differential.model import PRECISIONS
from differential.plain import PlainLoop, grouped
from differential.trainer import fit_and_report, make_trainer, settings
from harness import Fault, send
from sharded.tools import IMPORTS

QUICK_SEEDS = [1, 4, 6, 7, 14, 16, 21, 23, 34, 48, 98, 238, 259, 294, 313]
SHARDED_SEEDS = [1001, 1003, 1029, 1062, 1109, 1110]
"""They have every feature, precision, optimizer, kind of clipping and sharding between them."""
METRICS = ["train/loss", "lr", "train/metric", "val/loss", "val/errors", "val/metric"]


def chosen_seeds():
    if not (wanted := os.environ.get("HARDY_DIFFERENTIAL")):
        return QUICK_SEEDS + SHARDED_SEEDS
    first, _, stop = wanted.partition(":")
    return range(int(first), int(stop)) if stop else [int(seed) for seed in wanted.split(",")]


@pytest.fixture
def one_thread():
    """As in the ranks. The number of threads changes the order of summation."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_the_quick_seeds_cover_every_row():
    missing = ALL_ROWS.difference(*(generate(seed).rows for seed in QUICK_SEEDS))
    assert not missing, f"Set QUICK_SEEDS = {covering_seeds()}"


@pytest.mark.parametrize("seed", chosen_seeds())
def test_hardy_agrees_with_pytorch_and_a_kill_changes_nothing(seed, jobs, preload, one_thread):
    combination = generate(seed)
    print(f"{combination}\nRun it again with: HARDY_DIFFERENTIAL={seed} pytest tests/differential")
    preload("lightning.fabric", "torchmetrics", "torch.distributed.optim", "differential.trainer", *IMPORTS)
    undisturbed, killed = (
        jobs(partial(make_trainer, combination), {"trainer": settings(combination)}) for _ in range(2)
    )
    # These do nothing, but count how often each rank comes to the place.
    undisturbed.arm(Fault(combination.place, None, rank, times=0) for rank in range(combination.ranks))
    outcome = undisturbed.attempt(combination.ranks, action=fit_and_report)
    assert outcome.result["inexact_from"] is None, outcome.log
    micro_batches = [micro for returned in outcome.returned for micro in returned["micro_batches"]]

    check_samples(combination, micro_batches)
    check_batches(combination, micro_batches)
    check_training(combination, micro_batches, undisturbed, outcome)
    check_kill(combination, undisturbed, outcome, killed)


def check_samples(combination, micro_batches):
    """Every epoch holds the samples that the real loader gives."""
    by_epoch = grouped(micro_batches, "epoch").values()
    epochs = [samples_in(combination, (micro.batch for micro in epoch)) for epoch in by_epoch]
    real = real_epochs(combination)
    assert list(map(len, epochs)) == list(map(len, real))
    if pools := candidates(combination):
        count = set if combination.sampler == "weighted" else Counter
        assert all(count(epoch) <= count(pool) for epoch, pool in zip(epochs, pools, strict=True))
    else:
        assert list(map(sorted, epochs)) == list(map(sorted, real))
    if real[0] != real[1] and len(real[0]) > 8:  # Fewer samples may be shuffled alike by chance.
        assert epochs[0] != epochs[1], "The order is the same in each epoch."


def check_batches(combination, micro_batches):
    """Steps have the size that was asked for, and no two micro-batches draw the same random numbers."""
    for epoch in grouped(micro_batches, "epoch").values():
        steps = grouped(epoch, "step").values()
        if combination.is_split_by_hardy and combination.dataset not in data.SHARDED:
            *full, last = (sum(micro.size for micro in step) for step in steps)
            assert set(full) <= {combination.global_batch} and last <= combination.global_batch
            assert max(micro.size for micro in epoch) <= data.BATCH_SIZE
        else:
            assert max(map(len, steps)) <= combination.global_batch // data.BATCH_SIZE
    assert len({micro.rng_state.numpy().tobytes() for micro in micro_batches}) == len(micro_batches)


def check_training(combination, micro_batches, job, outcome):
    """Given those micro-batches, the plain loop has the same gradients, metrics and final state."""
    plain, gradients = PlainLoop(combination), outcome.returned[0]["gradients"]
    final = plain.fit(micro_batches, gradients)
    assert gradients.keys() == plain.gradients.keys(), "Other steps were applied."
    for step, global_batch in grouped(micro_batches, "step").items():
        if step in gradients:
            ours, theirs = gradients[step], plain.gradients[step]
            assert ours.keys() == theirs.keys(), f"Other parameters have a gradient in step {step}."
            error = ((flatten(ours) - flatten(theirs)).norm() / flatten(theirs).norm()).item()
            assert error <= gradient_tolerance(combination, global_batch), (
                f"The gradient of step {step} differs."
            )
    for name in METRICS:
        expected = pytest.approx(plain.metrics[name], rel=metric_tolerance(combination, name), abs=0)
        assert job.metric(name) == expected, name
    for returned in outcome.returned:
        torch.testing.assert_close(returned["final"], final, rtol=0, atol=0)


def flatten(gradients):
    return torch.cat([gradient.to_dense().double().flatten() for gradient in gradients.values()])


def gradient_tolerance(combination, global_batch):
    """Relative to the gradient's norm: none where the arithmetic is the same, or else a few roundings."""
    features, sizes = combination.features, [micro.size for micro in global_batch]
    is_full = set(sizes) == {data.BATCH_SIZE} and sum(sizes) == combination.global_batch
    weights_after_backward = "weight" in features or not is_full or combination.loader not in STOCK_LOADERS
    sums_in_another_order = (
        combination.ranks > 2
        or "sparse embedding" in features
        or (
            "unused heads" in features and combination.clipping != "none"
        )  # hardy's norm includes their zeros.
    )
    if not weights_after_backward and not sums_in_another_order:
        return 0
    precision = PRECISIONS[combination.precision]
    return 4 * torch.finfo(precision.autocast or precision.dtype).eps


def metric_tolerance(combination, name):
    """The terms of a mean are the same bits. torchmetrics adds them up in float32, and hardy in float64."""
    if name == "lr":
        return 0
    return 8 * torch.finfo(torch.float32 if name.endswith("/metric") else torch.float64).eps


def check_kill(combination, undisturbed, expected, job):
    """A signal on a random one of the visits to the combination's place changes nothing."""
    visits = [(rank, n) for rank in range(combination.ranks) for n in range(undisturbed.plan.matches(rank))]
    rank, visit = random.Random(combination.seed).choice(visits)
    print(f"{combination.signal.name} to rank {rank}, on its visit {visit} to {combination.place!r}")
    fault = send(combination.signal, rank, combination.place, skip=visit)
    outcome = job.run(combination.ranks, [fault], 3, action=fit_and_report)  # The fault must fire.
    has_own_workers = combination.loader == "overrides __iter__" and "persistent" in combination.workers
    if (
        has_own_workers and "persistent workers of its own" in outcome.log
    ):  # The manual promises only to say so.
        assert outcome.result["inexact_from"] > 0
        return
    assert outcome.result["inexact_from"] is None, outcome.log
    for state, undisturbed_state in zip(outcome.states, expected.states, strict=True):
        assert not [name for name in state if state[name] != undisturbed_state[name]], outcome.log
    for name in [*METRICS, "train/grad_norm"]:
        assert job.metric(name) == undisturbed.metric(name), name

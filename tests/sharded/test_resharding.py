"""A checkpoint resumes under any division of the model, and each rank handles only its own part."""

import json
import math
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from checkpoint.tools import fields_of, flip_bit, sealed
from compatibility.program_v1 import CONFIG, Program
from harness import rank, send
from safetensors.torch import load_file
from sharded.tools import HSDP, Blocks, Sharded, assert_close, starts
from torch.distributed.tensor import DTensor
from xxhash import xxh3_128_hexdigest

from hardy.checkpoint import integrity
from hardy.cli import main

DDP = {"trainer.strategy": "ddp"}
SAME_BATCHES = {"quiet": True, "trainer.global_batch_size": 12, "trainer.max_epochs": 3}


class Shadow:
    """A moving average that is no module, as in torch_ema."""

    def __init__(self, parameters):
        self.values = [parameter.detach().clone() for parameter in parameters]

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


class Shadowed(Sharded):
    def configure_optimizers(self):
        self.shadow = Shadow(self.model.parameters())
        return super().configure_optimizers()

    def on_after_update(self):
        super().on_after_update()
        for value, parameter in zip(self.shadow.values, self.model.parameters(), strict=True):
            value.lerp_(parameter.detach(), 0.5)
        self.state["last"] = self.model.last.weight.detach().clone()


def as_restored(trainer):
    """The state right after it was loaded, and as the attempt leaves it."""
    seen, start = [], trainer.on_fit_start

    def note():
        optimizer = trainer.optimizers[0]
        state = [trainer.model.state_dict(), trainer.ema.state_dict(), optimizer.state_dict()["state"]]
        seen.append(rank.plain([*state, trainer.shadow.values, trainer.state.get("last")]))

    trainer.on_fit_start = lambda: (note(), start())
    trainer.fit()
    note()
    return seen


def test_a_run_moves_between_every_layout_with_not_one_bit_changed(sharded):
    job = sharded(Shadowed, **SAME_BATCHES)
    layouts = [(3, {}), (4, HSDP), (2, {}), (3, DDP), (4, {}), (1, {}), (3, {})]
    saved = None
    for number, (ranks, changes) in enumerate(layouts, 1):
        outcome = job.run(ranks, action=as_restored, trainer__max_steps=2 * number, **changes)
        assert outcome.code == 0, outcome.log
        assert saved is None or [seen[0] for seen in outcome.returned] == [saved] * ranks, (ranks, changes)
        saved = outcome.returned[0][1]
    assert "the number of shards changed from 3 to 2" in job.log


def test_a_resharded_run_ends_as_one_under_ddp(sharded):
    job = sharded(**SAME_BATCHES)
    job.attempt(2, [send(signal.SIGTERM, 0, step=2)], **DDP)
    job.attempt(4, [send(signal.SIGTERM, 0, step=7)])
    assert_close(job.run(3), sharded(**SAME_BATCHES, **DDP).run(1))
    assert starts(job) == [0, 3, 8]


def test_a_run_of_the_first_release_resumes_sharded(jobs):
    ours, theirs = jobs(Program, CONFIG, trainer__strategy="fsdp"), jobs(Program, CONFIG)
    for job in (ours, theirs):
        shutil.copytree(Path(__file__).parents[1] / "compatibility/run_v1", job.run_dir)
    assert_close(ours.run(2), theirs.run(2))
    assert starts(ours) == [0, 10] and fields_of(ours.checkpoints[-1])["version"] == 2
    assert fields_of(theirs.checkpoints[-1])["version"] == 1


def bytes_read(trainer):
    sizes, checksum = [], integrity._checksum

    def counting(stream, start, size, *args, **options):
        sizes.append(size if start else 0)  # Not the headers.
        return checksum(stream, start, size, *args, **options)

    integrity._checksum = counting
    trainer.fit()
    own = [p.to_local() for p in trainer.model.parameters() if isinstance(p, DTensor)]
    return sum(sizes), sum(tensor.nbytes for tensor in own)


def test_each_rank_writes_and_reads_only_its_own_part(sharded):
    job = sharded(trainer__max_steps=2, quiet=True)
    job.run(3)
    files = [load_file(job.checkpoints[-1] / f"part-0000{number}.safetensors") for number in range(3)]
    assert [list(file["model.first.weight"].shape) for file in files] == [[3, 8], [3, 8], [1, 8]]
    whole = sum(tensor.nbytes for key, tensor in files[0].items() if key not in files[1])
    for read, own in job.run(3, action=bytes_read).returned:
        assert read == whole + 4 * own  # The weights, their average and AdamW's two moments.


def garble_reads(times):
    """Between the storage and rank 3, in bytes that another rank checks."""
    read, left = integrity.SliceReader.read_unchecked, [times]

    def garbled(self, part, into, skip):
        checksum = read(self, part, into, skip)
        if os.environ["RANK"] == "3" and left[0] > 0:
            into[0], left[0] = into[0] ^ 1, left[0] - 1
            return xxh3_128_hexdigest(into)
        return checksum

    integrity.SliceReader.read_unchecked = garbled


def test_the_ranks_share_the_checking_of_a_checkpoint_that_is_not_sharded(sharded):
    job = sharded(trainer__max_steps=2, quiet=True)
    saved = job.run(1).tensors
    [file] = job.checkpoints[-1].glob("*.safetensors")
    size = sum(tensor.nbytes for tensor in load_file(file).values())
    assert (
        sum(read for read, _ in job.run(4, action=bytes_read).returned) < 2.3 * size
    )  # Not once for each rank.

    torch.testing.assert_close(job.run(4, before=partial(garble_reads, 1)).tensors, saved, rtol=0, atol=0)
    source = {"trainer.resume_from": str(file.parent), "trainer.max_steps": 2, "quiet": True}
    outcome = sharded(**source).attempt(4, before=partial(garble_reads, math.inf))
    assert outcome.code == 1 and "other bytes each time" in outcome.log
    flip_bit(file, "model.first.weight")
    outcome = sharded(**source).attempt(4)
    assert (
        outcome.code == 1 and "'model.first.weight' in part-00000.safetensors does not match" in outcome.log
    )


@pytest.fixture
def finished(sharded):
    job = sharded(trainer__max_steps=2)
    return job, job.run(3).tensors


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
def test_the_export_is_the_whole_model(finished, name):
    job, tensors = finished
    assert main(["verify", job.run_dir]) == 0
    assert main(["export", job.run_dir, "-o", str(job.folder / name)]) == 0
    exported = (torch.load if name.endswith(".pt") else load_file)(job.folder / name)
    torch.testing.assert_close(exported, tensors, rtol=0, atol=0)
    Blocks().load_state_dict(exported)


def test_verify_finds_any_lie_about_the_shards(finished, capsys):
    folder = finished[0].checkpoints[-1]
    fields, index = fields_of(folder), json.loads((folder / "part-00001.json").read_text())
    first, second, third = fields["shards"]
    lies = [
        {"shards": [first, third, second]},
        {"shards": [first, second]},
        {"shards": [first, second, second]},
        {"shards": [first, second, third | {"file": "../part-00002.safetensors"}]},
        {"sharded": fields["sharded"] | {"model.first.weight": 1}},
        {"sharded": fields["sharded"] | {"model.first.weight": 2}},
        {"sharded": fields["sharded"] | {"nothing": 0}},
    ]
    for lie in lies:
        (folder / "manifest.json").write_bytes(sealed(fields | lie))
        assert main(["verify", str(folder)]) == 1 and "damaged" in capsys.readouterr().out, lie
    (folder / "manifest.json").write_bytes(sealed(fields))
    assert main(["verify", str(folder)]) == 0
    (folder / "part-00001.json").write_text(json.dumps(index | {"starts": index["starts"][::-1]}))
    assert main(["verify", str(folder)]) == 1

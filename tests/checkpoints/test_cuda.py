"""The GPU's side of a save. A kernel that only spins stands for a long step, or a stuck collective."""

import signal

import pytest
import torch
from checkpoints.tools import read_state
from harness import send

from hardy.checkpoint.snapshot import DirectFetcher, Snapshot

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

GPU = torch.device("cuda", 0)


def assorted():
    image = torch.randn(8, 3, 5, 5, device=GPU).bfloat16().contiguous(memory_format=torch.channels_last)
    large = {name: torch.randn(20 << 20, device=GPU) for name in ("weight", "moment")}
    odd = {"strided": torch.randn(9, device=GPU)[::9], "scalar": torch.ones((), device=GPU)}
    return large | odd | {"empty": torch.ones(0, 3, device=GPU), "step": torch.ones(()), "image": image}


def test_the_copy_is_pinned_and_sees_the_last_update_but_not_the_next():
    tensors, copier = assorted(), Snapshot(GPU, 1)
    expected = {key: tensor.cpu() + 1 for key, tensor in tensors.items()}
    assert copier.make_room(tensors) and copier.fetch("weight").is_pinned()
    torch.cuda._sleep(10**9)
    for tensor in tensors.values():
        tensor += 1
    copier.take(tensors, stable={"moment"})
    assert not torch.cuda.current_stream().query(), "The host has waited for the device."
    tensors["weight"].zero_()
    copier.await_copy()
    tensors["moment"].zero_()
    copier.complete()
    assert all(torch.equal(copier.fetch(key), tensor) for key, tensor in expected.items())
    copier.close()


def test_a_direct_fetch_does_not_wait_for_the_training_stream():
    tensors, fetch = assorted(), DirectFetcher(GPU)
    expected = {key: tensor.cpu() for key, tensor in tensors.items()}
    torch.cuda._sleep(10**10)
    fetched = {key: fetch(tensor) for key, tensor in tensors.items()}
    assert not torch.cuda.current_stream().query()
    assert all(
        torch.equal(fetched[key], tensor) and fetched[key].is_contiguous() for key, tensor in expected.items()
    )
    torch.cuda.synchronize()


def test_a_run_on_a_gpu_resumes_exactly_and_its_checkpoint_loads_on_a_cpu(jobs):
    def be_deterministic():
        torch.backends.cudnn.deterministic = True

    job, calm = jobs(trainer__accelerator="cuda"), jobs(trainer__accelerator="cuda")
    resumed = job.run(1, [send(signal.SIGTERM, step=9)], before=be_deterministic)
    assert resumed.state == calm.run(1, before=be_deterministic).state
    torch.testing.assert_close(
        read_state(job.checkpoints[-1])["attributes"]["model"], resumed.tensors, rtol=0, atol=0
    )

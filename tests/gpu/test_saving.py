"""The GPU's side of a save and of a rescue. A kernel that only spins stands for a long step."""

import os
import signal
import threading
import time

import pytest
import torch
from checkpoint.tools import expose_storage, read_state
from gpu.tools import RARE_SAVES, OnGpu, Plain, emulator, occupy_gpu, on_gpu, resumed_at
from harness import at, kill, send
from harness.rank import fit

from hardy.checkpoint.staging import DirectFetcher, StagingBuffer
from hardy.state.lock import StateLock
from hardy.transfers import Readback

pytestmark = pytest.mark.cuda

GPU = torch.device("cuda", 0)


@pytest.fixture
def in_a_rank(gpu_job):
    """This process may have no GPU."""

    def run(check):
        outcome = gpu_job(dict).attempt(action=lambda _: check())
        assert outcome.code == 0, outcome.log

    return run


def assorted():
    image = torch.randn(8, 3, 5, 5, device=GPU).bfloat16().contiguous(memory_format=torch.channels_last)
    large = {name: torch.randn(10 << 20, device=GPU) for name in ("weight", "moment")}
    odd = {"strided": torch.randn(9, device=GPU)[::9], "scalar": torch.ones((), device=GPU)}
    return large | odd | {"empty": torch.ones(0, 3, device=GPU), "step": torch.ones(()), "image": image}


def test_the_copy_is_pinned_and_sees_the_last_update_but_not_the_next(in_a_rank):
    def check():
        tensors, copier = assorted(), StagingBuffer(GPU, 1)
        assert copier.reserve(tensors) and copier.fetch("weight").is_pinned()
        for seconds in (
            0,
            3,
        ):  # CUDA waits for the device when it loads a kernel, so the first round does that.
            expected = {key: tensor.cpu() + 1 for key, tensor in tensors.items()}
            occupy_gpu(seconds)
            for tensor in tensors.values():
                tensor += 1
            copier.start_copy(tensors, stable={"moment"})
            assert not seconds or not torch.cuda.current_stream().query(), (
                "The host has waited for the device."
            )
            tensors["weight"].zero_()
            copier.await_copy()
            tensors["moment"].zero_()
            copier.complete()
            assert all(torch.equal(copier.fetch(key), tensor) for key, tensor in expected.items())
        copier.close()

    in_a_rank(check)


def test_a_rescue_can_read_the_gpu_while_the_training_thread_waits_for_it(in_a_rank):
    def check():
        tensors, fetch, lock, fetched = assorted(), DirectFetcher(GPU), StateLock(GPU), {}
        expected = {key: tensor.cpu() for key, tensor in tensors.items()}
        Readback([tensors["scalar"]]).wait()
        with lock:
            pass
        occupy_gpu(4)
        training = torch.cuda.current_stream()

        def rescue():
            time.sleep(0.5)
            if lock.freeze(1) and lock.wait_for_device(1):
                fetched.update(
                    {key: fetch(tensor) for key, tensor in tensors.items()}, early=not training.query()
                )

        (thread := threading.Thread(target=rescue)).start()
        Readback([tensors["scalar"]]).wait()
        thread.join()
        assert fetched["early"], "The rescue has waited for the training stream."
        assert all(
            torch.equal(fetched[key], t) and fetched[key].is_contiguous() for key, t in expected.items()
        )

    in_a_rank(check)


def test_a_checkpoint_from_a_gpu_loads_and_resumes_on_a_cpu_and_back(gpu_job):
    job = gpu_job()
    assert job.attempt(1, [send(signal.SIGTERM, step=9)]).code == 75
    assert job.attempt(1, [send(signal.SIGTERM, step=19)], trainer__accelerator="cpu").code == 75
    finished = job.run(1)
    saved = read_state(job.checkpoints[-1])["attributes"]["model"]
    torch.testing.assert_close(saved, finished.tensors, rtol=0, atol=0)
    assert resumed_at(job) == [10, 20]


class Offloaded:
    """Its `state_dict` copies from the GPU."""

    def __init__(self, device):
        self.bank = torch.arange(20000.0, device=device)

    def state_dict(self):
        return {"bank": self.bank.cpu(), "doubled": self.bank.clone()}

    def load_state_dict(self, state):
        assert torch.equal(state["bank"], state["doubled"].cpu())
        self.bank.copy_(state["bank"])


class Copying(Plain):
    def configure_model(self):
        self.offloaded = Offloaded(self.device)
        return super().configure_model()

    def configure_optimizers(self):
        return torch.optim.SGD(
            self.model.parameters(), lr=torch.tensor(0.01, device=self.device), momentum=0.9
        )

    def on_after_update(self):
        self.log("bias", self.model.last.bias.sum())


def with_late_alarms():
    """A node that vanishes closes no sockets. By the alarm, the survivors' streams are stuck."""
    from hardy.distributed.watchdog import Watchdog

    raise_alarm = Watchdog.raise_alarm
    Watchdog.raise_alarm = lambda watchdog, alarm: (time.sleep(1), raise_alarm(watchdog, alarm))[1]


@pytest.mark.parametrize("lost", [0, 1])
def test_a_rescue_copies_on_a_stream_of_its_own_and_keeps_what_was_logged(gpu_job, lost):
    job, calm = gpu_job(Copying, **RARE_SAVES), gpu_job(Copying)
    assert job.run(2, [kill(lost, step=3)], before=with_late_alarms).state == calm.run(2).state
    assert (resumed_at(job), job.metric("bias")) == ([3], calm.metric("bias"))


def test_a_rank_that_is_lost_as_the_buffers_are_shared_costs_no_step(gpu_job):
    def expose_sharing():
        from hardy.parallel.ddp import DDPStrategy

        sync = DDPStrategy.sync_buffers
        DDPStrategy.sync_buffers = lambda self, buffers: (
            at("share", step=self._context.progress.step),
            sync(self, buffers),
        )[1]
        with_late_alarms()

    job = gpu_job(Plain, **RARE_SAVES)
    assert job.run(2, [kill(0, "share", step=3)], before=expose_sharing).state == gpu_job(Plain).run(2).state
    assert resumed_at(job) == [3]


def test_a_kill_during_a_save_changes_nothing(gpu_job, calm):
    faults = [kill(0, "create part", step=4), kill(0, "write manifest", step=12)]
    assert gpu_job().run(2, faults, before=expose_storage).state == calm(2)


@pytest.mark.emulated
def test_an_ecc_error_during_the_copy_commits_nothing(gpu_job, calm):
    def expose_copy():
        complete = StagingBuffer.complete
        StagingBuffer.complete = lambda self: (at("copy"), complete(self))[1]

    job = gpu_job()
    job.attempt(
        1, [on_gpu(lambda: setattr(emulator(), "sticky", 2), place="copy", skip=1)], before=expose_copy
    )
    assert (job.status["checkpoint_step"], job.events("end")[0]["culprit"]) == (0, 0)
    assert job.run(1).state == calm(1)


@pytest.mark.emulated
@pytest.mark.parametrize("fits", [True, False], ids=["from a copy", "straight from the GPU"])
def test_no_thread_opens_a_context_on_another_ranks_gpu(gpu_job, calm, fits):
    def note_contexts():
        from hardy.checkpoint import integrity, staging, writer

        integrity._BYTES_PER_THREAD = writer._BYTES_PER_WRITER = (
            16  # So that threads read, and all ranks write.
        )
        staging.free_memory = lambda: fits << 40
        leave = os._exit

        def note_and_leave(code):
            os.write(1, f"rank {os.environ['RANK']} has contexts {emulator().contexts:04b}\n".encode())
            leave(code)

        os._exit = lambda code: note_and_leave(code) if os.getpid() == os.getpgid(0) else leave(code)

    outcome = gpu_job(OnGpu).run(2, [kill(0, step=6)], before=note_contexts, action=fit)
    assert outcome.state == calm(2)
    assert [line for line in outcome.log.splitlines() if line.startswith("rank 1")] == [
        "rank 1 has contexts 0010"
    ] * 2

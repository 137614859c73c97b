"""On a GPU a large buffer is compared with its backup, and sent only once it has changed."""

import pytest
from gpu.test_steps import ONE_EPOCH, counted
from gpu.tools import Plain
from state.test_large_buffers import SIZE, Tables, check_against_always_copying, treat_as_large

pytestmark = pytest.mark.cuda


class GpuTables(Tables, Plain):
    pass


def test_late_writes_end_as_if_every_buffer_were_sent_in_every_step(gpu_job):
    # With the weights at the start, in the first step, and after each of two validations.
    assert check_against_always_copying(gpu_job, GpuTables, 2) == 4


@pytest.mark.emulated
def test_the_host_waits_once_a_step_for_a_constant_buffer_and_for_one_that_keeps_changing(gpu_job):
    class Changing(GpuTables):
        def write(self, name, rank):
            pass

        def training_step(self, batch):
            self.model.in_step.add_(1)
            return super().training_step(batch)

        def on_after_update(self):
            pass

    outcome = gpu_job(Changing, **ONE_EPOCH).run(
        2, before=treat_as_large(SIZE), action=counted("syncs pageable_syncs")
    )
    assert outcome.returned == [{(1, 0)}] * 2, outcome.log

"""`self.fabric` knows hardy's ranks, whatever the environment tells it."""

import pytest
import torch
from harness import Toy

MISLEADING = {
    "LT_ACCELERATOR": "cuda", "LT_STRATEGY": "fsdp", "LT_DEVICES": "8", "LT_NUM_NODES": "4",
    "LT_PRECISION": "64-true", "LT_CLI_USED": "1",
    "SLURM_NTASKS": "4", "SLURM_JOB_NAME": "train", "SLURM_PROCID": "3",
}  # fmt: skip


class Gathering(Toy):
    def on_epoch_end(self):
        fabric, mine = self.fabric, torch.tensor(self.rank + 1.0, requires_grad=True)
        fabric.barrier()
        with torch.enable_grad():
            fabric.all_gather(mine, sync_grads=True).sum().backward()
        self.rank_state.update(
            place=[fabric.global_rank, fabric.local_rank, fabric.node_rank, fabric.world_size],
            first=fabric.is_global_zero,
            gathered=fabric.all_gather(mine).reshape(-1).tolist(),
            gradient=float(mine.grad),
            total=float(fabric.all_reduce(mine.detach().clone(), reduce_op="sum")),
            mean=float(fabric.all_reduce({"x": mine.detach().clone()})["x"]),
            told=fabric.broadcast(f"from {self.rank}", src=self.world_size - 1),
            dtype=str(fabric.strategy.precision.convert_input(torch.ones(1)).dtype),
        )


@pytest.mark.parametrize("ranks", [1, 2])
def test_its_ranks_and_collectives_are_the_jobs(warm_jobs, undisturbed, ranks):
    states = warm_jobs(Gathering).run(ranks, env=MISLEADING).states
    for rank, state in enumerate(states):
        assert state["model"] == undisturbed(ranks)["model"]
        assert state["rank_state"] == {
            "place": [rank, rank, 0, ranks],
            "first": rank == 0,
            "gathered": [1.0, 2.0][:ranks],
            "gradient": ranks,
            "total": {1: 1, 2: 3}[ranks],
            "mean": {1: 1, 2: 1.5}[ranks],
            "told": f"from {ranks - 1}",
            "dtype": "torch.float32",
        }

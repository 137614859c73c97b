"""The workload in torchft: each rank is a replica group, and a restarted one gets its state from a survivor.

It is bit-exact because every step needs all the replicas, the quorum is synchronous, and the batch and the dropout
are seeded by the step. It writes no checkpoints.
"""

import os
from datetime import timedelta

import torch
from torch.distributed import TCPStore
from torchft import Manager, ProcessGroupGloo
from torchft.checkpointing.pg_transport import PGTransport
from workload import Workload

TIMEOUT = timedelta(seconds=120)


def train(workload: Workload) -> None:
    replicas = int(os.environ["NUM_REPLICA_GROUPS"])
    torch.manual_seed(0)
    dataset, model = workload.dataset(), workload.model()
    optimizer = workload.optimizer(model)

    # torchft 0.2.0's DDP wrapper crashes the survivor when a peer dies. One flat gradient needs one allreduce.
    sizes = [parameter.numel() for parameter in model.parameters()]
    gradient = torch.zeros(sum(sizes))
    for parameter, part in zip(model.parameters(), gradient.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)

    def load_state_dict(state: dict) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    store = TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    group = ProcessGroupGloo(TIMEOUT)
    manager = Manager(
        pg=group,
        load_state_dict=load_state_dict,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=replicas,
        use_async_quorum=False,
        init_sync=False,  # The replicas start from the same seed.
        replica_id=str(workload.rank),
        store_addr="localhost",
        store_port=store.port,
        timeout=TIMEOUT,
        quorum_timeout=TIMEOUT,
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
    )
    while manager.current_step() < workload.steps:
        manager.start_quorum()
        torch.default_generator.manual_seed(manager.current_step() * replicas + workload.rank)
        batch = dataset[torch.randint(len(dataset), (workload.batch_size,))]
        gradient.zero_()
        workload.loss(model, batch).backward()
        manager.allreduce(gradient).wait()
        if manager.should_commit():
            optimizer.step()
            workload.finished(manager.current_step(), model)
    manager.shutdown()


if __name__ == "__main__":
    train(Workload.from_command_line())

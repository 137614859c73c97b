"""Choosing the strategy from the settings and the world size."""

from hardy.config.settings import Settings
from hardy.distributed.context import RunContext
from hardy.distributed.gpu import GpuMonitor
from hardy.distributed.groups import ProcessGroups
from hardy.errors import StopTraining, UsageError
from hardy.parallel.ddp import DDPStrategy
from hardy.parallel.strategy import Strategy


def choose_strategy(context: RunContext, groups: ProcessGroups, gpu: GpuMonitor) -> Strategy:
    if groups.own is None:
        return Strategy()
    if (shards := _shards(context.settings, context.peers.size)) == 1:
        return DDPStrategy(context, groups.own, gpu)
    from hardy.parallel.fsdp.mesh import get_mesh
    from hardy.parallel.fsdp.strategy import FSDPStrategy

    return FSDPStrategy(context, groups.own, gpu, get_mesh(context.device, groups.backend, shards))


def _shards(settings: Settings, ranks: int) -> int:
    if settings.strategy != "fsdp":
        return 1
    if ranks % (shards := min(settings.shard_size or ranks, ranks)):
        fitting = ", ".join(str(size) for size in range(2, ranks + 1) if ranks % size == 0)
        problem = f"trainer.shard_size={shards} does not divide the job's {ranks} ranks."
        raise StopTraining(UsageError(f"{problem} Set it to one of {fitting}; a run may resume with any."))
    return shards

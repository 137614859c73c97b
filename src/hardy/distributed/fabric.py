"""A Lightning Fabric that adopts hardy's ranks and groups instead of guessing its own.

Importing Lightning takes several times as long as importing torch, so this module is loaded only by
runs that ask for `self.fabric` or for another precision.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from lightning.fabric.utilities.rank_zero import rank_zero_only

from hardy.config.settings import PrecisionName
from hardy.distributed.placement import RankInfo


class _PlacedEnvironment(LightningEnvironment):
    def __init__(self, place: RankInfo) -> None:
        super().__init__()
        self._place = place

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return self._place.world_size

    def global_rank(self) -> int:
        return self._place.rank

    def local_rank(self) -> int:
        return self._place.local_rank

    def node_rank(self) -> int:
        return self._place.rank // self._place.local_size


class _AdoptedDDP(DDPStrategy):
    def _configure_launcher(self) -> None:
        """The processes exist already."""


def make_fabric(place: RankInfo, device: torch.device, precision: PrecisionName) -> Fabric:
    strategy: Strategy = SingleDeviceStrategy(device)
    if place.world_size > 1:
        devices = [device] * max(place.local_size, place.local_rank + 1)  # Fabric picks by local rank.
        strategy = _AdoptedDDP(parallel_devices=devices, cluster_environment=_PlacedEnvironment(place))
    nodes = math.ceil(place.world_size / max(place.local_size, place.local_rank + 1))
    options: dict[str, Any] = {"precision": precision}
    if precision == "16-mixed":  # Asked for by name, Fabric would switch a CPU to bf16.
        options = {"plugins": [MixedPrecision(precision, device.type)]}
    if place.world_size == 1:  # Or it would look for a cluster itself, and may object to SLURM's settings.
        options["plugins"] = [*options.get("plugins", []), _PlacedEnvironment(place)]
    with _without_overrides():
        fabric = Fabric(accelerator=device.type, strategy=strategy, num_nodes=nodes, **options)
    fabric._launched = True
    rank_zero_only.rank = place.rank  # type: ignore[attr-defined]
    return fabric


@contextmanager
def _without_overrides() -> Iterator[None]:
    """Fabric lets LT_* variables override its arguments."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("LT_")}
    try:
        yield
    finally:
        os.environ.update(hidden)

"""Keeping a LightningModule's running totals in the run's state, so that they are undone and saved with it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hardy.batches import map_batch
from hardy.data.batch import Layout
from hardy.distributed.context import RunContext
from hardy.errors import Failed
from hardy.integrations.lightning.callback_state import Saved
from hardy.integrations.lightning.logs import Totals, forked_names, merged, values_of
from hardy.integrations.lightning.trainer_proxy import LightningState
from hardy.parallel.strategy import Strategy
from hardy.rundir.events import notice
from hardy.state.metric_entries import describe_unpooled
from hardy.state.metrics import MetricStates
from hardy.trainer import Trainer


class Job(NamedTuple):
    """What the present call to `fit`, `validate`, `test` or `predict` has joined."""

    context: RunContext
    strategy: Strategy
    saved_layout: Layout | None


class LogState:
    """Call `reload_if_replaced` before the module's code runs, and one of the `sync` methods on all ranks after."""

    def __init__(
        self, trainer: Trainer, lightning: LightningState, job: Callable[[], Job], callbacks: list[Saved]
    ) -> None:
        self._trainer, self._lightning, self._job = trainer, lightning, job
        self._callbacks = callbacks if trainer.world_size > 1 else []
        self.metrics = MetricStates(lightning.module.named_modules, trainer.rank, trainer.world_size)
        self.stored: dict[str, Any] = {}
        """`trainer.state["lightning"]`, as last seen."""
        self.micro_batches: list[tuple[Any, Any, int]] = []
        """The outputs, batch and index of each micro-batch of the step in flight."""
        self._open_step: int | None = None
        self._has_warned = trainer.world_size == 1

    def begin(self) -> None:
        self.metrics.find()
        self._trainer.state["lightning"] = {"epoch_began": 0, "totals": {}, "metrics": {}, "awaited": []}
        if self._lightning.manual:
            self._trainer.state["lightning"]["optimizer_steps"] = 0

    def reload_if_replaced(self, in_step: bool = False) -> None:
        """Reload after an undo or a restore, which put a new dict in the state, or a step without an update."""
        step = self._trainer.step if in_step else None
        if self._trainer.state["lightning"] is not self.stored or self._open_step not in (None, step):
            self.reload()
        self._open_step, self._lightning.stage = step, "train"

    def reload(self) -> None:
        self.stored, self.micro_batches = self._trainer.state["lightning"], []
        self._lightning.logs.clear()
        self.metrics.find()
        self.metrics.load(self.stored["metrics"], self._trainer.rank_state.get("torchmetrics", {}))

    def send_to_host(self) -> None:
        """Start the copies that `sync` will need, so that the step's own wait for the device covers them."""
        self._lightning.logs.send_to_host()
        self.metrics.send_to_host()

    def sync(self) -> list[dict[str, Any]]:
        """Merge the ranks' metrics into the state, and return what each rank has logged."""
        sent, own = self.metrics.split()
        mine = {
            **self._lightning.logs.take(),
            "sent": sent,
            "own": list(own),
            "batches": len(self.micro_batches),
            "callbacks": [callback.digest() for callback in self._callbacks],
        }
        by_rank: list[dict[str, Any]] = self._job().context.peers.gather("logged", mine)
        for number, callback in enumerate(self._callbacks):
            callback.share([part["callbacks"][number] for part in by_rank], self._job().strategy)
        self.stored["metrics"] = self.metrics.pool([part["sent"] for part in by_rank])
        self._trainer.rank_state.pop("torchmetrics", None)
        if unpooled := [path for part in by_rank for path in part["own"]]:
            self._trainer.rank_state["torchmetrics"] = own
            self._warn_of(unpooled[0])
        self._open_step, self.micro_batches, self._lightning.logs.batch = None, [], None
        return by_rank

    def _warn_of(self, path: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._job().context.recorder.record(notice(describe_unpooled(path)))

    def sync_step(self) -> list[int]:
        """Sync after a step, and return how many micro-batches each rank had."""
        by_rank = self.sync()
        totals = merged(part["step"] for part in by_rank)
        self._record(values_of(totals, {}), totals, "step")
        self.stored["totals"] = merged([self.stored["totals"], *(part["epoch"] for part in by_rank)])
        return [part["batches"] for part in by_rank]

    def sync_hooks(self) -> None:
        self.metrics.find()
        totals = merged(part["epoch"] for part in self.sync())
        self._record(values_of(totals, self.metrics.by_path), totals, "epoch")

    def close_epoch(self, totals: Totals, hook: str) -> tuple[Totals, dict[str, float]]:
        """Call the hook, which can read the epoch's values and add to them. Then reset the Metrics that were logged."""
        lightning = self._lightning
        values = values_of(totals, self.metrics.by_path)
        lightning.metrics = values | forked_names(values, totals, "epoch")
        lightning.call(hook)
        self.metrics.find()
        added = merged(self._job().context.peers.gather(hook, lightning.logs.take()["epoch"]))
        totals, values = totals | added, values | values_of(added, self.metrics.by_path)
        lightning.metrics = values | forked_names(values, totals, "epoch")
        for path in {term["metric"] for term in totals.values() if "metric" in term}:
            self.metrics.by_path[path].reset()
        return totals, values

    def epoch_so_far(self, names: list[str]) -> dict[str, float]:
        """Those of these that training logs for its epoch. A validation comes first, and may monitor them."""
        every = self.stored["totals"]
        totals = {name: every[name] for name in sorted(every) if name in names or f"{name}_epoch" in names}
        values = values_of(totals, self.metrics.by_path)
        return {
            name: value
            for name, value in (values | forked_names(values, totals, "epoch")).items()
            if name in names
        }

    def close_training_epoch(self) -> None:
        self.reload_if_replaced()
        totals, values = self.close_epoch(self.stored["totals"], "on_train_epoch_end")
        self._record(values, totals, "epoch")
        self.stored["totals"], self._lightning.metrics = {}, {}
        self.sync()

    def _record(self, values: dict[str, float], totals: Totals, suffix: str) -> None:
        named = forked_names(values, totals, suffix)
        self._latest().update(values | named)
        for name, value in named.items():
            self._trainer.log(name, value)

    def await_monitors(self) -> None:
        """Put NaN in place of monitored metrics, which hardy looks for before the epoch's last hook can log them."""
        names = [config["monitor"] for config in self._lightning.schedulers if config["monitor"]]
        self.stored["awaited"] = [name for name in names if name not in self._latest()]
        self._latest().update(dict.fromkeys(self.stored["awaited"], math.nan))

    def require_monitors(self) -> None:
        latest = self._latest()
        for config in self._lightning.schedulers:
            if (name := config["monitor"]) in self.stored["awaited"] and math.isnan(latest.get(name, 0.0)):
                del latest[name]
                if config["strict"]:
                    raise Failed(
                        f"'{name}' is monitored, but has no value. The metrics are: {', '.join(latest)}."
                    )

    def _latest(self) -> dict[str, float]:
        return self._trainer._hardy_view().progress.metrics


def missing_batches(own: list[Any], counts: list[int], rank: int, device: torch.device) -> list[Any]:
    """The last micro-batches of the rank that had the most, as many as this rank had fewer. It is a collective."""
    sender, fewest = counts.index(max(counts)), min(counts)
    sent = [_moved(own[fewest:], torch.device("cpu")) if rank == sender else None]
    dist.broadcast_object_list(sent, sender)
    return list(_moved(sent[0], device)[len(own) - fewest :])


def _moved(value: Any, device: torch.device) -> Any:
    """A tensor that is in both the outputs and the batch stays one tensor."""
    moved: dict[int, torch.Tensor] = {}
    return map_batch(value, torch.is_tensor, lambda t: moved.setdefault(id(t), t.detach().to(device)))

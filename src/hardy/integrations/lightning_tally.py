"""Keeping a LightningModule's running totals in the run's state, so that they are undone and saved with it."""

import math
from collections.abc import Callable
from typing import Any

from hardy.errors import Failed
from hardy.integrations.lightning_logs import Totals, forked_names, merged, values_of
from hardy.integrations.lightning_metrics import MetricStates
from hardy.integrations.lightning_stand_in import Facts, call_hook
from hardy.loop.session import Session
from hardy.trainer import Trainer


class Tally:
    """Call `follow_state` before the module's code runs, and one of the `settle` methods on all ranks after."""

    def __init__(self, trainer: Trainer, facts: Facts, session: Callable[[], Session]) -> None:
        self._trainer, self._facts, self._session = trainer, facts, session
        self.metrics = MetricStates(facts.module, trainer.rank, trainer.world_size)
        self.kept: dict[str, Any] = {}
        """`trainer.state["lightning"]`, as last seen."""
        self.done: list[tuple[Any, Any, int]] = []
        """The outputs, batch and index of each micro-batch of the step in flight."""
        self._open_step: int | None = None
        self._has_warned = trainer.world_size == 1

    def begin(self) -> None:
        self.metrics.find()
        self._trainer.state["lightning"] = {"epoch_began": 0, "totals": {}, "metrics": {}, "awaited": []}

    def follow_state(self, in_step: bool = False) -> None:
        """An undo or a restore puts a new dict in the state, and a step without an update is never settled."""
        step = self._trainer.step if in_step else None
        if self._trainer.state["lightning"] is not self.kept or self._open_step not in (None, step):
            self.reload()
        self._open_step, self._facts.stage = step, "train"

    def reload(self) -> None:
        self.kept, self.done = self._trainer.state["lightning"], []
        self._facts.logbook.clear()
        self.metrics.find()
        self.metrics.load(self.kept["metrics"], self._trainer.rank_state.get("torchmetrics", {}))

    def send_to_host(self) -> None:
        """Inside a step, whose own wait for the device then covers what `settle` will need."""
        self._facts.logbook.send_to_host()
        self.metrics.send_to_host()

    def settle(self) -> list[dict[str, Any]]:
        """Returns what each rank has logged."""
        sent, own = self.metrics.split()
        mine = {**self._facts.logbook.take(), "sent": sent, "own": list(own), "batches": len(self.done)}
        by_rank: list[dict[str, Any]] = self._session().world.peers.gather("logged", mine)
        self.kept["metrics"] = self.metrics.pool([part["sent"] for part in by_rank])
        self._trainer.rank_state.pop("torchmetrics", None)
        if unpooled := [path for part in by_rank for path in part["own"]]:
            self._trainer.rank_state["torchmetrics"] = own
            self._warn_of(unpooled[0])
        self._open_step, self.done, self._facts.logbook.batch = None, [], None
        return by_rank

    def _warn_of(self, path: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._session().recorder.announce(
                "notice",
                f"The state of the metric '{path}' stays with each rank, so none can save alone. "
                "A crash goes back to the last checkpoint.",
            )

    def settle_step(self) -> list[int]:
        """Returns how many micro-batches each rank had."""
        by_rank = self.settle()
        totals = merged(part["step"] for part in by_rank)
        self._record(values_of(totals, {}), totals, "step")
        self.kept["totals"] = merged([self.kept["totals"], *(part["epoch"] for part in by_rank)])
        return [part["batches"] for part in by_rank]

    def settle_hooks(self) -> None:
        self.metrics.find()
        totals = merged(part["epoch"] for part in self.settle())
        self._record(values_of(totals, self.metrics.by_path), totals, "epoch")

    def close_epoch(self, totals: Totals, hook: str) -> tuple[Totals, dict[str, float]]:
        """The hook can read the epoch's values and add to them. Then the Metrics that were logged are reset."""
        facts = self._facts
        values = values_of(totals, self.metrics.by_path)
        facts.metrics = values | forked_names(values, totals, "epoch")
        call_hook(facts.module, hook)
        self.metrics.find()
        added = merged(self._session().world.peers.gather(hook, facts.logbook.take()["epoch"]))
        totals, values = totals | added, values | values_of(added, self.metrics.by_path)
        facts.metrics = values | forked_names(values, totals, "epoch")
        for path in {term["metric"] for term in totals.values() if "metric" in term}:
            self.metrics.by_path[path].reset()
        return totals, values

    def close_training_epoch(self) -> None:
        self.follow_state()
        totals, values = self.close_epoch(self.kept["totals"], "on_train_epoch_end")
        self._record(values, totals, "epoch")
        self.kept["totals"], self._facts.metrics = {}, {}
        self.settle()

    def _record(self, values: dict[str, float], totals: Totals, suffix: str) -> None:
        named = forked_names(values, totals, suffix)
        self._latest().update(values | named)
        for name, value in named.items():
            self._trainer.log(name, value)

    def await_monitors(self) -> None:
        """hardy looks for a scheduler's metric before the epoch's last hook has had its turn to log it."""
        names = [config["monitor"] for config in self._facts.schedulers if config["monitor"]]
        self.kept["awaited"] = [name for name in names if name not in self._latest()]
        self._latest().update(dict.fromkeys(self.kept["awaited"], math.nan))

    def require_monitors(self) -> None:
        latest = self._latest()
        for config in self._facts.schedulers:
            if (name := config["monitor"]) in self.kept["awaited"] and math.isnan(latest.get(name, 0.0)):
                del latest[name]
                if config["strict"]:
                    raise Failed(
                        f"'{name}' is monitored, but has no value. The metrics are: {', '.join(latest)}."
                    )

    def _latest(self) -> dict[str, float]:
        return self._trainer._view().progress.metrics

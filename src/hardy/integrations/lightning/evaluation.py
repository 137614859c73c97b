"""A LightningModule's hooks around a validation or a test, and what it logs in them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hardy.distributed.peers import Peers
from hardy.integrations.lightning.log_state import LogState
from hardy.integrations.lightning.logs import Totals, forked_names, merged
from hardy.integrations.lightning.trainer_proxy import LightningState


class EvaluationHooks:
    def __init__(
        self, stage: str, lightning: LightningState, log_state: LogState, transfer: Callable[[Any, int], Any]
    ) -> None:
        """`stage` is `validate` or `test`."""
        self._stage, self._word = stage, "validation" if stage == "validate" else stage
        self._lightning, self._log_state, self._transfer = lightning, log_state, transfer
        self._batches: dict[int, int] = {}
        self._totals: Totals = {}

    def begin(self) -> None:
        """Call the opening hooks. Unless the model is sharded, a rank learns of a validation with its first batch."""
        lightning = self._lightning
        if lightning.stage != self._stage:
            self._log_state.reload_if_replaced()
            lightning.stage, self._batches = self._stage, {}
            lightning.call(f"on_{self._word}_start")
            lightning.call(f"on_{self._word}_epoch_start")
            self._totals = lightning.logs.take()["epoch"]

    def step(self, batch: Any, loader_name: str | None) -> None:
        self.begin()
        call, logs, loader = self._lightning.call, self._lightning.logs, int(loader_name or 0)
        logs.loader = None if loader_name is None else loader
        index, before = self._batches.get(loader, 0), self._log_state.metrics.copy()
        several = () if loader_name is None else (loader,)
        try:
            logs.batch = batch = self._transfer(batch, loader)
            call(f"on_{self._word}_batch_start", batch, index, *several)
            outputs = call(f"{self._word}_step", batch, index, *several)
            call(f"on_{self._word}_batch_end", outputs, batch, index, *several)
            logged = logs.take()
        except Exception:  # The batch is tried again, and must count once.
            logs.clear()
            self._log_state.metrics.load({}, before)
            raise
        finally:
            logs.loader = logs.batch = None
        self._batches[loader] = index + 1
        self._totals = merged([self._totals, logged["step"] | logged["epoch"]])

    def end(self, metrics: dict[str, float], peers: Peers) -> None:
        """Add the module's values to `metrics`."""
        lightning = self._lightning
        with _evaluating(lightning.module):
            self.begin()
            totals = merged(peers.gather("validation totals", self._totals))
            totals, values = self._log_state.close_epoch(totals, f"on_{self._word}_epoch_end")
            metrics.update(values | forked_names(values, totals, "epoch"))
            lightning.call(f"on_{self._word}_end")
        self._log_state.sync()
        lightning.stage, lightning.metrics = "train", {}


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode

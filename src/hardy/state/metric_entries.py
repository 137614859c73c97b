"""A plain trainer's torchmetrics as state."""

from typing import Any

from hardy.distributed.context import RunContext
from hardy.rundir.events import notice
from hardy.state.attributes import Attributes
from hardy.state.entry import Encode, Entry, Placement, Targets, Undo
from hardy.state.metrics import MetricStates, NamedModules, States
from hardy.state.source import Sections, StateSource


class MetricsEntry(Entry):
    """The states that the ranks have pooled. The others are saved by `OwnMetricsEntry`."""

    sections = ("metrics",)
    undoes = (Undo.STEP,)

    def __init__(self, context: RunContext, attributes: Attributes, in_use: bool) -> None:
        super().__init__("metrics")
        self._context, self._attributes, self._in_use = context, attributes, in_use
        self.is_alone = context.peers.size == 1
        self.states = MetricStates(self._modules, context.peers.rank, context.peers.size)
        self.pooled: States = {}
        self.own: States | None = None
        """None unless some rank has a state that cannot be pooled."""
        self._pooled_at: object = None
        self._has_warned = self._is_loaded = False
        self.refresh()

    def _modules(self) -> NamedModules:
        modules = self._attributes.submodules() if self._in_use else ()
        return ((path, module) for path, module in modules if not self._attributes.is_excluded(path))

    def refresh(self) -> None:
        self.states.find()

    @property
    def is_stale(self) -> bool:
        """Whether the run has moved on since the ranks pooled, so that none of them can save for all."""
        is_shared = bool(self.states.by_path) and not self.is_alone
        return is_shared and self._pooled_at != self._context.progress.position

    def pool(self) -> None:
        """All ranks call this before the user's code runs and before a save, so a save changes no later sum."""
        if not self.is_stale:
            return
        sent, own = self.states.split()
        by_rank: list[Any] = self._context.peers.gather("metrics", [sent, list(own)])
        unpooled = [path for _, paths in by_rank for path in paths]
        self.pooled, self.own = self.states.pool([sent for sent, _ in by_rank]), own if unpooled else None
        self._pooled_at = self._context.progress.position
        if unpooled and not self._has_warned:
            self._has_warned = True
            self._context.recorder.record(notice(describe_unpooled(unpooled[0])))

    def backup(self, undo: Undo) -> States:
        return self.states.copy() if self.states.by_path else {}

    def revert(self, backup: States) -> None:
        self.states.load({}, backup)

    def encode(self, encode: Encode, backup: States | None) -> Sections:
        if not self.states.by_path:
            return {}
        if self.is_alone:
            return {
                "metrics": encode(
                    self.states.joined(self.states.copy() if backup is None else backup), "metrics"
                )
            }
        return {"metrics": encode(self.pooled, "metrics")}

    def select(self, saved: Sections, source: StateSource) -> tuple[Sections, Targets]:
        return {key: saved[key] for key in self.sections if key in saved}, {}

    def load(self, loaded: Sections, config_changed: bool) -> list[str]:
        self.pooled, self._is_loaded = loaded.get("metrics", {}), "metrics" in loaded
        return []

    def put_loaded(self) -> None:
        """Give the metrics what was loaded. It is repeated after `on_fit_start`, which may make or reset them."""
        self.refresh()
        if self._is_loaded:
            self.states.load(self.pooled, self.own or {})
        self._pooled_at = None


class OwnMetricsEntry(Entry):
    def __init__(self, metrics: MetricsEntry) -> None:
        super().__init__("own metrics", Placement.PER_RANK)
        self._metrics = metrics

    def is_empty(self) -> bool:
        return self._metrics.own is None or self._metrics.is_alone

    def encode(self, encode: Encode, backup: None) -> Sections:
        return {} if self.is_empty() else {"metrics": encode(self._metrics.own, "metrics")}

    def select(self, saved: Sections, source: StateSource) -> tuple[Sections, Targets]:
        return self._metrics.select(saved, source)

    def load(self, loaded: Sections, config_changed: bool) -> list[str]:
        self._metrics.own = loaded.get("metrics")
        self._metrics.put_loaded()
        return []


def describe_unpooled(path: str) -> str:
    return (
        f"The state of the metric '{path}' stays with each rank, so there is no rescue checkpoint. "
        "A crash goes back to the last checkpoint, or under 'hardy run' to the last snapshot."
    )

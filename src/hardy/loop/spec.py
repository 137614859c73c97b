"""The user's code, as the loop gets it from a trainer."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hardy.callbacks import Callback, Callbacks, Handlers
from hardy.data.batch import Layout, ValidationNeeds
from hardy.distributed.context import RunContext
from hardy.faults.classification import Classifier
from hardy.parallel.strategy import Strategy
from hardy.state.attributes import CALLBACKS
from hardy.step.view import TrainerView

if TYPE_CHECKING:
    from lightning.fabric import Fabric


@dataclass(frozen=True)
class TrainerSpec:
    trainer_class: type
    namespace: dict[str, Any]
    """The trainer's attributes."""
    view: TrainerView
    configure_model: Callable[[], Any]
    configure_optimizers: Callable[[], Any]
    configure_loggers: Callable[[], Any]
    train_dataloader: Callable[[], Any] | None
    val_dataloader: Callable[[], Any]
    training_step: Callable[[Any], Any]
    validation_step: Callable[[Any], Any]
    classify_error: Classifier
    hooks: Handlers
    """Those that the trainer overrides."""
    fabric: Callable[[], "Fabric"]
    shard_model: Callable[[Any], object]
    configure_callbacks: Callable[[], list[Callback]]
    bind_callback: Callable[[Callback], Handlers]
    predict_dataloader: Callable[[], Any]
    predict_step: Callable[[Any], Any]
    split: str = "val"
    """Or `test`, and then `val_dataloader`, `validation_step` and the hook after them are the test's."""
    adopt: Callable[[Mapping[str, Any]], Collection[str]] = lambda checkpoint: ()
    """Takes an integration's state from another tool's checkpoint, and returns the keys that it has used."""
    listeners: tuple[Handlers, ...] = ()
    """Called after the hooks of the trainer and its callbacks."""
    is_lightning: bool = False
    """Whether to act as Lightning does: step the schedulers before the epoch's last hook, and leave the modules' modes
    alone. The integration also saves the module's metrics itself."""
    is_manual: bool = False
    """Whether the step runs its own backward passes and updates, through `view.manual`."""
    validation_needs: ValidationNeeds = ValidationNeeds.NOTHING

    @cached_property
    def callbacks(self) -> Callbacks:
        """It exists once `build` has called `configure_callbacks`."""
        bound = map(self.bind_callback, self.namespace[CALLBACKS].values())
        return Callbacks(self.hooks, *bound, *self.listeners)


MakeSpec = Callable[[RunContext, Strategy, Layout | None], TrainerSpec]
"""Called once the job is joined. It also gets the data layout of the run's own checkpoint, if there is one."""

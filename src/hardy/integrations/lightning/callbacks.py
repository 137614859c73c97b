"""Sorting Lightning's callbacks: those that are called, become settings, are ignored, or are refused."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from hardy.callbacks import Callback
from hardy.config.flattening import flatten_settings
from hardy.config.loading import Config
from hardy.config.settings import Settings
from hardy.integrations.lightning.inspection import is_lightning, is_users, users_methods

_DISPLAYS = (
    "ProgressBar", "ModelSummary", "LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor",
    "GPUStatsMonitor",
)  # fmt: skip
_CALLED = ("Callback", "LambdaCallback", "WeightAveraging", "EMAWeightAveraging")
_UNNEEDED = {
    "OnExceptionCheckpoint": "hardy saves after an error by itself",
    "BasePredictionWriter": "predict() writes what predict_step returns",
}
_REFUSED = {
    "Timer": "set trainer.time_limit, which interrupts the run so that it can resume",
    "SpikeDetection": "set trainer.faults.spike_factor",
    "StochasticWeightAveraging": "it replaces the scheduler; use WeightAveraging or hardy.EMA",
    "GradientAccumulationScheduler": "a run keeps its global batch",
    "BaseFinetuning": "unfreeze layers and add them to the optimizer in on_train_epoch_start",
}
_UNSAFE = "it drives Lightning's own loop or rebuilds the model, which hardy could not undo or resume"


@dataclass
class SortedCallbacks:
    every: list[Any]
    called: list[Any] = field(default_factory=list)
    of_hardy: list[Callback] = field(default_factory=list)
    settings: dict[tuple[str, str], Any] = field(default_factory=dict)
    """By section and name."""
    notices: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def sort_callbacks(given: Any, of_module: Any, validates: bool) -> SortedCallbacks:
    """As in Lightning, a callback of the module replaces a given one of its class."""
    own = _listed(of_module)
    kept = [callback for callback in _listed(given) if not any(isinstance(c, type(callback)) for c in own)]
    found = SortedCallbacks([*kept, *own])
    for callback in found.every:
        _sort(callback, found, validates)
    return found


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, Iterable) else [given]


def _sort(callback: Any, found: SortedCallbacks, validates: bool) -> None:
    name = type(callback).__name__
    kinds = [base.__name__ for base in type(callback).__mro__ if not is_users(base)]
    if isinstance(callback, Callback):
        found.of_hardy.append(callback)
    elif not is_lightning(callback, "Callback"):
        found.problems.append(
            f"{getattr(callback, '__name__', name)}: a callback must be an instance of Callback"
        )
    elif any(kind in _DISPLAYS for kind in kinds):
        found.notices.append(
            f"{name} is ignored: hardy shows the progress, and logs the learning rate as 'lr'."
        )
    elif why := next(filter(None, map(_UNNEEDED.get, kinds)), None):
        found.notices.append(f"{name} is ignored: {why}.")
    elif "ModelCheckpoint" in kinds or "EarlyStopping" in kinds:
        if methods := users_methods(callback):
            found.problems.append(f"{name}.{methods[0]}(): hardy reads only this callback's arguments")
        else:
            (_map_checkpoint if "ModelCheckpoint" in kinds else _map_stopping)(callback, found, validates)
    elif kinds[0] in _CALLED:
        found.called.append(callback)
        if "WeightAveraging" in kinds:
            found.notices.append(
                f"WARNING: under {name}, a checkpoint's model has the trained weights until training ends, and those "
                "are what test('best') and 'hardy export' get. With hardy.EMA they can get the average."
            )
        if "on_exception" in users_methods(callback):
            found.notices.append(
                f"WARNING: {name}.on_exception() is never called. hardy handles errors itself."
            )
    else:
        found.problems.append(f"{name}: {next(filter(None, map(_REFUSED.get, kinds)), _UNSAFE)}")


def _map_checkpoint(callback: Any, found: SortedCallbacks, validates: bool) -> None:
    settings, unmet = dict[str, Any](), []
    count, steps, monitor = callback.save_top_k, callback._every_n_train_steps, callback.monitor
    if steps:
        settings["milestone_steps" if count == -1 else "every_steps"] = steps
    elif count == -1:
        unmet.append("save_top_k=-1 (set trainer.checkpoint.milestone_steps)")
    if interval := callback._train_time_interval:
        settings["every"] = interval.total_seconds()
    if monitor in ("step", "global_step", "epoch"):  # The usual way to keep the newest few.
        settings |= {"keep": count} if count > 0 else {}
    elif monitor and count:
        if not validates or found.settings.get(("checkpoint", "monitor"), monitor) != monitor:
            unmet.append(f"monitor='{monitor}' (one metric is monitored, after each validation)")
        else:
            settings |= {"monitor": monitor, "mode": callback.mode}
            unmet += [f"save_top_k={count} (the one best checkpoint is kept)"] * (count > 1)
    for name, value in settings.items():
        found.settings.setdefault(("checkpoint", name), value)
    found.notices.append(
        f"ModelCheckpoint stands for {', '.join(_spelled('checkpoint', settings)) or 'no setting'}. Checkpoints go to "
        "trainer.run_dir, and 'hardy export' writes the weights."
    )
    if unmet:
        found.notices.append(f"WARNING: of ModelCheckpoint, hardy ignores {' and '.join(unmet)}.")


def _map_stopping(callback: Any, found: SortedCallbacks, validates: bool) -> None:
    for name in ("stopping_threshold", "divergence_threshold"):
        if getattr(callback, name) is not None:
            found.problems.append(f"EarlyStopping({name}=...): hardy stops only when the patience runs out")
    if not validates:
        found.problems.append(
            "EarlyStopping: hardy counts validations, and there is no validation_step with a loader"
        )
    if ("early_stopping", "monitor") in found.settings:
        found.problems.append("a second EarlyStopping: hardy watches one metric")
    settings = {
        "monitor": callback.monitor,
        "mode": callback.mode,
        "patience": max(1, callback.patience),
        "min_delta": abs(float(callback.min_delta)),
    }
    found.settings |= {("early_stopping", name): value for name, value in settings.items()}
    found.notices.append(f"EarlyStopping stands for {', '.join(_spelled('early_stopping', settings))}.")


def _spelled(section: str, settings: dict[str, Any]) -> Iterator[str]:
    return (f"trainer.{section}.{name}={value}" for name, value in settings.items())


def with_settings(config: Config, mapped: dict[tuple[str, str], Any]) -> tuple[Config, list[str]]:
    """The config with what the callbacks stand for, and notices of where it has other values, which win."""
    settings, notices = config.settings, []
    for (section, name), value in mapped.items():
        own, default = getattr(config.settings, section), getattr(Settings(), section)
        # A callback's mode is about its own metric.
        key = "monitor" if name == "mode" and own.monitor not in (None, mapped[section, "monitor"]) else name
        if getattr(own, key) == getattr(default, key):
            changed = replace(getattr(settings, section), **{name: value})
            settings = replace(settings, **{section: changed})
        elif key == name and getattr(own, name) != value:
            notices.append(f"trainer.{section}.{name}={getattr(own, name)} overrides the callback's {value}.")
    before = flatten_settings(config.settings)
    flat = config.flat | {
        key: value for key, value in flatten_settings(settings).items() if value != before[key]
    }
    return replace(config, settings=settings, flat=flat), notices

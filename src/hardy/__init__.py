"""A fault-tolerant PyTorch training loop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hardy.callbacks import Callback
    from hardy.config.loading import load_config
    from hardy.ema import EMA
    from hardy.loop.result import Result
    from hardy.profiler import Profiler
    from hardy.trainer import Trainer

__all__ = ["EMA", "Callback", "Profiler", "Result", "Trainer", "load_config"]

_HOMES = {
    "Callback": "hardy.callbacks",
    "EMA": "hardy.ema",
    "Profiler": "hardy.profiler",
    "Result": "hardy.loop.result",
    "Trainer": "hardy.trainer",
    "load_config": "hardy.config.loading",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that commands which only read a run never load torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'hardy' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

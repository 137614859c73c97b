"""Reading what a LightningModule's `configure_optimizers` returned, with Lightning's defaults."""

from collections.abc import Mapping
from typing import Any

from hardy.errors import UsageError


def with_lightning_defaults(given: Any, is_manual: bool) -> tuple[list[Any], list[dict[str, Any]]]:
    """The optimizers, and their schedulers with the intervals spelled out."""
    entries, schedulers = list(given) if isinstance(given, list | tuple) else [given], []
    if len(entries) == 2 and isinstance(entries[0], list | tuple):
        entries, schedulers = list(entries[0]), entries[1]
        schedulers = list(schedulers) if isinstance(schedulers, list | tuple) else [schedulers]
    if len(entries) != 1 and not is_manual:
        raise UsageError(
            f"configure_optimizers() gave {len(entries)} optimizers. Automatic optimization takes exactly one."
        )
    entries = [entry if isinstance(entry, Mapping) else {"optimizer": entry} for entry in entries]
    schedulers += [entry["lr_scheduler"] for entry in entries if entry.get("lr_scheduler") is not None]
    monitor = entries[0].get("monitor") if entries else None
    defaults = {"interval": "epoch", "frequency": 1, "monitor": monitor, "strict": True}
    configs = [
        defaults | (dict(one) if isinstance(one, Mapping) else {"scheduler": one}) for one in schedulers
    ]
    if is_manual:  # The module steps them.
        configs = [config | {"monitor": None} for config in configs]
    return [entry.get("optimizer") for entry in entries], configs

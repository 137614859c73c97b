"""What the hooks between steps have done to the training data. No checkpoint holds that, only its names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

from hardy import compat
from hardy.data.dataset_state import refers_to_trainer, settings_of

_MOST_NAMES = 16


class Adjustments:
    def __init__(self, loader: DataLoader[Any] | None) -> None:
        self._loader = loader
        self._as_made = self._settings()
        self._changed: set[str] = set()

    def _settings(self) -> dict[str, list[str]]:
        if (loader := self._loader) is None:
            return {}
        sampler = settings_of(compat.index_sampler_of(loader), "sampler")
        found = settings_of(loader.dataset, "dataset") | settings_of(loader.collate_fn, "collate_fn")
        found |= {
            name: value
            for name, value in sampler.items()
            if not {"dataset", "data_source"} & {*name.split(".")}
        }
        return {
            name: value for name, value in found.items() if not name.endswith("epoch")
        }  # hardy sets that.

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = self._settings()
        yield
        self._changed |= _differences(before, self._settings())

    def in_force(self) -> list[str]:
        """The attributes that a hook has changed, and that still differ from how they were made."""
        return (
            sorted(self._changed & _differences(self._as_made, self._settings()))[:_MOST_NAMES]
            if self._changed
            else []
        )

    def lost(self, saved: list[str]) -> list[str]:
        """Those that were in force before a restart, and that no hook has set again."""
        self._changed.update(saved)
        return sorted({*saved} - _differences(self._as_made, self._settings())) if saved else []

    def can_repeat_earlier_batch(self) -> bool:
        """Whether nothing that a batch depends on can have moved on."""
        assert self._loader is not None
        changed = [
            name for name in _differences(self._as_made, self._settings()) if not name.startswith("sampler")
        ]
        return not changed and not refers_to_trainer([self._loader.dataset, self._loader.collate_fn])


def _differences(old: dict[str, list[str]], new: dict[str, list[str]]) -> set[str]:
    return {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}

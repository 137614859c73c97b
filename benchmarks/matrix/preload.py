"""Importing a framework once, as it would be in an environment that holds nothing else."""

import gc
import importlib
import importlib.metadata
import os
import sys
from collections.abc import Callable, Iterable

# The peers import these whenever they are installed, which costs seconds and is no fault of theirs.
_HIDDEN = ("transformers", "datasets", "matplotlib", "scipy", "pandas", "tensorboard", "kernels", "s3fs")


def preload(frameworks: Iterable[str]) -> dict[str, Callable[..., None]]:
    """Each framework's `train`. Call this before anything imports torch."""
    os.environ["OMP_NUM_THREADS"] = "1"
    _hide(_HIDDEN)
    importlib.import_module("torch._dynamo")  # Every optimizer imports it.
    trains = {name: importlib.import_module(f"matrix.{name}_job").train for name in frameworks}
    gc.freeze()
    return trains


def _hide(packages: tuple[str, ...]) -> None:
    sys.modules.update(dict.fromkeys(packages))
    find = importlib.metadata.Distribution.from_name

    def from_name(name: str) -> importlib.metadata.Distribution:
        if name in packages:
            raise importlib.metadata.PackageNotFoundError(name)
        return find(name)

    importlib.metadata.Distribution.from_name = staticmethod(from_name)

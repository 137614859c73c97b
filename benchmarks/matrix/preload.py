"""Importing a framework once, as it would be in an environment that holds nothing else."""

import gc
import importlib
import os
from collections.abc import Callable, Iterable

from peers.lean import hide_optional_libraries


def preload(frameworks: Iterable[str]) -> dict[str, Callable[..., None]]:
    """Each framework's `train`. Call this before anything imports torch."""
    os.environ["OMP_NUM_THREADS"] = "1"
    hide_optional_libraries()
    importlib.import_module("torch._dynamo")  # Every optimizer imports it.
    trains = {name: importlib.import_module(f"matrix.{name}_job").train for name in frameworks}
    gc.freeze()
    return trains

"""Asking the callbacks for other weights to evaluate with, and putting those in the model on all ranks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

from hardy.callbacks import Callbacks, Hook
from hardy.errors import StopTraining, UsageError
from hardy.parallel.strategy import Strategy
from hardy.state.registry import StateRegistry


@contextmanager
def using_evaluation_weights(
    callbacks: Callbacks, state: StateRegistry, strategy: Strategy
) -> Iterator[None]:
    weights: dict[str, Any] = {}
    for given in cast(list[Mapping[str, Any]], callbacks.call(Hook.EVALUATION_WEIGHTS)):
        if shared := weights.keys() & given.keys():
            problem = f"Two callbacks give evaluation weights for '{min(shared)}'."
            raise StopTraining(UsageError(f"{problem} Set validate=False on all EMAs but one."))
        weights |= given
    if not weights:
        yield
        return
    strategy.wait_for_ranks()  # One that is still in a hook may need this rank's shard as it is.
    with state.swapped.use(weights):
        yield
        strategy.wait_for_ranks()

"""The trainer's slow methods: measuring what they take, and calling them ahead of time in a standby."""

import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn

from hardy import compat, seeds
from hardy.distributed.placement import RankInfo
from hardy.launch.protocol import StartUpCost
from hardy.launch.standby.rank import Standby
from hardy.loop.build import as_model
from hardy.loop.spec import TrainerSpec
from hardy.state.attributes import Attributes

METHODS = ("configure_model", "train_dataloader", "val_dataloader")
"""In the order of their calls. What follows them needs the model on its device."""
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Prepared:
    result: Any
    torch_state: torch.Tensor
    numpy_state: Any
    python_state: Any

    def take(self) -> Any:
        """The method's result, with the generators left as the call had left them."""
        torch.set_rng_state(self.torch_state)
        np.random.set_state(self.numpy_state)
        random.setstate(self.python_state)
        return self.result


class StartUp:
    def __init__(self) -> None:
        self._prepared: dict[str, _Prepared] = {}
        self._seconds, self._memory = 0.0, 0

    def prepare(
        self,
        standby: Standby,
        methods: Mapping[str, Callable[[], Any]],
        namespace: dict[str, Any],
        seed: int,
        place: RankInfo,
    ) -> None:
        """Call the first few of `METHODS` as `build` would, with no GPU and no other rank."""
        collective = partial(standby.stop_at, "calls a collective")
        with compat.stand_in_group(place.rank, place.world_size, collective):
            for number, (name, method) in enumerate(list(methods.items())[: standby.methods]):
                with standby.calling(number, name), ExitStack() as stack:
                    if number:
                        stack.enter_context(_guarding_modules(Attributes(namespace, ()), standby))
                    seeds.seed_all(seeds.of_method(seed, method, name), _CPU)
                    result = method()
                    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
                    if not number:
                        result = namespace["model"] = as_model(result, namespace)
                    self._prepared[name] = _Prepared(result, *states)

    def wrap(self, spec: TrainerSpec) -> TrainerSpec:
        """The spec with its methods measured. The first call of one that was prepared gives that result."""
        given = {name: getattr(spec, name) for name in METHODS}
        return replace(spec, **{name: self._wrap(name, method) for name, method in given.items() if method})

    def cost(self, seconds_before_fit: float) -> StartUpCost:
        return StartUpCost(seconds_before_fit + self._seconds, self._memory)

    def _wrap(self, name: str, method: Callable[[], Any]) -> Any:
        calls = iter([True])

        @wraps(method)
        def call() -> Any:
            if not next(calls, False):  # For each epoch, if it gives a generator.
                return method()
            began = time.monotonic()
            result = self._prepared.pop(name).take() if name in self._prepared else method()
            self._seconds += time.monotonic() - began
            self._memory = max(self._memory, psutil.Process().memory_info().rss)
            return result

        call.__name__ = getattr(method, "__name__", name)  # It is seeded by that.
        return call


@contextmanager
def _guarding_modules(attributes: Attributes, standby: Standby) -> Iterator[None]:
    """Stop at any use of the model's tensors, which in a real rank would be on its device and in its precision."""

    def on_use(*_: Any, **__: Any) -> None:
        standby.stop_at("uses the model")

    def layout() -> set[tuple[str, int, bool]]:
        return {(name, id(module), module.training) for name, module in attributes.submodules()}

    before, model = layout(), attributes.namespace["model"]
    modules: list[nn.Module] = attributes.unique_submodules()
    tensors = {id(t): t for m in modules for t in (*m.parameters(False), *m.buffers(False))}.values()
    kinds = [type(tensor) for tensor in tensors]
    guarded = {
        kind: type(kind.__name__, (kind,), {"__torch_function__": classmethod(on_use)}) for kind in set(kinds)
    }
    for tensor, kind in zip(tensors, kinds, strict=True):
        tensor.__class__ = guarded[kind]
    yield
    for tensor, kind in zip(tensors, kinds, strict=True):
        tensor.__class__ = kind
    if attributes.namespace["model"] is not model or not before <= layout():
        standby.stop_at("changes the model")

"""Derived randomness: a seed is a pure function of where it is used, so there is no state to save."""

import random
from collections.abc import Callable

import numpy as np
import torch
from xxhash import xxh3_64_intdigest


def derive(*place: object) -> int:
    """A 64-bit key. Hashing, unlike `seed + index`, gives unrelated streams to neighbouring seeds."""
    return xxh3_64_intdigest(repr(place).encode())


def of_method(seed: int, method: object, name: str) -> int:
    """For one of the trainer's `configure_*` and `*_dataloader` methods."""
    # A decorator or a lambda may give the method another name. Released runs were seeded from that one.
    return derive(seed, getattr(method, "__name__", name))


def at(key: int, position: int) -> int:
    return xxh3_64_intdigest(position.to_bytes(8, "little"), key)


# torch.manual_seed visits every backend and costs hundreds of times as much.
seed_torch = torch.default_generator.manual_seed


def seed_numpy(key: int) -> None:
    # torch uses the low half of the key in the same kind of generator, and would draw the same numbers.
    np.random.seed(key >> 32)


def set_initial_seed(seed: int) -> None:
    """Have `torch.initial_seed()` return this. The numbers that torch draws next stay the same."""
    state = torch.default_generator.get_state()
    state.numpy()[:8].view(np.uint64)[0] = seed
    torch.default_generator.set_state(state)


def gpu_generator() -> torch.Generator | None:
    """That of this thread's GPU, if this process has started CUDA. A forked loader worker has not."""
    return torch.cuda.default_generators[torch.cuda.current_device()] if torch.cuda.is_initialized() else None


GLOBAL_GENERATORS: dict[str, tuple[Callable[[int], object], Callable[[], object]]] = {
    "torch": (seed_torch, lambda: torch.default_generator.get_state().numpy().tobytes()),
    "numpy": (seed_numpy, lambda: np.random.random()),
    "random": (random.seed, random.random),
}
"""How to seed each one, and how to read something that tells where it stands."""


def seed_all(key: int, device: torch.device | None = None) -> None:
    """Seed every generator. Without `device`, that includes any GPU in use, on which a dataset may draw."""
    seed_torch(key)
    seed_numpy(key)
    random.seed(key)
    if device is not None:
        seed_gpu(key, device)
    elif generator := gpu_generator():
        generator.manual_seed(key)


def seed_gpu(key: int, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(key)

"""Seeding each sample, but only the generators that the dataset draws from.

Seeding all of them costs more than many a sample. So a generator that has not been seen in use is only
watched, and if it moves, the batch is loaded again with it seeded. The samples are the same either way.
"""

from collections.abc import Callable
from typing import TypeVar

from hardy import seeds

T = TypeVar("T")
Seed = Callable[[int], object]

_SAMPLES_EXAMINED = 16


class SampleSeeds:
    def __init__(self) -> None:
        self._used: set[Seed] | None = None
        self._generators = dict(seeds.GLOBAL_GENERATORS.values())
        if gpu := seeds.gpu_generator():
            self._generators[gpu.manual_seed] = lambda: gpu.get_state().numpy().tobytes()
        self._watched = [(seed, look, (seed(0), look())[1]) for seed, look in self._generators.items()]
        """Those not seen in use, each with where it stands after `seed(0)`."""

    def load(self, load_batch: Callable[[Seed | None], T]) -> T:
        """Load a batch. `load_batch` must call what it is given with each sample's key, just before that sample."""
        if self._used is None:
            return self._load_first(load_batch)
        for seed, _, _ in self._watched:
            seed(0)
        batch = load_batch(self._seed_used if self._used else None)
        if moved := [seed for seed, look, untouched in self._watched if look() != untouched]:
            self._mark_used(self._used.union(moved))
            return self.load(load_batch)
        return batch

    def _mark_used(self, used: set[Seed]) -> None:
        self._used, self._watched = used, [entry for entry in self._watched if entry[0] not in used]

    def _seed_used(self, key: int) -> None:
        for seed in self._used or ():
            seed(key)

    def _load_first(self, load_batch: Callable[[Seed], T]) -> T:
        """Load with every generator seeded, and note which are used. So a batch is seldom loaded twice."""
        used: set[Seed] = set()
        keys: list[int] = []

        def note_last_sample() -> None:
            for seed, look in self._generators.items() if 0 < len(keys) <= _SAMPLES_EXAMINED else ():
                after = look()
                seed(keys[-1])
                if look() != after:
                    used.add(seed)

        def seed_all(key: int) -> None:
            note_last_sample()
            keys.append(key)
            seeds.seed_all(key)

        batch = load_batch(seed_all)
        note_last_sample()
        self._mark_used(used)
        return batch

"""From a seed to a combination: one row of each table, and some of the model's features."""

import random
import signal
from dataclasses import make_dataclass

from differential import data, model, optimization

DIMENSIONS = {
    "dataset": data.DATASETS,
    "loader": ["DataLoader", "DataLoader", *data.LOADERS],  # The usual one, half of the time.
    "sampler": data.SAMPLERS,
    "workers": data.WORKERS,
    "validation": data.VALIDATIONS,
    "optimizer": optimization.OPTIMIZERS,
    "scheduler": optimization.SCHEDULERS,
    "accumulation": optimization.ACCUMULATION,
    "clipping": optimization.CLIPPING,
    "precision": model.PRECISIONS,
    "ranks": [1, 2, 3],
    "epochs": [2, 3],
    "signal": [signal.SIGKILL, signal.SIGTERM],
    "place": [
        "forward",
        "backward",
        "sample",
        "validation",
        "before update",
        "after update",
        "epoch start",
        "validation end",
        "epoch end",
    ],
}
STOCK_LOADERS = ["DataLoader", "custom collate"]
RULES = [
    # If this dimension has one of these rows, then that later dimension must have one of those.
    ("dataset", data.STREAMS, "sampler", ["sequential", "drop_last"]),
    ("dataset", data.SHARDED, "sampler", data.SAMPLERS.keys() - {"DistributedSampler"}),
    ("dataset", ["grows in set_epoch"], "sampler", data.SAMPLERS.keys() - {"DistributedSampler"}),
    ("dataset", ["stream shuffled by worker.seed"], "workers", ["2", "2 persistent"]),
    ("dataset", ["stream shuffled by initial_seed"], "workers", ["2", "2 persistent"]),
    ("dataset", ["tensors"], "place", set(DIMENSIONS["place"]) - {"sample"}),
    ("loader", ["list of batches"], "place", set(DIMENSIONS["place"]) - {"sample"}),
    ("dataset", [*data.STREAMS, *data.SHARDED], "accumulation", ["1", "2", "3", "global batch of 18"]),
    ("loader", data.LOADERS.keys() - STOCK_LOADERS, "accumulation", ["1", "2", "3"]),
    ("sampler", ["uneven batch_sampler"], "accumulation", ["1", "2", "3"]),
]


FIRST_SHARDED_SEED = 1000
SHARDINGS = {"3 shards": (3, 3), "4 shards": (4, 4), "2 replicas of 2 shards": (4, 2)}
"""The ranks and the shard size."""
NOT_SHARDED = {
    ("optimizer", "ZeroRedundancyOptimizer"),
    ("features", "sparse embedding"),
    ("precision", "bf16-true"),  # On the CPU, torch rounds an element's update by its place in the tensor.
}


class Combination(make_dataclass("Rows", ["seed", *DIMENSIONS, "features", "shard_size"], frozen=True)):
    @property
    def global_batch(self):
        settings = optimization.ACCUMULATION[self.accumulation]
        micro_batches = self.ranks * settings.get("accumulate_grad_batches", 1)
        return settings.get("global_batch_size", micro_batches * data.BATCH_SIZE)

    @property
    def size(self):
        """The dataset's length: 2 to 4 global batches, of which the last is mostly short."""
        return random.Random(self.seed).randint(2 * self.global_batch + 2, 4 * self.global_batch)

    @property
    def is_split_by_hardy(self):
        """Whether hardy forms global batches from samples, rather than from the loader's own batches."""
        return (
            self.dataset in data.MAP_STYLE
            and self.loader in STOCK_LOADERS
            and self.sampler != "uneven batch_sampler"
        )

    @property
    def rows(self):
        """The rows that it puts to the test. Features need several ranks, and data a loader that hardy runs."""
        names = set(DIMENSIONS)
        if self.loader not in STOCK_LOADERS:
            names -= {"dataset", "sampler", "workers"}
        features = self.features if self.ranks > 1 else []
        return {(name, getattr(self, name)) for name in names} | {("features", name) for name in features}


ALL_ROWS = {
    (name, row) for name, table in (DIMENSIONS | {"features": model.FEATURES}).items() for row in table
}


def generate(seed):
    """Each choice has a generator of its own, so that a new dimension leaves the others as they were."""
    chosen, refused = {}, NOT_SHARDED if seed >= FIRST_SHARDED_SEED else ()
    for name, table in DIMENSIONS.items():
        limits = [allowed for first, rows, then, allowed in RULES if then == name and chosen[first] in rows]
        candidates = [row for row in table if all(row in allowed for allowed in limits)]
        candidates = [row for row in candidates if (name, row) not in refused]
        chosen[name] = random.Random(f"{seed} {name}").choice(candidates)
    features = [name for name in model.FEATURES if random.Random(f"{seed} {name}").random() < 0.3]
    features, shard_size = [name for name in features if ("features", name) not in refused], None
    if refused:
        chosen["ranks"], shard_size = random.Random(f"{seed} sharding").choice(list(SHARDINGS.values()))
    combination = Combination(seed, **chosen, features=features, shard_size=shard_size)
    if "BatchNorm without a length" in features and not _suits_flat_batch_norm(combination):
        features.remove("BatchNorm without a length")
    return combination


def _suits_flat_batch_norm(combination):
    """Only hardy's split may make a batch of one sample. One from the loader would fail in PyTorch too."""
    return (
        combination.is_split_by_hardy
        and combination.dataset not in ("grows in set_epoch", *data.SHARDED)
        and combination.sampler in ("sequential", "shuffle", "DistributedSampler")
        and combination.size % combination.global_batch != 1
        # The trainer could not tell the tries of a step that overflows apart.
        and not model.PRECISIONS[combination.precision].overflow_step
    )


def covering_seeds():
    """A few seeds that have every row between them."""
    rows, missing, seeds = {seed: generate(seed).rows for seed in range(500)}, set(ALL_ROWS), []
    while missing & set().union(*rows.values()):
        seeds.append(max(rows, key=lambda seed: len(rows[seed] & missing)))
        missing -= rows[seeds[-1]]
    return sorted(seeds)

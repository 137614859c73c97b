"""What each epoch holds when the real DataLoader is iterated. Nothing here imports hardy."""

from dataclasses import replace

from differential import data
from differential.model import PRECISIONS


def samples_in(combination, batches):
    """Each sample's id and target. The target shows whether it was collated, and cast, as it should be."""
    dtype = PRECISIONS[combination.precision].dtype
    return [
        pair
        for _, y, ids in map(data.unpack, batches)
        for pair in zip(ids.tolist(), y.to(dtype).tolist(), strict=True)
    ]


def real_epochs(combination):
    """The samples of each epoch, over all ranks."""
    # hardy replaces a stock loader's DistributedSampler, and does not pad. Any other loader keeps its own.
    keeps_sampler = combination.sampler == "DistributedSampler" and not combination.is_split_by_hardy
    shards, changes = combination.ranks if combination.dataset in data.SHARDED or keeps_sampler else 1, {}
    if combination.is_split_by_hardy:
        changes["batch_size"] = combination.global_batch // shards  # drop_last applies to the global batch.
    if hasattr(data.DATASETS[combination.dataset], "set_epoch"):
        changes["persistent_workers"] = False  # In PyTorch set_epoch does not reach them. In hardy it does.
    epochs = [[] for _ in range(combination.epochs)]
    for shard in range(shards):
        loader = data.train_loader(combination, data.Source(combination.size, shard, shards), **changes)
        for epoch, samples in enumerate(epochs):
            for part in (getattr(loader, "dataset", None), getattr(loader, "sampler", None)):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)
            samples += samples_in(combination, loader)
    return epochs


def candidates(combination):
    """Where chance decides which samples an epoch holds: all that each epoch can hold. Otherwise None."""
    if combination.sampler == "weighted":
        return real_epochs(replace(combination, sampler="SubsetRandomSampler"))  # Those of a weight above 0.
    if "drop_last" in combination.sampler and "shuffle" in combination.sampler + combination.dataset:
        return real_epochs(replace(combination, sampler="sequential"))
    return None

"""Warnings of settings that have no effect on this run."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from hardy.config.changes import FROZEN
from hardy.config.settings import Settings, ValidationSettings
from hardy.data.batch import Layout, Unit
from hardy.text import abbreviate


def unused_settings(settings: Settings, layout: Layout, names: set[str], validates: bool) -> Iterator[str]:
    """`names` are those of the trainer's state."""
    checkpoint, stopping = settings.checkpoint, settings.early_stopping
    cannot_split = layout.unit is Unit.STREAM_BATCHES or settings.faults.replace_dropped is True
    unused = {
        "validation has no effect without a val_dataloader()": settings.validation != ValidationSettings()
        and not validates,
        "checkpoint.mode has no effect without a monitor": checkpoint.mode != "min"
        and not checkpoint.monitor,
        "early_stopping.min_delta has no effect without a patience": stopping.min_delta
        and not stopping.patience,
        "early_stopping.monitor has no effect without a patience": stopping.monitor and not stopping.patience,
        "faults.split_on_oom has no effect on a stream or with replace_dropped": settings.faults.split_on_oom
        and cannot_split,
        "shard_size has no effect without trainer.strategy=fsdp": settings.shard_size
        and settings.strategy != "fsdp",
        "accumulate_grad_batches has no effect beside global_batch_size": (
            settings.accumulate_grad_batches > 1 and settings.global_batch_size
        ),
    }
    yield from (f"WARNING: trainer.{why}." for why, applies in unused.items() if applies)
    for name in checkpoint.exclude:
        if name != FROZEN and not any(f"{other}.".startswith(f"{name}.") for other in names):
            yield f"WARNING: '{name}' in trainer.checkpoint.exclude matches nothing. {_advise(name, sorted(names))}"


def _advise(pattern: str, names: list[str]) -> str:
    matches = [name for name in names if fnmatchcase(name, pattern)]
    if outermost := [name for name in matches if name.rpartition(".")[0] not in matches]:
        return f"It takes no patterns. List the names: {abbreviate(outermost)}."
    return f"The trainer has: {abbreviate([name for name in names if '.' not in name])}."

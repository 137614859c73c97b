"""Telling a loss that has jumped and stays high from one that is merely noisy."""

from hardy.progress import Progress

STAYS_FOR = 10
"""Steps that the loss must stay high."""
_SETTLING_UPDATES = 20
_SMOOTHING = 0.05


def track_loss(progress: Progress, loss: float, factor: float) -> None:
    """Update the loss's recent level, and note where a spike began. `loss` is of the step in progress."""
    level = loss if progress.loss_level is None else progress.loss_level
    if progress.updates > _SETTLING_UPDATES and loss - level > (factor - 1) * abs(level):
        if progress.spike_start is None:
            progress.spike_start = progress.step
    else:
        progress.spike_start = None
        progress.loss_level = level + _SMOOTHING * (loss - level)


def spiked_steps(progress: Progress) -> range | None:
    """The batches to blame, from the update before the first high loss, once the spike has lasted."""
    if progress.spike_start is None or progress.step - progress.spike_start < STAYS_FOR:
        return None
    return range(progress.spike_start - 1, progress.step)

"""Telling whether a large buffer has changed, so that a constant one is not copied and sent in every step."""

from contextlib import suppress

import torch

from hardy.state.page_watch import PageWatch

_LARGE_BYTES = {"cpu": 1 << 20, "cuda": 16 << 20}
_FIRST_PAUSE = 32


def is_large(buffer: torch.Tensor) -> bool:
    """Whether checking it for changes costs less than copying or sending it."""
    least = _LARGE_BYTES.get(buffer.device.type)
    return least is not None and _is_plain(buffer) and buffer.nbytes >= least


def _is_plain(buffer: torch.Tensor) -> bool:
    is_dense = buffer.layout is torch.strided and not buffer.is_nested
    return type(buffer) is torch.Tensor and is_dense and not buffer.is_quantized


def differs(buffer: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
    """Whether any bit differs, as a tensor on their device. By value, 0.0 would equal -0.0 and NaN not itself."""
    try:
        one, other = (_as_integers(tensor.detach(), copy) for tensor in (buffer, copy))
        return (one != other).any()
    except RuntimeError:  # It has gaps or another layout, or memory is short. It may have changed.
        return copy.new_ones((), dtype=torch.bool)


def _as_integers(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A flat view, in the order of `like` in memory. Wide integers keep the comparison's result small."""
    flat = tensor.permute(sorted(range(like.dim()), key=like.stride, reverse=True)).view(-1)
    return flat.view(torch.uint8 if flat.nbytes % 8 else torch.int64)


class WriteTracker:
    """Knows whether a CPU buffer has been written since `restart`. When in doubt, it says so."""

    def __init__(self) -> None:
        self._watch: PageWatch | None = None
        self._checks = 0
        """Since the last watch began."""
        self._pause, self._calls_to_skip = 0, 0

    def is_unchanged(self, buffer: torch.Tensor) -> bool:
        self._checks += 1
        return self._watch is not None and _is_plain(buffer) and self._watch.is_unchanged(buffer)

    def restart(self, buffer: torch.Tensor) -> None:
        """Count from now on. Call it whenever the buffer may have changed and has been dealt with.

        A watched page costs a fault when it is written. So after a write the buffer goes unwatched for 32 calls,
        and for twice as many as last time if the watch did not even last that long.
        """
        if self._watch is not None:
            self._watch = None
            self._pause_watching()
        elif self._calls_to_skip:
            self._calls_to_skip -= 1
        else:
            self._checks = 0
            with suppress(OSError):
                self._watch = PageWatch(buffer) if buffer.is_cpu and _is_plain(buffer) else None
            if self._watch is None:
                self._pause_watching()

    def _pause_watching(self) -> None:
        self._pause = self._calls_to_skip = 2 * self._pause if self._checks < self._pause else _FIRST_PAUSE

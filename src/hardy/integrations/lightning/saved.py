"""What a LightningModule adds to a run's config and to its checkpoints."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from hardy.config import digests
from hardy.credentials import DIGEST_PREFIX, HIDDEN, is_credential
from hardy.text import redact


def hyperparameters(owners: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Plain `hparams` as config keys. Those that came from the config are there already."""
    given = [(key.rpartition(".")[2], value) for key, value in config.items()]
    flat = {}
    for prefix, owner in owners.items():
        for key, value in _leaves(prefix, getattr(owner, "hparams", {})):
            is_hidden = is_credential(key, value)
            stored = HIDDEN if is_hidden else redact(value) if isinstance(value, str) else value
            digest = digests.digest_of_guess(key.removeprefix(f"{prefix}."), stored, value)
            if (is_hidden and not digest) or (key.rpartition(".")[2], digest or stored) in given:
                continue
            flat[key] = stored
            if digest:
                flat[DIGEST_PREFIX + key] = digest
    return flat


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}", item)
    elif isinstance(value, str) or _is_number(value):
        yield key, value
    elif value is None and is_credential(key, ""):
        yield key, None  # If it were missing, a later value would pass for one that a released run left out.
    elif isinstance(value, Sequence) and all(map(_is_number, value)):
        yield key, list(value)


def _is_number(value: Any) -> bool:
    return type(value) in (bool, int, float) and value == value  # A NaN would never match on resume.


class CheckpointHooks(nn.Module):
    """Keeps what `on_save_checkpoint` adds. As a module it is asked at saves only, not before every step."""

    def __init__(self, module: Any, callbacks: list[Any]) -> None:
        super().__init__()
        self._held = [module]  # In a list, or its weights would be saved here too.
        self._callbacks = callbacks
        self.is_ready = False
        """Whether `on_fit_start` has run. A load asks for the state too, and the hooks may need what that creates."""

    def _checkpoint(self) -> dict[str, Any]:
        module = self._held[0]
        return {
            "epoch": module.current_epoch,
            "global_step": module.global_step,
            "state_dict": module.state_dict(),
        }

    def get_extra_state(self) -> dict[str, Any]:
        if not self.is_ready:
            return {}
        module, checkpoint = self._held[0], self._checkpoint()
        weights = dict(checkpoint["state_dict"])
        for callback in self._callbacks:
            callback.on_save_checkpoint(module.trainer, module, checkpoint)
        module.on_save_checkpoint(checkpoint)
        # A callback may keep its moving average there, and look for it when it is loaded.
        replaced = {
            name: t for name, t in checkpoint.pop("state_dict", {}).items() if t is not weights.get(name)
        }
        return checkpoint | ({"state_dict": replaced} if replaced and self._callbacks else {})

    def set_extra_state(self, state: Any) -> None:
        checkpoint = self._checkpoint()
        self.load(checkpoint | state | {"state_dict": checkpoint["state_dict"] | state.get("state_dict", {})})

    def load(self, checkpoint: dict[str, Any]) -> None:
        module = self._held[0]
        module.on_load_checkpoint(checkpoint)
        for callback in self._callbacks:
            callback.on_load_checkpoint(module.trainer, module, checkpoint)

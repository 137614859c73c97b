"""Which differences in the config a run may resume with."""

import json
import shlex
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from hardy.config.flattening import flatten_settings
from hardy.config.settings import Settings
from hardy.credentials import DIGEST_PREFIX, HIDDEN, hide_signing_terms
from hardy.errors import UsageError

OPERATIONAL = (
    "trainer.run_dir",
    "trainer.allow_changes",
    "trainer.accelerator",
    "trainer.strategy",
    "trainer.shard_size",
    "trainer.find_unused_parameters",
    "trainer.time_limit",
    "trainer.checkpoint.every",
    "trainer.checkpoint.every_steps",
    "trainer.checkpoint.keep",
    "trainer.checkpoint.milestone_steps",
    "trainer.faults.retries",
    "trainer.faults.sample_timeout",
    "trainer.faults.step_timeout",
    "trainer.faults.stall_timeout",
    "trainer.faults.outage_timeout",
    "trainer.faults.max_skipped_fraction",
    "trainer.faults.split_on_oom",
    "trainer.faults.spike_factor",
)
LOADER_OPTIONS = ("num_workers", "prefetch_factor", "pin_memory", "persistent_workers")
RUN_LENGTHS = ("trainer.max_steps", "trainer.max_epochs", "trainer.early_stopping.patience")
STARTING_POINTS = ("trainer.init_from", "trainer.resume_from")
ONLY_AT_THE_START = "It applies only to a run without checkpoints, so use it with a new trainer.run_dir."
FROZEN = "frozen"
"""In `checkpoint.exclude`, it stands for the frozen parameters. That changes no result, so it may come and go."""
OTHER_BASE = "frozen_weights"
"""In `allow_changes`, it accepts other values for them."""
_HPARAMS = ("hparams.", "datamodule.hparams.")
_MOST_SHOWN = 20


def is_operational(key: str) -> bool:
    return key in OPERATIONAL or key.rpartition(".")[2] in LOADER_OPTIONS


def check_changes(
    old_flat: Mapping[str, Any], new_flat: Mapping[str, Any], settings: Settings
) -> dict[str, tuple[Any, Any]]:
    """The allowed differences that can affect training, as (old, new). A missing key counts as None."""
    defaults = flatten_settings(Settings())
    # Another release of hardy may have had fewer settings, or more.
    old = defaults | {
        key: old_flat[key]
        for key in old_flat
        if key in defaults or not _is_setting(key) or key.startswith(DIGEST_PREFIX)
    }
    new = defaults | dict(new_flat)
    pairs = {key: (old.get(key), new.get(key)) for key in sorted(old.keys() | new.keys())}
    changes = {key: pair for key, pair in pairs.items() if differs(key, old, new) and _matters(key, *pair)}
    refused = {
        key: pair
        for key, pair in changes.items()
        if not _is_longer(key, *pair) and not any(_covers(name, key) for name in settings.allow_changes)
    }
    if refused:
        raise UsageError(_refusal(refused, settings))
    return changes


def differs(key: str, old_flat: Mapping[str, Any], new_flat: Mapping[str, Any]) -> bool:
    """Whether a key has changed. Nothing is known of a value that is hidden and has no digest."""
    if key.startswith(DIGEST_PREFIX):
        return False
    old, new = old_flat.get(key), new_flat.get(key)
    old_digest, new_digest = old_flat.get(DIGEST_PREFIX + key), new_flat.get(DIGEST_PREFIX + key)
    if old_digest and new_digest:
        return bool(old_digest != new_digest)
    if key.startswith(_HPARAMS) and key not in old_flat and new == HIDDEN:
        return False  # Released runs left hidden hparams out.
    is_unknown = (old == HIDDEN and not old_digest) or (new == HIDDEN and not new_digest)
    return not is_unknown and hide_signing_terms(old) != hide_signing_terms(new)


def _is_setting(key: str) -> bool:
    return key.startswith("trainer.")


def _matters(key: str, old: Any, new: Any) -> bool:
    if key == "trainer.checkpoint.exclude" and {*(old or ())} ^ {*(new or ())} == {FROZEN}:
        return False
    return not is_operational(key) and not (key in STARTING_POINTS and new is None)


def _is_longer(key: str, old: Any, new: Any) -> bool:
    return key in RUN_LENGTHS and (new is None or (old is not None and new > old))


def _covers(allowed: str, key: str) -> bool:
    return any(
        fnmatchcase(key, form.format(allowed)) for form in ("{}", "{}.*", "trainer.{}", "trainer.{}.*")
    )


def _refusal(refused: Mapping[str, tuple[Any, Any]], settings: Settings) -> str:
    lines = [f"    {key}: {_show_change(*pair)}" for key, pair in refused.items()]
    if len(lines) > _MOST_SHOWN:
        lines[_MOST_SHOWN:] = [f"    and {len(lines) - _MOST_SHOWN} more"]
    if starts := [key for key in refused if key in STARTING_POINTS]:
        return f"{starts[0]} has changed. {ONLY_AT_THE_START} Leave it out to resume {settings.run_dir}."
    allow = shlex.quote(f"trainer.allow_changes=[{','.join([*settings.allow_changes, *refused])}]")
    return "\n".join(
        [
            f"The config differs from the one that the run in {settings.run_dir} was saved with:",
            *lines,
            "  To start a new run, give it another folder: trainer.run_dir=NEW_FOLDER",
            f"  To resume this run with the new values, add: {allow}",
        ]
    )


def _show_change(old: Any, new: Any) -> str:
    if old == new:
        return "changed (not shown, in case it is a secret)"
    if isinstance(old, list) and isinstance(new, list) and max(len(old), len(new)) > _MOST_SHOWN:
        pairs = enumerate(zip(old, new, strict=False))
        changed = (f"item {index}: {_show_change(*pair)}" for index, pair in pairs if pair[0] != pair[1])
        return f"{len(old)} items -> {len(new)} items; {next(changed, 'the same as far as both go')}"
    return f"{_show(old)} -> {_show(new)}"


def _show(value: Any) -> str:
    if isinstance(value, list) and len(value) > _MOST_SHOWN:
        return f"{len(value)} items"
    return "(not set)" if value is None else json.dumps(value, ensure_ascii=False)

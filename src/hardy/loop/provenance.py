"""What a run's results depend on beside its config and data: the environment and the user's source files."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from xxhash import xxh3_64_hexdigest

from hardy.checkpoint.manifest import Manifest
from hardy.data.batch import Layout
from hardy.distributed.context import RunContext
from hardy.loop.limits import is_complete
from hardy.loop.resume_plan import saved_layout
from hardy.records import from_json
from hardy.rundir.events import notice
from hardy.system import is_users_file
from hardy.text import abbreviate

_SHARDS = "number of shards"


@dataclass(frozen=True)
class Provenance:
    """It is stored in every manifest. A checkpoint of the first release has an empty one."""

    environment: dict[str, str] = field(default_factory=dict)
    sources: dict[str, tuple[str, str]] = field(default_factory=dict)
    """By module: its file's name and hash."""

    @staticmethod
    def of_this_job(context: RunContext, shards: int) -> "Provenance":
        device, peers = context.device, context.peers
        kind = (
            torch.cuda.get_device_name(device)
            if device.type == "cuda"
            else f"CPU ({torch.backends.cpu.get_cpu_capability()})"
        )
        own = {
            "device": kind,
            "number of threads": str(torch.get_num_threads()),
            "torch version": torch.__version__,
            _SHARDS: str(shards),
        }
        by_rank = peers.gather("environment", own)
        environment = {name: " and ".join(sorted({theirs[name] for theirs in by_rank})) for name in own}
        return Provenance(environment, peers.run_on_rank_zero("sources", _hash_sources))


def _hash_sources() -> dict[str, tuple[str, str]]:
    """Hash the modules that are not installed libraries. Line endings do not count."""
    found, libraries = {}, {"__mp_main__"}
    for name in sorted(sys.modules):  # A package comes before its modules.
        if name.partition(".")[0] in libraries:  # Looking into thousands of modules would slow each restart.
            continue
        if not isinstance(file := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"), str):
            continue
        if not is_users_file(file):
            libraries.add(name)
        elif file.endswith(".py"):
            shown = os.sep.join(Path(file).parts[-1 - name.count(".") - file.endswith("__init__.py") :])
            with suppress(OSError):
                found[name] = shown, xxh3_64_hexdigest(b"\n".join(Path(file).read_bytes().splitlines()))
    return found


def report_changes(saved: Manifest, now: Provenance, layout: Layout, context: RunContext) -> None:
    """Say what differs from the job that saved the checkpoint which has been loaded."""
    before = from_json(Provenance, saved.about.get("provenance", {}))
    is_finished = is_complete(context.progress, context.settings)
    _report_edits(before, now, context, is_finished=is_finished)
    if not is_finished:
        _report_environment(before, now, saved_layout(saved), layout, context)


def _report_edits(old: Provenance, new: Provenance, context: RunContext, *, is_finished: bool) -> None:
    edited = [
        file
        for name, (file, text) in new.sources.items()
        if name in old.sources and old.sources[name][1] != text
    ]
    if not edited:
        return
    progress = context.progress
    progress.edited_files = progress.edited_files | dict.fromkeys(edited, progress.step)
    effect = f"The new code runs from step {progress.step} on."
    if is_finished:
        effect = "The run is finished, so the new code trains nothing. To start a new run, set another trainer.run_dir."
    verb = "has" if len(edited) == 1 else "have"
    context.recorder.record(
        notice(f"WARNING: {abbreviate(edited)} {verb} changed since this run was saved. {effect}")
    )


def _report_environment(
    old: Provenance, new: Provenance, old_layout: Layout | None, new_layout: Layout, context: RunContext
) -> None:
    """Mark the run as inexact if its sums will be made in another way from here on."""
    before = _of_layout(old_layout) | {_SHARDS: "1"} | old.environment
    now = _of_layout(new_layout) | new.environment
    changes = [
        f"the {name} changed from {value} to {now[name]}"
        for name, value in before.items()
        if value != now.get(name, value)
    ]
    if not changes:
        return
    context.progress.mark_inexact(reason := ", and ".join(changes))
    effect = "The results differ by rounding."
    if _of_layout(old_layout or new_layout) != _of_layout(new_layout):
        effect = (
            "Each rank now runs other micro-batches. That changes more than rounding wherever the code uses the "
            "world size, draws random numbers, or keeps a statistic for each micro-batch, as BatchNorm does."
        )
    context.recorder.record(
        notice(f"WARNING: from step {context.progress.step} on, the run is not exact: {reason}. {effect}")
    )


def _of_layout(layout: Layout | None) -> dict[str, object]:
    if layout is None:
        return {}
    return {
        "world size": layout.world_size,
        "accumulation": layout.accumulation,
        "batch size": layout.batch_size,
    }

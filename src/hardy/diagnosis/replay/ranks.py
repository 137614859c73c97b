"""Replaying each rank in turn, each in a process that believes the others to be there."""

import math
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from hardy import compat
from hardy.config.changes import RUN_LENGTHS, differs, is_operational
from hardy.diagnosis.replay.batch_diagnosis import BatchDiagnosis, Report
from hardy.diagnosis.replay.context import ReplayContext
from hardy.diagnosis.replay.isolation import Prober, isolated
from hardy.diagnosis.replay.target import Target
from hardy.diagnosis.sandbox import OWN_ENTRIES, Sandbox
from hardy.diagnosis.script import run_script, substitute
from hardy.errors import StopTraining, UsageError
from hardy.launch import protocol
from hardy.launch.flags import Program
from hardy.rundir.json_files import read_json
from hardy.rundir.status import read_status
from hardy.rundir.storage import Folder
from hardy.text import abbreviate
from hardy.trainer import Trainer

_MOST_COPIED_BYTES, _BYTES_PER_FILE = 256 << 20, 16 << 10


@dataclass(frozen=True)
class Replay:
    target: Target
    program: Program
    is_recorded: bool
    """Whether the program is the one in the run's status."""
    ranks: list[int]
    checkpoint: str | None
    timeout: float | None
    debugs: bool
    show: Callable[[str], None]

    def run(self) -> list[Report]:
        """Replay the ranks. With `debugs`, stop after the first that was debugged."""
        reports = []
        compat.import_compiler()  # Once, and not in every fork.
        with tempfile.TemporaryDirectory(prefix="hardy-replay-", ignore_cleanup_errors=True) as scratch:
            sandbox = Sandbox(Path(scratch), partial(_copy_script_files, self.target.run))
            for rank in self.ranks:
                report, has_debugged = isolated(partial(self._as_rank, rank, sandbox))
                reports.append(report)
                if has_debugged:
                    break
        return reports

    def _as_rank(self, rank: int, sandbox: Sandbox, prober: Prober) -> NoReturn:
        def join_nobody(*_: Any, **__: Any) -> None:
            if not dist.is_initialized():
                compat.join_fake_group(rank, self.target.ranks)

        def examine(trainer: Trainer) -> NoReturn:
            join_nobody()
            remarks = self._compare_configs(trainer, sandbox)
            try:
                replay = ReplayContext(trainer, self.target, self.checkpoint, self.timeout)
            except StopTraining as stop:
                raise stop.error from None
            if rank == self.ranks[0]:
                prober.once(lambda: self.show("\n".join([*remarks, replay.about_weights, ""])))
            diagnosis = BatchDiagnosis(replay, prober, self.show)
            report = diagnosis.run()
            has_debugged = self.debugs and diagnosis.debug(even_if_working=rank == self.ranks[-1])
            replay.batch_source.close()
            prober.finish((report, has_debugged))

        place = {"RANK": rank, "WORLD_SIZE": self.target.ranks, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        os.environ.update({k: str(v) for k, v in place.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        os.environ.pop(protocol.VARIABLE, None)
        substitute(dist, "init_process_group", join_nobody)
        recorded = status.metrics if (status := read_status(self.target.run)) else {}
        # A validation before fit() would wait for the other ranks.
        substitute(Trainer, "validate", lambda *_, **__: defaultdict(lambda: math.nan, recorded))
        sandbox.protect(str(self.target.run))
        run_script(self.program, sandbox, examine, lambda _: {})

    def _compare_configs(self, trainer: Trainer, sandbox: Sandbox) -> list[str]:
        then = read_json(self.target.run, "config.json")
        now = {
            k: sandbox.original(v) if isinstance(v, str) else v
            for k, v in trainer._hardy_config().flat.items()
        }
        changes = [
            f"{key} has changed"
            if then[key] == now.get(key)
            else f"{key} was {then[key]} and is {now.get(key)}"
            for key in then
            if differs(key, then, now)
            and not (is_operational(key) or key in RUN_LENGTHS)
            and (then[key] == now.get(key) or not _is_same_path(then[key], now.get(key)))
        ]
        folder = sandbox.original(trainer.run_dir)
        is_this_run = any(
            _is_same_path(folder, name) for name in (str(self.target.run), then.get("trainer.run_dir"))
        )
        if changes and self.is_recorded and not is_this_run:
            raise UsageError(
                f"The script's first fit() is for another run, {folder}: {abbreviate(changes, 4)}. "
                "After --, give the script with arguments that select this run alone."
            )
        return [
            f"WARNING: the config is not the run's, so the batch may not be: {abbreviate(changes, 4)}."
        ] * bool(changes)


def _is_same_path(one: object, other: object) -> bool:
    return (
        isinstance(one, str) and isinstance(other, str) and os.path.realpath(one) == os.path.realpath(other)
    )


def _copy_script_files(run: Folder, scratch: Path) -> None:
    """Copy what the script has left in `self.run_dir`, since it may read that. What is too large to copy is linked."""
    room = _MOST_COPIED_BYTES
    for name in run.names() if run.is_local else ():
        source = Path(run.path, name)
        if name in OWN_ENTRIES or name.startswith(".status.json"):
            continue
        if source.is_symlink() or scratch.is_relative_to(source) or (size := _size(source, room)) > room:
            (scratch / name).symlink_to(source)
            continue
        room -= size
        if source.is_dir():
            shutil.copytree(source, scratch / name, symlinks=True)
        elif source.is_file():
            shutil.copy(source, scratch / name)


def _size(path: Path, enough: int) -> int:
    total = path.lstat().st_size
    for inner in path.rglob("*"):
        if (total := total + _BYTES_PER_FILE + inner.lstat().st_size) > enough:
            break
    return total

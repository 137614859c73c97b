"""Loading the newest checkpoint that every rank can read."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hardy.checkpoint.catalog import Catalog, Name
from hardy.checkpoint.manifest import Damaged, Manifest
from hardy.checkpoint.reader import Checkpoint
from hardy.checkpoint.retrying import persist
from hardy.checkpoint.weights import initialise, read_weights
from hardy.config.changes import ONLY_AT_THE_START, STARTING_POINTS, check_changes
from hardy.errors import Failed, UsageError
from hardy.loop.assembly import Machine
from hardy.loop.briefing import all_damaged, saved_layout, storage_ending
from hardy.loop.session import Session
from hardy.process.peers import Halt
from hardy.storage import Folder
from hardy.text import some


class Restorer:
    def __init__(self, machine: Machine, session: Session) -> None:
        self._machine, self._session = machine, session
        self._peers, self._recorder, self._progress = session.world.peers, session.recorder, session.progress

    def from_weights(self, location: str) -> None:
        model = self._machine.attributes.namespace["model"]

        def load() -> str:
            try:
                return initialise(model, self._persist(lambda: read_weights(location), location), location)
            except OSError as error:
                raise storage_ending(error, f"trainer.init_from={location} cannot be read") from None

        self._recorder.announce("notice", self._peers.agree("init_from", load))

    def from_first_good(self, root: Folder, names: Sequence[str], *, is_own: bool) -> str:
        """Returns the name of the one that was loaded."""
        session, damage = self._session, {}
        session.activity.enter("start")
        with session.gate:
            for name in names:
                read = self._peers.agree("read", lambda name=name: self._read(root / name, is_own))  # type: ignore[misc]
                why = self._peers.reduce(
                    "damage", read if isinstance(read, str) else None, lambda a, b: a or b
                )
                if why is None and not isinstance(read, str):
                    self._apply(*read, is_own)
                    break
                damage[name] = str(why)
            else:
                raise Halt(all_damaged(root, damage) if is_own else _named_damaged(root, damage))
        self._machine.tools.undo.refresh()
        for bad, why in damage.items():
            message = f"{bad} is damaged: {why}. Using {name} instead."
            self._recorder.announce("checkpoint_damaged", message, name=bad, cause=why)
            if is_own and self._peers.rank == 0 and (parsed := Name.parse(bad)):
                with suppress(OSError):
                    Catalog(session.run).set_aside(parsed, why)
        return name

    def _persist(self, action: Any, what: object) -> Any:
        return persist(action, self._session.settings.faults.outage_timeout, f"read {what}")

    def _read(self, folder: Folder, is_own: bool) -> tuple[Manifest, dict[str, Any]] | str:
        """The state, or what is wrong with it."""

        def read() -> tuple[Manifest, dict[str, Any]]:
            checkpoint = Checkpoint(folder)
            self._check_data(checkpoint.manifest, is_own)
            return checkpoint.manifest, self._machine.state.read(checkpoint)

        for _ in range(2):  # A bit may also flip on the way here.
            try:
                return self._persist(read, folder)  # type: ignore[no-any-return]
            except Damaged as error:
                why = str(error)
            except OSError as error:
                raise storage_ending(error, f"{folder} cannot be read") from None
        return why

    def _check_data(self, manifest: Manifest, is_own: bool) -> None:
        old, feed = saved_layout(manifest), self._machine.feed
        if old is None or feed is None or not is_own or self._peers.rank:
            return
        is_allowed = "dataset_size" in self._session.settings.allow_changes or self._is_resharded(manifest)
        if old.dataset_size != feed.layout.dataset_size and not is_allowed:
            raise UsageError(
                f"The training dataset has {feed.layout.dataset_size} samples, and had {old.dataset_size} when "
                "this run was saved. Use another trainer.run_dir, or add dataset_size to trainer.allow_changes."
            )

    def _is_resharded(self, manifest: Manifest) -> bool:
        old, feed = saved_layout(manifest), self._machine.feed
        if old is None or feed is None:
            return False
        return (old.sharded or feed.layout.sharded) and old.world_size != feed.layout.world_size

    def _apply(self, manifest: Manifest, loaded: dict[str, Any], is_own: bool) -> None:
        session, feed, progress = self._session, self._machine.feed, self._progress
        before = manifest.about.get("config", {})
        every_key = tuple(before.keys() | session.config.flat.keys())
        changes = check_changes(
            before, session.config.flat, replace(session.settings, allow_changes=every_key)
        )
        unused = [key for key in STARTING_POINTS if changes.pop(key, None) and is_own]
        for remark in self._machine.state.apply(loaded, bool(changes)):
            self._recorder.announce("notice", remark)
        for key in unused:
            message = f"WARNING: {key} has changed, and is ignored. {ONLY_AT_THE_START}"
            self._recorder.announce("notice", message)
        if not is_own and progress.stale_validations >= (
            session.settings.early_stopping.patience or math.inf
        ):
            progress.stale_validations = 0  # The other run stopped early. This one gets its own chance.
        if changes.keys() & {"trainer.checkpoint.monitor", "trainer.checkpoint.mode"}:
            progress.forget_best()
        elif not is_own and feed is not None and progress.best_step not in (None, progress.step):
            self._recorder.announce(
                "notice",
                f"The best checkpoint so far, of step {progress.best_step}, stays with the other run. This run "
                "will have one of its own once it does better.",
            )
        if changes and feed is not None:
            told = some([f"{key} from {old} to {new}" for key, (old, new) in changes.items()])
            self._recorder.announce("config_changed", f"From step {progress.step} on, these change: {told}.")
        if (old := saved_layout(manifest)) is None or feed is None:
            return
        if (
            manifest.ranks
            and len(manifest.ranks) != self._peers.size
            and loaded["own"]
            and loaded["own"]["rank_state"]
        ):
            message = (
                f"self.rank_state was saved by {len(manifest.ranks)} ranks. Ranks beyond those start without."
            )
            self._recorder.announce("notice", message)
        differences = [
            old.dataset_size != feed.layout.dataset_size,
            old.split not in (None, feed.layout.split),
        ]
        is_resized, is_split_anew = self._peers.broadcast("resized", differences)
        if is_split_anew and not is_resized and not self._is_resharded(manifest):
            progress.mark_inexact(progress.step)
            self._recorder.announce(
                "notice",
                "WARNING: the training Subset holds other samples than when it was saved, so validation samples "
                "may have been trained on. Make the split inside train_dataloader(), with a seeded generator.",
            )
        if progress.cursor and (self._is_resharded(manifest) or is_resized or old.unit != feed.layout.unit):
            progress.cursor, feed.position = 0, None
            progress.mark_inexact(progress.step)
            message = f"The data is divided differently now, so epoch {progress.epoch} starts over."
            self._recorder.announce("notice", message)


def _named_damaged(root: Folder, reasons: dict[str, str]) -> Failed:
    lines = "".join(f"\n  {name}: {why}" for name, why in reasons.items())
    return Failed(
        f"What was asked for in {root} is damaged.{lines}\n  Name another checkpoint; 'hardy verify' lists them."
    )

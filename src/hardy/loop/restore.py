"""Loading the newest checkpoint that every rank can read, and adapting the run to what has changed since."""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from hardy.checkpoint.catalog import Catalog, Name, locate
from hardy.checkpoint.manifest import Manifest
from hardy.checkpoint.reader import Checkpoint
from hardy.checkpoint.storage_errors import explain_storage_error, retry_io
from hardy.checkpoint.torch_files import is_foreign_file
from hardy.checkpoint.weights import load_matching, read_file, read_weights
from hardy.config.changes import ONLY_AT_THE_START, OTHER_BASE, STARTING_POINTS, check_changes
from hardy.data.batch import BatchSource, Layout
from hardy.distributed.context import RunContext
from hardy.errors import Crashed, DamagedCheckpoint, StopTraining, UsageError
from hardy.loop.frozen_base import other_base
from hardy.loop.meta_init import MetaInit
from hardy.loop.move_in.run import MoveIn, Training
from hardy.loop.resume_plan import all_damaged, saved_layout
from hardy.progress import Phase
from hardy.rundir.events import Event, EventKind, notice
from hardy.rundir.storage import Folder, open_folder
from hardy.state.attributes import plain_name, state_of
from hardy.state.frozen import LEFT_OUT, LeftOut
from hardy.state.registry import LoadedState, StateRegistry
from hardy.text import abbreviate

T = TypeVar("T")
Adopt = Callable[[Mapping[str, Any]], Collection[str]]


class Restorer:
    def __init__(
        self,
        context: RunContext,
        state: StateRegistry,
        meta: MetaInit,
        source: BatchSource | None,
        config: Mapping[str, Any],
        after_load: Callable[[], None] = lambda: None,
    ) -> None:
        """`source` is None if the state is loaded only to validate. `config` is the flat one."""
        self._context, self._settings = context, context.settings
        self._peers, self._progress = context.peers, context.progress
        self._state, self._source, self._config = state, source, config
        self._meta, self._after_load = meta, after_load
        self._has_read_weights = False
        self._loads = 0
        """How often the modules have been given values, or a load has begun to."""
        own = [source.layout.dataset_size, source.layout.split] if source and source.layout.sharded else None
        self._shards = self._peers.gather("shards", own) if own else []
        self.manifest: Manifest | None = None
        """Of the checkpoint that was loaded last."""
        self.about_data: dict[str, Any] = {}
        """What it says of the data, if the run should meet the same again."""

    def from_start(self) -> None:
        """Give the modules the values with which a run begins."""
        self._loads += 1
        location, frozen = self._settings.init_from, self._state.frozen
        left_out = self._from_weights(location, is_start=True) if location else None
        self._initialise_the_rest(saved={})
        of_model = {name: value for name, value in (left_out or {}).items() if name.startswith("model.")}
        if of_model and (names := frozen.differing(of_model)):
            self._refuse_other_base(f"trainer.init_from={location}", names, None)
        if frozen.is_on:
            frozen.note_built(frozen.candidates())

    def _begin_load(self) -> None:
        self._context.activity.enter(Phase.START)
        self._fill_excluded()
        self._loads += 1
        if self._loads == 1 and (frozen := self._state.frozen).is_on:
            frozen.note_built(self._meta.have_values(frozen.candidates()))

    def _fill_excluded(self) -> None:
        """What `checkpoint.exclude` leaves out may have come from `init_from`, and no checkpoint has it."""
        if self._has_read_weights or not (location := self._settings.init_from):
            return
        attributes = self._state.attributes
        names = (f"model.{plain_name(key)}" for key in state_of(attributes.namespace["model"]))
        if self._meta.has_excluded or self._state.frozen.is_on or any(map(attributes.is_excluded, names)):
            self._from_weights(location, may_be_gone=not self._meta.has_excluded)

    def _from_weights(self, location: str, *, is_start: bool = False, may_be_gone: bool = False) -> LeftOut:
        """Returns what the source leaves out as frozen, if it is a checkpoint."""
        self._has_read_weights = True

        def load() -> tuple[str, LeftOut]:
            try:
                weights = read_weights(location, lazily=self._state.shards > 1)
            except UsageError:
                if not may_be_gone:
                    raise
                warning = (  # Not an error, since the script may load that part itself.
                    f"WARNING: trainer.init_from={location} has no weights any more, so what "
                    "trainer.checkpoint.exclude leaves out keeps the values that configure_model() gave it. "
                    "If it came from there, put the weights back and start again."
                )
                return warning, None
            for module in (*self._meta.copies, self._state.attributes.namespace["model"]):
                loaded = load_matching(module, weights, location)
                self._meta.note_filled(loaded.tensors)
            account = loaded.account
            if weights.has_optimizer and is_start and self._source is not None:
                account += (
                    "\n  Its optimizer state is left behind, and training starts at step 0. To "
                    "continue that run instead, name it in trainer.resume_from, with a new trainer.run_dir."
                )
            return account, weights.left_out

        account, left_out = self._read_on_all(load, f"trainer.init_from={location}")
        self._notice(account)
        return left_out

    def _read_on_all(self, read: Callable[[], T], what: str) -> T:
        def with_retries() -> T:
            try:
                return retry_io(read, self._settings.faults.outage_timeout, f"read {what}")
            except OSError as error:
                raise explain_storage_error(error, f"{what} cannot be read") from None

        return self._peers.run_on_all("read file", with_retries)

    def _initialise_the_rest(self, saved: Mapping[str, Any]) -> None:
        """Initialise what was built on the meta device, unless it was loaded. `saved` has the attributes' states."""
        if not self._meta.is_pending:
            return
        attributes = self._state.attributes
        self._meta.note_filled(
            [
                value
                for name, module in attributes.modules().items()
                for key, value in state_of(module).items()
                if isinstance(value, torch.Tensor) and plain_name(key) in saved.get(name, ())
                if not attributes.is_excluded(f"{name}.{plain_name(key)}")
            ]
        )
        names = self._peers.run_on_all("initialise", self._meta.initialise_the_rest)
        self._state.note_initial_weights()
        if names and not saved:
            self._notice(f"Built on the meta device, and initialised anew: self.{abbreviate(names, 3)}.")

    def from_other_run(self, location: str, which: str = "latest", adopt: Adopt = lambda _: ()) -> str:
        """Load what a user has named, and return where it was found. `adopt` is the `TrainerSpec`'s."""
        if self._read_on_all(lambda: is_foreign_file(open_folder(location)), location):
            return self.from_file(location, None, adopt)
        folders = self._peers.run_on_all("locate", lambda: locate(location, which))
        names = self._peers.broadcast("names", [folder.name for folder in folders])
        return str(folders[0].parent / self.from_first_good(folders[0].parent, names, is_own=False))

    def from_file(self, location: str, training: Training | None, adopt: Adopt) -> str:
        """Take over the run in another program's file. Without `training`, only its weights and counters."""
        self._begin_load()
        file, attributes = open_folder(location), self._state.attributes
        saved = self._read_on_all(partial(read_file, file, lazily=self._state.shards > 1), location)

        def on_all(action: Callable[[], T]) -> T:
            def explained() -> T:
                try:
                    return action()
                except UsageError as error:
                    raise UsageError(f"{file} cannot be loaded. {error}") from None

            return self._peers.run_on_all("move in", explained)

        with self._state.lock:
            move_in = on_all(partial(MoveIn, saved, self._context, attributes))
            self._meta.note_filled(
                on_all(partial(move_in.take_weights, self._state.frozen.is_on, training is not None))
            )
            self._initialise_the_rest(saved={})
            on_all(partial(move_in.take_the_rest, self._source, training))
            adopted = on_all(partial(adopt, saved))
            self._state.refresh()
        self._notice(move_in.account(str(file), adopted))
        self._after_load()
        return str(file)

    def from_first_good(self, root: Folder, names: Sequence[str], *, is_own: bool) -> str:
        """Load the first of these that is intact, and return its name. `is_own` says that it is this run's."""
        damage = {}
        for name in names:
            folder = root / name
            if (why := self._load(partial(Checkpoint, folder), str(folder), is_own)) is None:
                break
            damage[name] = why
        else:
            raise StopTraining(all_damaged(root, damage, is_own=is_own))
        for bad, why in damage.items():
            message = f"{bad} is damaged: {why}. Using {name} instead."
            event = Event(EventKind.CHECKPOINT_DAMAGED, message, rank=0, cause=why, details={"name": bad})
            self._context.recorder.record(event)
            if is_own and self._peers.rank == 0 and (parsed := Name.parse(bad)):
                with suppress(OSError):
                    Catalog(root.parent, root).set_aside(parsed, why)
        self._check_frozen(str(root / name), is_own)
        self._after_load()
        return name

    def from_snapshot(self, open_snapshot: Callable[[], Checkpoint]) -> str | None:
        """Load a snapshot, or return what is wrong with it. Then a checkpoint has to be loaded instead."""
        if (why := self._load(open_snapshot, "the snapshot", is_own=True)) is None:
            self._check_frozen("The snapshot", is_own=True)
            self._after_load()
        return why

    def _check_frozen(self, where: str, is_own: bool) -> None:
        """Check the parameters that the loaded state has left out against their fingerprints."""
        assert self.manifest is not None
        left_out = self.manifest.state.get(LEFT_OUT)
        if left_out is None or not (names := self._state.frozen.follow(left_out)):
            return
        if is_own and self._loads > 1:  # Training has changed them, or a checkpoint that proved damaged.
            problem = f"{where} leaves out self.{abbreviate(names, 3)}, which only a restart can build again."
            raise StopTraining(Crashed(problem, cause="Going back to before a frozen parameter changed."))
        self._refuse_other_base(where, names, self.manifest.about.get("config", {}).get("trainer.init_from"))
        self._progress.mark_inexact("the frozen parameters had other values")

    def _refuse_other_base(self, where: str, names: list[str], init_from: str | None) -> None:
        if OTHER_BASE not in self._settings.allow_changes:
            raise StopTraining(other_base(where, names, self._settings, init_from))
        self._notice(f"WARNING: {where} was trained with other values in self.{abbreviate(names, 3)}.")

    def _load(self, open_source: Callable[[], Checkpoint], where: str, is_own: bool) -> str | None:
        """Load a state on all ranks, or return what any of them has found wrong with it."""
        self._begin_load()
        with self._state.lock:
            for _ in range(2):  # A bit may flip on the way to one rank, and only all together can tell.
                read = self._peers.run_on_all("read", partial(self._read, open_source, where, is_own))
                own = read if isinstance(read, str) else None
                if (why := self._peers.reduce("damage", own, lambda a, b: a or b)) or isinstance(read, str):
                    return why
                checkpoint, loaded = read
                location = None if self._has_read_weights else self._settings.init_from
                if location and checkpoint.replicated.get(LEFT_OUT):  # The setting has been switched off.
                    self._from_weights(location, may_be_gone=True)
                    self._loads -= 1
                    return self._load(open_source, where, is_own)
                if not self._peers.reduce("checked", checkpoint.shared_checks.remainder, operator.xor):
                    self._apply(checkpoint.manifest, loaded, is_own)
                    self._initialise_the_rest(saved=checkpoint.replicated["attributes"])
                    return None
        return "it gives other bytes each time that it is read"

    def _read(
        self, open_source: Callable[[], Checkpoint], where: str, is_own: bool
    ) -> tuple[Checkpoint, LoadedState] | str:
        """The state, or what is wrong with it."""

        def read() -> tuple[Checkpoint, LoadedState]:
            checkpoint = open_source()
            if is_own and self._peers.rank == 0:
                self._check_dataset_size(self._saved_layout(checkpoint.manifest))
            return checkpoint, self._state.read(checkpoint)

        for _ in range(2):  # A bit may also flip on the way here.
            try:
                return retry_io(read, self._settings.faults.outage_timeout, f"read {where}")
            except DamagedCheckpoint as error:
                why = str(error)
            except OSError as error:
                raise explain_storage_error(error, f"{where} cannot be read") from None
        return why

    def _saved_layout(self, manifest: Manifest) -> Layout | None:
        """It describes the shard of the rank that wrote it, and any rank may have made a rescue checkpoint."""
        old = saved_layout(manifest)
        if old is None or self._source is None or [old.dataset_size, old.split] not in self._shards:
            return old
        return replace(old, dataset_size=self._source.layout.dataset_size, split=self._source.layout.split)

    def _check_dataset_size(self, old: Layout | None) -> None:
        if old is None or self._source is None:
            return
        new = self._source.layout
        is_allowed = "dataset_size" in self._settings.allow_changes or _is_resharded(old, new)
        if old.dataset_size != new.dataset_size and not is_allowed:
            raise UsageError(
                f"The training dataset has {new.dataset_size} samples, and had {old.dataset_size} when "
                "this run was saved. Use another trainer.run_dir, or add dataset_size to trainer.allow_changes."
            )

    def _apply(self, manifest: Manifest, loaded: LoadedState, is_own: bool) -> None:
        self.manifest, self.about_data = manifest, {}
        before = manifest.about.get("config", {})
        allow_all = replace(self._settings, allow_changes=tuple(before.keys() | self._config.keys()))
        changes = check_changes(before, self._config, allow_all)
        ignored = [key for key in STARTING_POINTS if changes.pop(key, None) and is_own]
        for remark in self._state.apply(loaded, config_changed=bool(changes)):
            self._notice(remark)
        for key in ignored:
            if key != "trainer.init_from" or not self._has_read_weights:
                self._notice(f"WARNING: {key} has changed, and is ignored. {ONLY_AT_THE_START}")
        self._adapt_best(changes, is_own)
        if self._source is None:
            return
        if changes:
            listed = abbreviate([f"{key} from {old} to {new}" for key, (old, new) in changes.items()])
            message = f"From step {self._progress.step} on, these change: {listed}."
            self._context.recorder.record(Event(EventKind.CONFIG_CHANGED, message, rank=0))
        if (
            len(manifest.ranks) not in (0, self._peers.size)
            and self._state.attributes.namespace["rank_state"]
        ):
            self._notice(
                f"self.rank_state was saved by {len(manifest.ranks)} ranks. Any further ranks start without it."
            )
        if old_layout := self._saved_layout(manifest):
            self._adapt_data_position(old_layout, self._source)
            if is_own and self._peers.broadcast("layout", _is_same(old_layout, self._source.layout)):
                self.about_data = manifest.about.get("data", {})

    def _adapt_best(self, changes: Mapping[str, object], is_own: bool) -> None:
        progress = self._progress
        if not is_own and progress.stale_validations >= (self._settings.early_stopping.patience or math.inf):
            progress.stale_validations = 0  # The other run stopped early. This one gets its own chance.
        if changes.keys() & {"trainer.early_stopping.monitor", "trainer.early_stopping.mode"}:
            progress.patience_value, progress.stale_validations = None, 0
        if changes.keys() & {"trainer.checkpoint.monitor", "trainer.checkpoint.mode"}:
            progress.forget_best()
        elif not is_own and self._source is not None and progress.best_step not in (None, progress.step):
            self._notice(
                f"The best checkpoint so far, of step {progress.best_step}, stays with the other run. This run "
                "will have one of its own once it does better."
            )

    def _adapt_data_position(self, old: Layout, source: BatchSource) -> None:
        progress, new = self._progress, source.layout
        differences = [old.dataset_size != new.dataset_size, old.split not in (None, new.split)]
        is_resized, has_other_samples = self._peers.broadcast("resized", differences)
        if has_other_samples and not is_resized and not _is_resharded(old, new):
            progress.mark_inexact("the training Subset held other samples")
            self._notice(
                "WARNING: the training Subset holds other samples than when it was saved, so validation samples "
                "may have been trained on. Make the split inside train_dataloader(), with a seeded generator."
            )
        is_reordered = old.unit is not new.unit or bool(old.shares_order) != bool(new.shares_order)
        if progress.cursor and (_is_resharded(old, new) or is_resized or is_reordered):
            progress.cursor, source.position = 0, None
            progress.mark_inexact(f"epoch {progress.epoch} started over")
            self._notice(f"The data is divided differently now, so epoch {progress.epoch} starts over.")

    def _notice(self, message: str) -> None:
        self._context.recorder.record(notice(message))


def _is_same(old: Layout, new: Layout) -> bool:
    return replace(old, shares_order=new.shares_order) == new


def _is_resharded(old: Layout, new: Layout) -> bool:
    return (old.sharded or new.sharded) and old.world_size != new.world_size

"""Taking one batch to the end: try, retry, skip or stop, and then move the run on."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, NoReturn

from hardy.data.batch import Batch, Feed, Loaded
from hardy.errors import Failed, HardyError, unpack
from hardy.faults.spikes import track_loss
from hardy.process.peers import Halt
from hardy.step.ballot import Ballot, Objection
from hardy.step.schedule import Schedule
from hardy.step.skips import Skips
from hardy.step.transaction import Tools, Transaction, Trial
from hardy.step.undo import clone
from hardy.transfers import Readback, copy_for_upload

_OWN_METRICS = ("train/loss", "train/grad_norm", "lr")
_MOST_PIECES = 64
_LONG_WITHOUT_UPDATE = 100


@dataclass(frozen=True)
class Hooks:
    after_update: Callable[[], None] | None
    show_outputs: Callable[[list[dict[str, Any]]], None]
    check_weights: Callable[[], None]
    """Raises if the weights themselves are the reason for a loss that is not finite."""
    mark: Callable[[], Callable[[], None]]
    """Notes where the run stands, and returns a way back, good while no weight has changed."""


@dataclass(frozen=True)
class _LateLogs:
    """What `on_after_update` logged, on its way from the GPU."""

    step: int
    names: list[str]
    readback: Readback

    def values(self) -> dict[str, float]:
        return dict(zip(self.names, self.readback.collect(), strict=True))


class Stepper:
    def __init__(
        self, transactions: list[Transaction], feed: Feed, schedule: Schedule, hooks: Hooks, tools: Tools
    ) -> None:
        self._transactions, self._feed, self._schedule = transactions, feed, schedule
        self._hooks, self._tools, self._around = hooks, tools, tools.around
        self._progress = tools.around.progress
        self._skips = [Skips("train", tools.around) for _ in transactions]
        self._way_back: tuple[object, int, Callable[[], None]] | None = None
        self._loaded: Loaded | None = None
        self._new_bad_samples: set[str] = set()
        self._values: dict[str, float] = {}
        self._late: _LateLogs | None = None

    def close(self) -> None:
        for transaction in self._transactions:
            transaction.gradients.close()

    def run(self, batch: Batch) -> Ballot:
        """Returns the last vote, with its requests."""
        self._values = dict(self._progress.part_metrics)
        try:
            while True:
                ballot = self._run_part(batch, self._progress.part)
                if self._progress.part == 0:
                    if self._progress.step == _LONG_WITHOUT_UPDATE and not self._progress.updates:
                        message = f"WARNING: none of the first {_LONG_WITHOUT_UPDATE} steps has given a loss."
                        self._around.recorder.announce("notice", message)
                    return ballot
        finally:
            self._loaded = None

    def _run_part(self, batch: Batch, part: int) -> Ballot:
        transaction, skips, progress = self._transactions[part], self._skips[part], self._progress
        skips.sample_debt, skips.step_debt = progress.sample_debt, progress.step_debt
        if self._around.ledger.why_skipped(progress.step, part) is not None:
            return self._skip(batch, self._tools.vote(Ballot()))
        pieces, limits = 1, self._around.limits
        for tries in count(1):
            trial = transaction.attempt(lambda: self._load(batch, pieces), batch.samples, batch.peek_next)  # noqa: B023
            self.read_late_logs()
            if (objection := trial.ballot.objection or self._object_to_drops(batch, trial, skips)) is None:
                return self._commit(batch, transaction, trial, skips, is_split=pieces > 1)
            transaction.abandon(objection)
            self._loaded = None  # The step may have changed its tensors.
            if objection.ending:
                raise Halt(unpack(objection.ending))
            if objection.kind == "bad gradient" and self._tools.precision.loss_scale > 1:
                return self._pass_overflow(batch, trial.ballot)
            is_not_finite = objection.kind in ("bad loss", "bad gradient")
            if is_not_finite and tries == 1:
                self._hooks.check_weights()
            retries = (
                0 if objection.kind == "skip" else min(limits.retries, 1) if is_not_finite else limits.retries
            )
            can_split = limits.split_on_oom and batch.can_be_cut and pieces < _MOST_PIECES
            if objection.kind == "out of memory" and can_split and tries > min(retries, 1):
                pieces *= 2
                skips.record("step_split", f"Cutting into {pieces} pieces", objection)
            elif tries <= retries:
                skips.record("step_retried", "Trying again", objection)
            else:
                self._decide_to_skip(objection, skips)
                return self._skip(batch, trial.ballot)
        raise AssertionError("count() has no end")

    def _load(self, batch: Batch, pieces: int) -> Loaded:
        if len(self._transactions) == 1:
            return batch.load(pieces)
        self._loaded = self._loaded or batch.load(pieces)
        copy = copy_for_upload if self._around.device.type == "cuda" else clone
        fresh = [micro._replace(data=copy(micro.data)) for micro in self._loaded.micro_batches]
        return Loaded(fresh, self._loaded.drops if self._progress.part == 0 else [])

    def _object_to_drops(self, batch: Batch, trial: Trial, skips: Skips) -> Objection | None:
        if trial.ballot.drops or skips.sample_debt:
            seen = (self._progress.step + 1) * batch.samples
            try:
                self._new_bad_samples = skips.weigh_drops(
                    trial.ballot.drops, batch.samples, seen, self._feed.layout.sharded
                )
            except Failed as error:
                self._withdraw(self._progress.step)
                return Objection("halt", 0, str(error), ending=["Failed", str(error)])
        return None

    def _commit(
        self, batch: Batch, transaction: Transaction, trial: Trial, skips: Skips, is_split: bool
    ) -> Ballot:
        tools, progress, ballot = self._tools, self._progress, trial.ballot
        if ballot.buffers_resized:
            transaction.share_resized_buffers()
        self._around.activity.enter("update")
        with tools.gate:
            tools.undo.discard()
            skips.weigh_success()
            progress.sample_debt, progress.step_debt = skips.sample_debt, skips.step_debt
            if ballot.drops:
                progress.skipped_samples += len(ballot.drops)
                progress.bad_samples |= self._new_bad_samples
            if ballot.drops or is_split:
                progress.mark_inexact(progress.step)
            if ballot.weight:
                self._update(transaction, trial)
            transaction.drop_gradients()
            self._advance(batch)
        return ballot

    def _update(self, transaction: Transaction, trial: Trial) -> None:
        progress, ballot = self._progress, trial.ballot
        rate = transaction.update.optimizers[0].param_groups[0].get("lr")
        transaction.commit(trial)
        progress.updates, progress.last_update_step = progress.updates + 1, progress.step
        # A power of two, so that scaling by it rounds nothing.
        progress.weight_scale = 2.0 ** round(math.log2(ballot.weight)) if ballot.has_own_weight else None
        values = {name: total / weight for name, (total, weight) in ballot.sums.items()}
        if progress.part == 0 and (factor := self._around.limits.spike_factor):
            track_loss(progress, values["train/loss"], factor)
        values["train/grad_norm"] = trial.norm_value
        if isinstance(rate, int | float):
            values["lr"] = rate
        if len(self._transactions) > 1:
            name = getattr(transaction.update.step, "__name__", str(progress.part)).removesuffix("_step")
            values = {f"{key}/{name}" if key in _OWN_METRICS else key: value for key, value in values.items()}
        self._note(values | trial.logged)
        if self._hooks.after_update is not None:
            self._hooks.show_outputs([output.everything for _, output in trial.outputs])
            self._hooks.after_update()
            self._hooks.show_outputs([])
            if logged := self._tools.log.take():
                self._late = _LateLogs(progress.step + 1, list(logged), Readback(list(logged.values())))

    def _note(self, values: dict[str, float]) -> None:
        self._values |= values
        self._progress.metrics.update(values)

    def read_late_logs(self) -> None:
        """What `on_after_update` logged on the GPU is read once the device has been waited for anyway."""
        late, self._late = self._late, None  # A rescue may call this from its own thread.
        if late is not None:
            self._around.recorder.measure(late.step, late.values())

    def _advance(self, batch: Batch) -> None:
        progress = self._progress
        progress.part = (progress.part + 1) % len(self._transactions)
        progress.part_metrics = dict(self._values) if progress.part else {}
        if progress.part == 0:
            progress.step += 1
            progress.cursor += self._feed.advance
            self._feed.position = batch.position
            late = {}
            if self._late is not None and not self._late.readback.is_remote:
                late, self._late = self._late.values(), None
            if self._values:
                self._around.recorder.measure(progress.step, self._values | late)
            self._schedule.tick("step", progress.metrics)

    def _pass_overflow(self, batch: Batch, ballot: Ballot) -> Ballot:
        with self._tools.gate:
            self._tools.precision.adapt_scale(overflowed=True)
            self._note({"train/loss_scale": self._tools.precision.loss_scale})
            self._advance(batch)
        return ballot

    def _decide_to_skip(self, objection: Objection, skips: Skips) -> None:
        progress = self._progress
        if skips.streak == 0 or not self.is_skipping:
            self._way_back = self._lasting(), progress.step, self._hooks.mark()
        try:
            skips.weigh_skip(objection, progress.step + 1)
        except Failed as error:
            self._give_up(error)
        skips.record("step_skipped", "Skipped", objection, part=progress.part)
        self._around.ledger.skipped[progress.step, progress.part] = objection.summary
        # No rank may save a state that rests on this decision before the decision is on the disk.
        self._around.peers.broadcast("skipped", None)

    def _skip(self, batch: Batch, ballot: Ballot) -> Ballot:
        progress = self._progress
        with self._tools.gate:
            progress.skipped_steps += 1
            progress.step_debt = self._skips[progress.part].step_debt
            progress.mark_inexact(progress.step)
            self._advance(batch)
        return ballot

    @property
    def is_skipping(self) -> bool:
        return self._way_back is not None and self._way_back[0] == self._lasting()

    def insist_on_an_update(self) -> None:
        """A run too short for a long streak must not pass for trained when every step failed."""
        if self._progress.updates == 0 and self._skips[0].streak:
            self._give_up(self._skips[0].all_failed())

    def insist_on_a_loss(self) -> None:
        """At the end of the run. Until then, steps without a loss may be a warm-up."""
        progress = self._progress
        if progress.step and not progress.updates and "train/loss_scale" not in progress.metrics:
            error = Failed(
                f"None of the run's {progress.step} steps has given a loss, so nothing was trained. Mend "
                "training_step, and use another trainer.run_dir."
            )
            raise Halt(error)

    def warn_of_last_skips(self) -> None:
        if (streak := max(skips.streak for skips in self._skips)) > 1:
            message = (
                f"WARNING: the run's last {streak} steps all failed and were skipped. That looks like a bug."
            )
            self._around.recorder.announce("notice", message)

    def _lasting(self) -> object:
        return self._progress.updates, self._progress.epoch, self._progress.validated_step

    def _give_up(self, error: HardyError) -> NoReturn:
        """Once the bug is mended, the run goes on from before the streak, as if it had never been."""
        if self._way_back is not None and self.is_skipping:
            with self._tools.gate:
                self._way_back[2]()
            self._withdraw(step := self._way_back[1])
            if self._around.ledger.why_skipped(step - 1, 0) is not None:
                error = Failed(
                    f"{error}\nThe steps that failed just before step {step} stay skipped: a validation or an "
                    "epoch's end came after them. For an exact run, start a new one from an earlier checkpoint."
                )
        raise Halt(error)

    def _withdraw(self, step: int) -> None:
        message = f"The skips from step {step} on do not stand: those batches will be tried again."
        self._around.recorder.note_once("skips_withdrawn", message, step=step)

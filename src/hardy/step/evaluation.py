"""One pass over the validation loaders. Nothing here changes the run."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import count, islice
from time import perf_counter
from typing import Any

import torch
from torch import nn

from hardy import seeds
from hardy.data.batch import Batch, Feed, MicroBatch
from hardy.errors import Failed, HardyError, unpack
from hardy.process.peers import Halt
from hardy.step.ballot import Ballot
from hardy.step.outputs import read_output
from hardy.step.skips import Skips
from hardy.step.transaction import Tools
from hardy.transfers import Readback

Terms = defaultdict[str, list[tuple[float, float]]]


@dataclass
class Evaluation:
    metrics: dict[str, float] = field(default_factory=dict)
    lost: int = 0
    """Samples left out."""
    new_bad_samples: set[str] = field(default_factory=set)


class Evaluator:
    def __init__(
        self,
        feeds: dict[str, Feed],
        step: Callable[[Any], Any],
        modules: Callable[[], list[nn.Module]],
        tools: Tools,
    ) -> None:
        self.feeds = feeds
        self.current_loader: str | None = None
        self._step, self._modules, self._tools, self._around = step, modules, tools, tools.around
        self._usual_seconds = 0.0
        self.modes_before: dict[int, bool] = {}
        """While validating: whether each module, by id, was training."""

    def run(self) -> Evaluation:
        """Raises Halt on a request to stop: the validation then runs again after the resume."""
        result = Evaluation()
        with self._evaluating():
            for name, feed in self.feeds.items():
                self.current_loader = name.partition("/")[2] or None
                self._run_loader(name, feed, result)
        return result

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modules = self._modules()
        self.modes_before = {id(module): module.training for module in modules}
        try:
            for module in modules:
                if module.training:
                    module.eval()
            with torch.no_grad():
                yield
        finally:
            for module in modules:  # Parents come first, and a frozen layer may have been in eval mode.
                if module.training != self.modes_before[id(module)]:
                    module.train(self.modes_before[id(module)])
            self.modes_before, self.current_loader = {}, None

    def _run_loader(self, name: str, feed: Feed, result: Evaluation) -> None:
        terms: Terms = defaultdict(list)
        skips, lost, seen, succeeded = Skips(name, self._around), 0, 0, False
        most, ranks = self._tools.settings.validation.max_batches, self._tools.world.size
        with closing(feed.batches(0, 0)) as batches:
            for turn, batch in enumerate(islice(batches, most and -(-most // ranks))):
                is_wanted = most is None or turn * ranks + self._tools.world.rank < most
                ballot, seen = (
                    self._run_batch(name, batch, turn, is_wanted, terms, skips),
                    seen + batch.samples,
                )
                try:
                    if ballot.objection is None:
                        skips.weigh_success()
                    else:
                        skips.weigh_skip(ballot.objection, turn + 1)
                        skips.record("step_skipped", "Skipped", ballot.objection)
                        lost += len(ballot.objection.indices)
                    result.new_bad_samples |= skips.weigh_drops(
                        ballot.drops, batch.samples, seen, feed.layout.sharded
                    )
                except Failed as error:
                    self._give_up(error)
                lost += len(ballot.drops)
                succeeded |= ballot.weight > 0
        if skips.streak and not succeeded:
            self._give_up(skips.all_failed())
        result.metrics |= _means(self._around.peers.gather("validation", dict(terms)))
        if lost:
            result.metrics[f"{name}/skipped"] = lost
            result.lost += lost

    def _give_up(self, error: Failed) -> None:
        self._around.recorder.note_once(
            "skips_withdrawn", "This validation's skips do not stand: it will run again."
        )
        raise Halt(error)

    def _run_batch(
        self, name: str, batch: Batch, turn: int, is_wanted: bool, terms: Terms, skips: Skips
    ) -> Ballot:
        """Only the ranks that failed try again, so that nothing is counted twice."""
        own = Ballot()
        for tries in count(1):
            if is_wanted and (tries == 1 or own.objection):
                own = self._attempt(name, batch, turn, terms)
            ballot = self._tools.vote(own)
            if ending := (ballot.objection and ballot.objection.ending) or ballot.stop:
                raise Halt(unpack(ending))
            if (
                ballot.objection is None
                or ballot.objection.kind == "skip"
                or tries > self._around.limits.retries
            ):
                break
            skips.record("step_retried", "Trying again", ballot.objection)
        return ballot

    def _attempt(self, name: str, batch: Batch, turn: int, terms: Terms) -> Ballot:
        ballot, micro, began = Ballot(), None, perf_counter()
        try:
            micro_batches, ballot.drops = batch.load(1)
            for micro in micro_batches:
                ballot.weight += self._evaluate(name, micro, turn, terms)
            self._usual_seconds = max(perf_counter() - began, 0.9 * self._usual_seconds)
        except Exception as error:
            if micro is None and not isinstance(error, HardyError):
                raise
            self._tools.log.take()
            seconds = self._usual_seconds or 1 + perf_counter() - began
            ballot.objection = self._tools.object_to(error, micro.indices if micro else (), seconds)
        return ballot

    def _evaluate(self, name: str, micro: MicroBatch, turn: int, terms: Terms) -> int:
        tools = self._tools
        self._around.activity.enter("validation")
        place = turn * tools.world.size + micro.slot
        seeds.seed_all(seeds.derive(tools.settings.seed, name, "step", place), tools.world.device)
        with tools.precision.forward_context():
            output = read_output(self._step(tools.precision.prepare(micro.data)), tools.log.take(), name)
        weight, *values = Readback(
            [micro.size if output.weight is None else output.weight, *output.values.values()]
        ).wait()
        if weight and micro.size:
            for metric, value in zip(output.values, values, strict=True):
                terms[metric].append((value * weight, weight))
        return micro.size


def _means(by_rank: list[dict[str, list[tuple[float, float]]]]) -> dict[str, float]:
    """Summed exactly, so that the number of ranks does not show even in the last bit."""
    means = {}
    for metric in dict.fromkeys(name for terms in by_rank for name in terms):
        products, weights = zip(*(term for terms in by_rank for term in terms.get(metric, ())), strict=True)
        total = math.fsum(products) if all(map(math.isfinite, products)) else sum(products)
        means[metric] = total / math.fsum(weights)
    return means

"""Deciding what becomes of a micro-batch that fails to load: retry, wait, drop a sample, or stop."""

import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader

from hardy import seeds
from hardy.data.batch import Drop, Surroundings, plain_index
from hardy.data.order import length
from hardy.data.outage import Outage, pause
from hardy.data.reading import IDLE, WHOLE_BATCH, Failure, SampleReader, Task
from hardy.data.workers import Ticket, Workers
from hardy.errors import Failed
from hardy.faults.verdicts import Problem, Verdict, judge, may_be_outage

_CANARIES = 6
_MOST_IDLE_DEATHS = 5
_QUARANTINED = "In quarantine: it hung or killed a loader worker"


class Supervisor:
    def __init__(self, name: str, loader: DataLoader[Any], around: Surroundings) -> None:
        self.workers = Workers(SampleReader(loader), loader, around)
        self.replaces_dropped = False
        self.shard: int | None = None
        """This rank, if its positions and indices mean nothing to the others."""
        self._name, self._around = name, around
        self._size = length(loader.dataset)
        self._good: deque[Any] = deque(maxlen=_CANARIES)

    def submit(self, task: Task, lane: int, pass_number: int) -> Ticket:
        return self.workers.submit(self._without_dropped(task, pass_number), lane)

    def settle(self, task: Task, ticket: Ticket, pass_number: int) -> tuple[Any, Task, list[Drop]]:
        """The batch, the task that gave it, and the samples left out. Raises a HardyError to end the run."""
        strikes: Counter[int] = Counter()
        data = None
        while True:
            if (wanted := self._without_dropped(task, pass_number)) is not ticket.task and (
                wanted.positions != ticket.task.positions or repr(wanted.indices) != repr(ticket.task.indices)
            ):
                ticket = self.workers.submit(wanted, ticket.lane)
            if not wanted.positions:
                break
            reply = self.workers.result(ticket)
            if not reply.failures:
                data = reply.data
                self._good.append(wanted.indices[0])
                break
            self._handle(wanted, reply.failures, ticket.lane, strikes, pass_number)
            ticket = self.submit(task, ticket.lane, pass_number)
        return data, wanted, [] if wanted is task else self._drops(task, pass_number)

    def _without_dropped(self, task: Task, pass_number: int) -> Task:
        ledger = self._around.ledger
        dropped = ledger.dropped.get((self._name, pass_number), ())
        if not dropped and not ledger.quarantined:
            return task
        items = list(zip(task.positions, task.indices, strict=True))
        kept = [item for item in items if item[0] not in dropped and not self._is_quarantined(item[1])]
        if len(kept) == len(items):
            return task
        if self.replaces_dropped and (spares := [index for _, index in kept] or list(self._good)):
            own = dict(kept)
            kept = [(place, own.get(place, spares[place % len(spares)])) for place, _ in items]
        return task._replace(positions=[place for place, _ in kept], indices=[index for _, index in kept])

    def _is_quarantined(self, index: Any) -> bool:
        return (self._name, str(plain_index(index))) in self._around.ledger.quarantined

    def _drops(self, task: Task, pass_number: int) -> list[Drop]:
        dropped, drops = self._around.ledger.dropped[self._name, pass_number], []
        for offset, (position, index) in enumerate(zip(task.positions, task.indices, strict=True)):
            is_quarantined = self._is_quarantined(index)
            if is_quarantined and position not in dropped:
                self._drop(task, Failure(offset, "error", Problem(_QUARANTINED)), pass_number)
            if position in dropped:
                problem = Problem(dropped[position])
                drops.append(Drop(str(plain_index(index)), problem.cause, problem.summary, is_quarantined))
        return drops

    def _handle(
        self, task: Task, failures: Sequence[Failure], lane: int, strikes: Counter[int], pass_number: int
    ) -> None:
        if self._handle_worker_trouble(task, failures, strikes):
            return
        if failures[0].offset == WHOLE_BATCH:
            failures = self._find_culprits(task, failures[0], lane, strikes)
        retried: list[Failure] = []
        doomed: list[Failure] = []
        needs_canary = False
        for failure in failures:
            position = task.positions[failure.offset]
            strikes[position] += 1
            tries = self._tries_allowed(task, failure)
            (retried if strikes[position] < tries else doomed).append(failure)
            # The last try stands between two checks of the storage, so an outage cannot be mistaken for it.
            needs_canary |= tries > 0 and strikes[position] >= tries - 1 and failure.kind != "odd"
        if needs_canary and self._waited_out_outage(task, failures, lane):
            strikes.clear()
            return
        for failure in doomed:
            self._drop(task, failure, pass_number)
        for failure in retried:
            self._note_retry(task, failure, [task.indices[failure.offset]])
        if retried:
            pause(self._around, min(2.0, 0.05 * 3 ** (max(strikes.values()) - 1)))

    def _handle_worker_trouble(self, task: Task, failures: Sequence[Failure], strikes: Counter[int]) -> bool:
        """What is no sample's fault."""
        failure = next((found for found in failures if found.kind == "handles"), failures[0])
        is_idle = failure.offset == IDLE
        strikes[IDLE] += is_idle
        if failure.kind in ("hang", "crash"):
            self._tell("worker_replaced", f"{failure.problem.summary}. Starting another.", failure.problem)
        elif failure.kind == "handles" and self.workers.count:
            self.workers.resize(self.workers.count // 2)
            message = (
                f"Out of shared memory or file descriptors: {failure.problem.summary}. Going on with "
                f"{self.workers.count} workers. For full speed, enlarge /dev/shm or raise 'ulimit -n'."
            )
            self._tell("workers_reduced", message, failure.problem)
            return True
        if is_idle and strikes[IDLE] > (self._around.limits.retries if failure.error else _MOST_IDLE_DEATHS):
            raise Failed(f"The {self._name} loader's workers cannot start.\n{failure.problem.story}")
        if failure.kind == "start":
            self._tell(
                "worker_replaced", f"worker_init_fn raised {failure.problem.summary}.", failure.problem
            )
            self.workers.stop()
        return is_idle

    def _find_culprits(
        self, task: Task, failure: Failure, lane: int, strikes: Counter[int]
    ) -> Sequence[Failure]:
        """Loading all samples at once failed, or collating them. Finds none if it is worth another try."""
        if failure.error is not None and judge(failure.error, self._around.classify) == "stop":
            raise Failed(f"A batch of the {self._name} loader raised an error.\n{failure.problem.story}")
        strikes[WHOLE_BATCH] += 1
        found = self.workers.result(self.workers.submit(task._replace(mode="diagnose"), lane)).failures
        if found and found[0].offset >= 0:
            strikes[WHOLE_BATCH] -= 1
            return found
        if strikes[WHOLE_BATCH] <= max(2, self._around.limits.retries):
            self._note_retry(task, failure, task.indices)
            pause(self._around, 0.05 * strikes[WHOLE_BATCH])
            return []
        problem = Problem(f"Could not be batched: {failure.problem.summary}", failure.problem.traceback)
        return [Failure(offset, "odd", problem) for offset in range(len(task.indices))]

    def _tries_allowed(self, task: Task, failure: Failure) -> int:
        """0 means: drop it without asking whether the storage is up."""
        retries, index = self._around.limits.retries, task.indices[failure.offset]
        if failure.error is None:
            return {"hang": 2, "crash": max(3, retries + 1)}.get(failure.kind, 0)
        verdict: Verdict = judge(failure.error, self._around.classify)
        if isinstance(failure.error, LookupError) and self._is_out_of_range(index):
            raise Failed(
                f"The {self._name} sampler gave index {index} at position {task.positions[failure.offset]}, "
                f"but the dataset's length is {self._size}. Fix the sampler."
            )
        if verdict == "stop":
            raise Failed(
                f"Sample {index} of the {self._name} loader raised an error.\n{failure.problem.story}"
            )
        is_known = f"{self._name}:{plain_index(index)}" in self._around.progress.bad_samples
        return 0 if verdict == "skip" else 1 if is_known else retries + 1

    def _is_out_of_range(self, index: Any) -> bool:
        index = plain_index(index)
        return self._size is not None and isinstance(index, int) and not -self._size <= index < self._size

    def _waited_out_outage(self, task: Task, failures: Sequence[Failure], lane: int) -> bool:
        began, outage, failure = time.monotonic(), None, failures[0]
        while not self._others_load(task, failures, lane):
            is_plausible = failure.kind == "hang" or (
                failure.error is not None and may_be_outage(failure.error)
            )
            # An unmounted disk looks like missing files, and so does a wrong path.
            has_worked = self._good or (self._around.progress.step and isinstance(failure.error, OSError))
            if not is_plausible and not has_worked:
                raise Failed(f"No sample of the {self._name} loader can be loaded.\n{failure.problem.story}")
            outage = outage or Outage(self._around, failure.problem, began)
            outage.wait()
        return outage is not None

    def _others_load(self, task: Task, failures: Sequence[Failure], lane: int) -> bool:
        """Samples picked at random are tried, because recent ones may come from a cache."""
        failed = {repr(task.indices[failure.offset]) for failure in failures}
        canaries = [*self._good, *task.indices][:_CANARIES]
        if self._size and isinstance(plain_index(task.indices[0]), int):
            key = seeds.derive(task.positions[0], "canary")
            canaries = [seeds.at(key, number) % self._size for number in range(_CANARIES)] + canaries[:1]
        canaries = [
            index for index in canaries if repr(index) not in failed and not self._is_quarantined(index)
        ]
        hangs = 0
        for index in canaries:
            probe = task._replace(positions=[0], indices=[index], mode="probe")
            if not (found := self.workers.result(self.workers.submit(probe, lane)).failures):
                self._good.append(index)
                return True
            if (hangs := hangs + (found[0].kind == "hang")) == 2:
                break
        return not canaries and len(failed) == 1

    def _note_retry(self, task: Task, failure: Failure, indices: Sequence[Any]) -> None:
        message = f"Loading failed and will be tried again: {failure.problem.summary}"
        details = self._details(failure.problem) | {"indices": plain_index(list(indices))}
        self._around.recorder.note("sample_retried", message, **details)

    def _drop(self, task: Task, failure: Failure, pass_number: int) -> None:
        index, problem = plain_index(task.indices[failure.offset]), failure.problem
        kind = "sample_quarantined" if failure.kind in ("hang", "crash") else "sample_dropped"
        decision = self._details(problem) | {
            "indices": [index],
            "summary": problem.summary,
            "shard": self.shard,
        }
        decision |= {"pass": pass_number, "position": task.positions[failure.offset]}
        if decision["position"] in self._around.ledger.dropped[self._name, pass_number]:
            raise Failed(f"Sample {index}, which stood in for a dropped one, failed too.\n{problem.story}")
        what = "Quarantined" if kind == "sample_quarantined" else "Dropped"
        message = (
            f"{what} {self._name} sample {index} at step {self._around.progress.step}: {problem.summary}"
        )
        self._around.recorder.tell(kind, message, durable=True, **decision)
        self._around.ledger.add(decision | {"kind": kind}, self._around.peers.rank)

    def _tell(self, kind: str, message: str, problem: Problem) -> None:
        self._around.recorder.tell(kind, message, **self._details(problem))

    def _details(self, problem: Problem) -> dict[str, Any]:
        return {"loader": self._name, "cause": problem.cause, "traceback": problem.traceback}

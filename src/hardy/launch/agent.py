"""`hardy run` on one node: torch's elastic agent, with forked ranks and hardy's rules for restarting."""

import shutil
import signal
import socket
import time
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.distributed.elastic.agent.server.api import (
    DEFAULT_ROLE,
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)

from hardy import compat
from hardy.errors import HardyError
from hardy.launch.attempt import Attempt
from hardy.launch.exchange import Exchange, StoreExchange, Venue
from hardy.launch.flags import Flags
from hardy.launch.forkserver import ForkServer
from hardy.launch.logs import Logs
from hardy.launch.placement import cores_for, rank_environments
from hardy.launch.reactor import Reactor, say
from hardy.launch.rendezvous import CONNECTION_ERRORS, JobEnded, Nodes, OneNode
from hardy.launch.stores import host_store
from hardy.launch.verdict import Ending, History, Outcome, Verdict, decide, stopped_by
from hardy.launch.worker import RankSpec


class Agent(SimpleElasticAgent):
    def __init__(
        self, flags: Flags, reactor: Reactor, server: ForkServer, scratch: Path, launch_id: str
    ) -> None:
        self._nodes = Nodes(flags.meeting, flags.run_id) if flags.meeting else OneNode(flags.run_id)
        spec = WorkerSpec(
            role=flags.role,
            local_world_size=flags.ranks,
            rdzv_handler=self._nodes,
            entrypoint=flags.program.target,
            max_restarts=flags.limits.restarts or 0,
            **compat.event_log_options(flags.event_log_handler),
        )
        super().__init__(spec)
        self._flags, self._reactor, self._server, self._scratch = flags, reactor, server, scratch
        self._launch_id = launch_id
        self._logs = Logs(flags.logs, flags.role)
        self._starts = self._attempts_in_round = 0
        self._outcome = Outcome()
        self._exchange = Exchange()
        self._following: Future[None] | None = None
        self._attempt = self._new_attempt({})
        self._resources = ExitStack()
        self._rank_store: object = None
        self._exit_code = 1

    def launch(self) -> int:
        self._reactor.on_suspend = lambda number: self._attempt.suspend(number)
        self.run()
        return self._exit_code

    def _invoke_run(self, role: str = DEFAULT_ROLE) -> RunResult:
        group, verdict = self._worker_group, Verdict(None, regroup=True)
        while verdict.exit_code is None:
            ended = self._meet(group) if verdict.regroup else None
            verdict = ended or self._run_attempt(group, verdict.history)
            self._announce(verdict, group)
        self._exit_code = verdict.exit_code
        if verdict.exit_code:
            return RunResult(WorkerState.FAILED)
        return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(worker.global_rank for worker in group.workers))

    def _meet(self, group: WorkerGroup) -> Verdict | None:
        """Find this node's place among the others. A verdict means that there will be no attempt."""
        nodes, reactor = self._nodes, self._reactor
        self._attempts_in_round = 0
        if not isinstance(nodes, Nodes):
            self._rendezvous(group)
            return None
        if reactor.signals:
            return stopped_by([number.name for number in reactor.signals])
        meeting = reactor.background(lambda: self._rendezvous(group))
        if not reactor.finish(meeting, nodes.patience) and not reactor.signals:
            say(f"Waiting for the other nodes at {nodes.endpoint}.")
        contacts = -1
        while not (meeting.done() or reactor.signals):
            if contacts == nodes.contacts:
                return Verdict(75, str(nodes.host_is_silent()))
            contacts = nodes.contacts
            reactor.finish(meeting, nodes.join_timeout)
        if not meeting.done():
            return stopped_by([number.name for number in reactor.signals])
        try:
            meeting.result()
        except JobEnded as end:
            return Verdict(end.exit_code, "The job ended while this node was waiting to join.")
        except HardyError as error:
            return Verdict(error.exit_code, str(error))
        except CONNECTION_ERRORS:  # A node was lost while the ranks were being numbered.
            nodes.disconnect()
            return Verdict(None, regroup=True, history=self._outcome.history)
        return None

    def _run_attempt(self, group: WorkerGroup, history: History) -> Verdict:
        self._outcome = Outcome(history=history)
        exchange = self._open_exchange(group)
        try:
            started = self._start_workers(group)
        except HardyError as error:  # The other nodes have to hear of it.
            started, self._outcome = {}, replace(self._outcome, gave_up=(error.exit_code, str(error)))
        while self._monitor_workers(group).state == WorkerState.HEALTHY:
            self._server.wait(self._flags.monitor_interval)
        endings = self._attempt.endings
        if not started:
            rank = group.workers[0].global_rank
            endings = (Ending(rank, socket.gethostname(), time.time(), 75, crashed=True, induced=True),)
            exchange.tell(endings[0])
        signals = [number.name for number in self._reactor.signals]
        waiting = exchange.regroup_reason is not None
        exchange.tell(replace(self._outcome, endings=endings, signals=signals, nodes_waiting=waiting))
        while not (exchange.complete or self._reactor.impatient):
            self._reactor.wait(self._flags.monitor_interval)
            exchange.check_host(self._reactor.now())
        self._stop_workers(group)
        verdict = decide(list(exchange.outcomes.values()), exchange.node_lost, self._flags.limits)
        exchange.close(last=verdict.exit_code is not None)
        return replace(verdict, regroup=True) if exchange.host_lost else verdict

    def _open_exchange(self, group: WorkerGroup) -> Exchange:
        self._attempts_in_round += 1
        self._exchange = exchange = Exchange()
        if isinstance(self._nodes, Nodes):
            store: Any = group.store
            node, number = group.group_rank or 0, self._attempts_in_round
            self._exchange = exchange = StoreExchange(self._nodes, store, node, number, self._reactor.wake)
            self._following = self._reactor.background(exchange.follow)
        return exchange

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self._attempt = self._new_attempt({})
        if (venue := self._find_venue(worker_group)) is None:
            return {}
        self._launch_id = venue.launch_id
        self._reports.mkdir(parents=True)
        self._resources.callback(shutil.rmtree, self._reports, ignore_errors=True)
        environments = rank_environments(worker_group, self._flags, venue, self._reports, self._starts)
        places = self._resources.enter_context(self._logs.attempt(environments))
        specs = [
            RankSpec(variables, places.stdouts[local], places.stderrs[local], cores_for(local, self._flags))
            for local, variables in environments.items()
        ]
        pids = self._server.start(specs)
        ranks = [worker.global_rank for worker in worker_group.workers]
        self._attempt = self._new_attempt(dict(zip(ranks, pids, strict=False)))
        return dict(enumerate(pids))

    def _find_venue(self, group: WorkerGroup) -> Venue | None:
        exchange = self._exchange
        if group.group_rank == 0:
            # A new one each time: in an old store a rank could find the address of a peer that has died.
            self._rank_store = store = host_store(self._nodes.address)
            exchange.tell(Venue(self._nodes.address, store.port, self._launch_id))
        while not (exchange.venue or exchange.node_lost or exchange.regroup_reason or self._reactor.signals):
            self._reactor.wait(self._flags.monitor_interval)
            exchange.check_host(self._reactor.now())
        if not exchange.venue and exchange.regroup_reason:
            self._outcome = replace(self._outcome, asked_to_save=exchange.regroup_reason)
        return exchange.venue

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        attempt, exchange = self._attempt, self._exchange
        exits = self._server.exits()
        if self._reactor.impatient:
            attempt.kill_all()
        for number in self._reactor.signals:
            attempt.forward(signal.SIGTERM if number == signal.SIGHUP else number)
        if self._server.lost and not attempt.over:
            self._ask_to_save("The process that starts the ranks was killed.")
        for ending in attempt.update(exits):
            exchange.tell(ending)
        while not exchange.endings.empty():
            attempt.rank_ended(exchange.endings.get())
        exchange.check_host(self._reactor.now())
        if exchange.node_lost:
            attempt.node_lost(exchange.node_lost)
        elif exchange.regroup_reason and not (attempt.endings or attempt.past_training or attempt.over):
            self._ask_to_save(exchange.regroup_reason)
        if (stuck := attempt.unkillable) is not None:
            reason = f"Rank {stuck} on {socket.gethostname()} is stuck in the kernel and cannot be killed."
            self._outcome = replace(self._outcome, gave_up=(75, reason))
            return RunResult(WorkerState.UNHEALTHY)
        if not attempt.over:
            return RunResult(WorkerState.HEALTHY)
        return RunResult(WorkerState.FAILED if attempt.endings else WorkerState.SUCCEEDED)

    def _ask_to_save(self, why: str) -> None:
        self._outcome = replace(self._outcome, asked_to_save=why)
        self._attempt.forward(signal.SIGTERM)

    def _stop_workers(self, worker_group: WorkerGroup, *_: object, **__: object) -> None:
        self._resources.close()
        self._starts += 1

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 30) -> None:
        self._resources.close()
        nodes, reactor = self._nodes, self._reactor
        if isinstance(nodes, Nodes) and not reactor.impatient:
            if self._following and not self._exchange.host_lost:
                reactor.finish(self._following, nodes.patience)
            unheard = self._attempts_in_round == 0
            reactor.finish(reactor.background(lambda: nodes.announce_end(self._exit_code, unheard)), 10)

    def _announce(self, verdict: Verdict, group: WorkerGroup) -> None:
        if verdict.about and verdict.about.rank not in [worker.global_rank for worker in group.workers]:
            # Where all nodes share a log, only one of them should put a traceback into it.
            say(verdict.about.summary())
        elif verdict.message:
            say(
                f"{verdict.message.removesuffix('.')}. Restarting."
                if verdict.exit_code is None
                else verdict.message
            )

    def _new_attempt(self, pids: dict[int, int]) -> Attempt:
        return Attempt(pids, self._reports, self._reactor.now, self._flags.shutdown_timeout)

    @property
    def _reports(self) -> Path:
        return self._scratch / f"attempt{self._starts}"

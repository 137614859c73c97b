"""`hardy run` on one node: torch's elastic agent, with forked ranks and hardy's rules for restarting."""

import math
import shutil
import signal
import socket
import time
from concurrent.futures import Future
from contextlib import ExitStack, closing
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
from hardy.launch.environment import cores_for, rank_environments
from hardy.launch.event_loop import EventLoop, say
from hardy.launch.exchange import Exchange, StoreAddress, StoreExchange
from hardy.launch.flags import Flags
from hardy.launch.forkserver.client import ForkServer
from hardy.launch.forkserver.server import Exited
from hardy.launch.local_ranks import LocalRanks, suspend
from hardy.launch.logs import Logs
from hardy.launch.protocol import RankSpec, ReportDir
from hardy.launch.recovery import Recovery
from hardy.launch.rendezvous import CONNECTION_ERRORS, JobEnded, MultiNodeRendezvous, SingleNodeRendezvous
from hardy.launch.restart_policy import Decision, NodeReport, RankExit, RestartHistory, decide, stopped_by
from hardy.launch.stores import host_store


class Agent(SimpleElasticAgent):
    def __init__(
        self, flags: Flags, event_loop: EventLoop, server: ForkServer, scratch: Path, launch_id: str
    ) -> None:
        self._nodes = (
            MultiNodeRendezvous(flags.rendezvous, flags.run_id)
            if flags.rendezvous
            else SingleNodeRendezvous(flags.run_id)
        )
        spec = WorkerSpec(
            role=flags.role,
            local_world_size=flags.ranks,
            rdzv_handler=self._nodes,
            entrypoint=flags.program.target,
            max_restarts=flags.limits.restarts or 0,
            **compat.event_log_options(flags.event_log_handler),
        )
        super().__init__(spec)
        self._flags, self._event_loop, self._server, self._scratch = flags, event_loop, server, scratch
        self._launch_id = launch_id
        self._logs = Logs(flags.logs, flags.role)
        self._starts = self._attempts_in_round = 0
        self._report = NodeReport()
        self._exchange = Exchange()
        self._following: Future[None] | None = None
        self._ranks_here = self._track_ranks({})
        self._earlier_ranks: list[LocalRanks] = []
        """Of attempts whose rescuer is still writing to storage."""
        self._recovery = Recovery(flags, server, event_loop, scratch)
        self._resources = ExitStack()
        self._rank_store: object = None
        self._exit_code = 1

    def launch(self) -> int:
        self._event_loop.on_suspend(lambda number: self._ranks_here.suspend(number))
        self._event_loop.on_suspend(lambda number: suspend(self._recovery.standby_pids, number))
        with closing(self._recovery):
            self.run()
        return self._exit_code

    def _invoke_run(self, role: str = DEFAULT_ROLE) -> RunResult:
        group, decision = self._worker_group, Decision(None, new_rendezvous=True)
        while decision.exit_code is None:
            ended = self._join_rendezvous(group) if decision.new_rendezvous else None
            decision = ended or self._run_attempt(group, decision.history)
            self._announce(decision, group)
        self._exit_code = decision.exit_code
        self._wait_for_rescuers()
        if decision.exit_code:
            return RunResult(WorkerState.FAILED)
        return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(worker.global_rank for worker in group.workers))

    def _join_rendezvous(self, group: WorkerGroup) -> Decision | None:
        """Find this node's place among the others. A decision means that there will be no attempt."""
        nodes, event_loop = self._nodes, self._event_loop
        self._attempts_in_round = 0
        if not isinstance(nodes, MultiNodeRendezvous):
            self._rendezvous(group)
            return None
        if event_loop.signals:
            return stopped_by([number.name for number in event_loop.signals])
        rendezvous = event_loop.background(lambda: self._rendezvous(group))
        if not event_loop.finish(rendezvous, nodes.timeout) and not event_loop.signals:
            say(f"Waiting for the other nodes at {nodes.endpoint}.")
        contacts = -1
        while not (rendezvous.done() or event_loop.signals):
            if contacts == nodes.contacts:
                return Decision(75, str(nodes.host_is_silent()))
            contacts = nodes.contacts
            event_loop.finish(rendezvous, nodes.join_timeout)
        if not rendezvous.done():
            return stopped_by([number.name for number in event_loop.signals])
        try:
            rendezvous.result()
        except JobEnded as end:
            return Decision(end.exit_code, "The job ended while this node was waiting to join.")
        except HardyError as error:
            return Decision(error.exit_code, str(error))
        except CONNECTION_ERRORS:  # A node was lost while the ranks were being numbered.
            nodes.disconnect()
            return Decision(None, new_rendezvous=True, history=self._report.history)
        return None

    def _run_attempt(self, group: WorkerGroup, history: RestartHistory) -> Decision:
        self._report = NodeReport(history=history)
        exchange = self._open_exchange(group)
        try:
            started = self._start_workers(group)
        except HardyError as error:  # The other nodes have to hear of it.
            started, self._report = {}, replace(self._report, gave_up=(error.exit_code, str(error)))
        while self._monitor_workers(group).state == WorkerState.HEALTHY:
            # Unlike an exit, a rescuer's report that it is only saving wakes nobody.
            self._server.wait(
                min(self._flags.monitor_interval, 0.02 if self._ranks_here.rank_exits else math.inf)
            )
        rank_exits = self._ranks_here.rank_exits
        if not started:
            rank = group.workers[0].global_rank
            rank_exits = (RankExit(rank, socket.gethostname(), time.time(), 75, crashed=True, induced=True),)
            exchange.send(rank_exits[0])
        signals = [number.name for number in self._event_loop.signals]
        waiting = exchange.rendezvous_reason is not None
        exchange.send(replace(self._report, rank_exits=rank_exits, signals=signals, nodes_waiting=waiting))
        while not (exchange.complete or self._event_loop.must_quit_now):
            self._event_loop.wait(self._flags.monitor_interval)
            exchange.check_host(self._event_loop.now())
        self._stop_workers(group)
        decision = decide(list(exchange.reports.values()), exchange.node_lost, self._flags.limits)
        exchange.close(last=decision.exit_code is not None)
        return replace(decision, new_rendezvous=True) if exchange.host_lost else decision

    def _open_exchange(self, group: WorkerGroup) -> Exchange:
        self._attempts_in_round += 1
        self._exchange = exchange = Exchange()
        if isinstance(self._nodes, MultiNodeRendezvous):
            store: Any = group.store
            node, number = group.group_rank or 0, self._attempts_in_round
            self._exchange = exchange = StoreExchange(self._nodes, store, node, number, self._event_loop.wake)
            self._following = self._event_loop.background(exchange.follow)
        return exchange

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self._ranks_here = self._track_ranks({})
        if (store_address := self._find_store(worker_group)) is None:
            return {}
        self._launch_id = store_address.launch_id
        self._report_dir.mkdir(parents=True)
        self._resources.callback(shutil.rmtree, self._report_dir, ignore_errors=True)
        environments = rank_environments(
            worker_group, self._flags, store_address, self._report_dir, self._starts
        )
        places = self._resources.enter_context(self._logs.attempt(environments))
        specs = [
            RankSpec(variables, places.stdouts[local], places.stderrs[local], cores_for(local, self._flags))
            for local, variables in environments.items()
        ]
        pids = self._recovery.start_ranks(specs, ReportDir(self._report_dir))
        ranks = [worker.global_rank for worker in worker_group.workers]
        self._ranks_here = self._track_ranks(dict(zip(ranks, pids, strict=False)))
        return dict(enumerate(pids))

    def _find_store(self, group: WorkerGroup) -> StoreAddress | None:
        exchange = self._exchange
        if group.group_rank == 0:
            # A new one each time: in an old store a rank could find the address of a peer that has died.
            self._rank_store = store = host_store(self._nodes.address)
            exchange.send(StoreAddress(self._nodes.address, store.port, self._launch_id))
        while not (
            exchange.store_address
            or exchange.node_lost
            or exchange.rendezvous_reason
            or self._event_loop.signals
        ):
            self._event_loop.wait(self._flags.monitor_interval)
            exchange.check_host(self._event_loop.now())
        if not exchange.store_address and exchange.rendezvous_reason:
            self._report = replace(self._report, asked_to_save=exchange.rendezvous_reason)
        return exchange.store_address

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        attempt, exchange = self._ranks_here, self._exchange
        exits = self._follow_earlier_ranks()
        if self._event_loop.must_quit_now:
            attempt.kill_all()
        for number in self._event_loop.signals:
            attempt.forward(signal.SIGTERM if number == signal.SIGHUP else number)
        if self._server.lost and not attempt.over:
            self._ask_to_save("The process that starts the ranks was killed.")
        for rank_exit in attempt.update(exits):
            exchange.send(rank_exit)
        while not exchange.rank_exits.empty():
            attempt.rank_ended(exchange.rank_exits.get())
        exchange.check_host(self._event_loop.now())
        if exchange.node_lost:
            attempt.node_lost(exchange.node_lost)
        elif exchange.rendezvous_reason and not (attempt.rank_exits or attempt.past_training or attempt.over):
            self._ask_to_save(exchange.rendezvous_reason)
        if (stuck := attempt.unkillable) is not None:
            reason = f"Rank {stuck} on {socket.gethostname()} is stuck in the kernel and cannot be killed."
            self._report = replace(self._report, gave_up=(75, reason))
            return RunResult(WorkerState.UNHEALTHY)
        self._recovery.update(exits, attempt.is_training)
        if not attempt.over and not (attempt.is_only_saving and self._expects_restart()):
            return RunResult(WorkerState.HEALTHY)
        return RunResult(WorkerState.FAILED if attempt.rank_exits else WorkerState.SUCCEEDED)

    def _expects_restart(self) -> bool:
        """As far as this node can tell. Otherwise the other nodes must not leave before its rescue is in storage."""
        report = replace(self._report, rank_exits=self._ranks_here.rank_exits)
        is_restart = decide([report], self._exchange.node_lost, self._flags.limits).exit_code is None
        is_same_nodes = not (self._exchange.node_lost or self._exchange.rendezvous_reason)
        return is_restart and is_same_nodes and self._recovery.has_memory and not self._event_loop.signals

    def _follow_earlier_ranks(self) -> list[Exited]:
        """Returns the exits of all ranks since the last call."""
        exits = self._server.exits()
        for ranks in self._earlier_ranks:
            if self._event_loop.must_quit_now:
                ranks.kill_all()
            ranks.update(exits)
        self._earlier_ranks = [r for r in self._earlier_ranks if not r.over and r.unkillable is None]
        return exits

    def _wait_for_rescuers(self) -> None:
        """No attempt has taken their state over."""
        while self._earlier_ranks:
            self._server.wait(self._flags.monitor_interval)
            self._follow_earlier_ranks()

    def _ask_to_save(self, why: str) -> None:
        self._report = replace(self._report, asked_to_save=why)
        self._ranks_here.forward(signal.SIGTERM)

    def _stop_workers(self, worker_group: WorkerGroup, *_: object, **__: object) -> None:
        if not self._ranks_here.over and self._ranks_here.is_only_saving:
            self._earlier_ranks.append(self._ranks_here)
        self._resources.close()
        self._starts += 1

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 30) -> None:
        self._resources.close()
        nodes, event_loop = self._nodes, self._event_loop
        if isinstance(nodes, MultiNodeRendezvous) and not event_loop.must_quit_now:
            if self._following and not self._exchange.host_lost:
                event_loop.finish(self._following, nodes.timeout)
            unheard = self._attempts_in_round == 0
            event_loop.finish(event_loop.background(lambda: nodes.announce_end(self._exit_code, unheard)), 10)

    def _announce(self, decision: Decision, group: WorkerGroup) -> None:
        if decision.about and decision.about.rank not in [worker.global_rank for worker in group.workers]:
            # Where all nodes share a log, only one of them should put a traceback into it.
            say(decision.about.summary())
        elif decision.message:
            say(
                f"{decision.message.removesuffix('.')}. Restarting."
                if decision.exit_code is None
                else decision.message
            )

    def _track_ranks(self, pids: dict[int, int]) -> LocalRanks:
        return LocalRanks(pids, self._report_dir, self._event_loop.now, self._flags.shutdown_timeout)

    @property
    def _report_dir(self) -> Path:
        return self._scratch / f"attempt{self._starts}"

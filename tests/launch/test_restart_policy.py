"""The decision after an attempt, for orders of events that real processes produce only by chance."""

from hardy.launch.restart_policy import (
    RESTARTS_AT_ONE_STEP,
    NodeReport,
    RankExit,
    RestartHistory,
    RestartLimits,
    decide,
)


def killed(rank, time):
    return RankExit(rank, f"host{rank}", time, -9, crashed=True, in_fit=True)


def raised(rank, time):
    return RankExit(rank, f"host{rank}", time, 1, "Traceback\nOSError")


def reported(rank, time, exit_code=75, **more):
    return RankExit(rank, f"host{rank}", time, exit_code, "A reason.", reported=True, **more)


def decision(*rank_exits, history=None, limits=None, **more):
    return decide(
        [NodeReport(rank_exits, history or RestartHistory(), **more)], None, limits or RestartLimits()
    )


def test_an_error_that_follows_a_death_is_its_echo_and_the_other_way_round():
    assert decision(raised(0, time=2), killed(1, time=1)).exit_code is None
    assert decision(raised(0, time=1), killed(1, time=2)).exit_code == 1


def test_a_reported_failure_is_final_whatever_came_first():
    assert decision(killed(0, time=1), reported(1, time=2, exit_code=1), signals=["SIGTERM"]).exit_code == 1


def test_a_crash_during_the_last_save_before_a_time_limit_is_not_restarted():
    assert decision(killed(0, time=1), reported(1, time=2)).exit_code == 75


def test_a_run_that_finishes_despite_a_signal_has_finished():
    assert decision(signals=["SIGTERM"]).exit_code == 0


def test_making_room_for_a_node_spends_no_restart_but_yields_to_a_signal():
    growing = {
        "asked_to_save": "A node is waiting.",
        "nodes_waiting": True,
        "limits": RestartLimits(restarts=0),
    }
    result = decision(reported(0, time=1), **growing)
    assert (result.exit_code, result.new_rendezvous, result.history.restarts) == (None, True, 0)
    assert decision(reported(0, time=1), signals=["SIGUSR1"], **growing).exit_code == 75


def test_crashes_that_the_ranks_cannot_count_are_bounded_unless_the_step_moves():
    history = RestartHistory()
    for step in [*range(100), *[100] * RESTARTS_AT_ONE_STEP]:
        result = decision(reported(0, time=1, crashed=True, step=step), history=history)
        assert result.exit_code is None
        history = result.history
    assert decision(reported(0, time=1, crashed=True, step=100), history=history).exit_code == 1


def test_a_crash_counts_against_the_culprits_host_not_the_reporters():
    result = decision(reported(0, time=1, crashed=True, culprit=1), killed(1, time=2))
    assert result.history.crashes == {"host1": 1}

import pytest

from benchmarks.soak import (
    ACTIONS,
    AT_START,
    BETWEEN_STEPS,
    IN_A_RESCUE,
    IN_A_SNAPSHOT,
    IN_A_STEP,
    ON_RANK_0,
    plan_faults,
    soak,
)


def test_a_short_soak_ends_bit_identical(tmp_path):
    faults = soak(16, 2245, False, tmp_path)
    assert {"kill", "kill worker", "freeze", "partial outage", "blocked log"} <= {
        fault["action"] for fault in faults
    }
    assert {"SIGTERM", "SIGUSR1"} & {fault["signal"] for fault in faults}
    assert {"rescue", "restart"} <= {fault["when"] for fault in faults}


def test_so_does_one_with_zero_that_kills_a_standby_and_a_rank_in_its_snapshot(tmp_path):
    faults = soak(9, 834, True, tmp_path)
    assert "kill standby" in {fault["action"] for fault in faults}
    assert ("kill", "snapshot copied") in {(fault["action"], fault["place"]) for fault in faults}


@pytest.mark.parametrize("zero", [False, True])
def test_the_long_soak_has_every_action_and_a_kill_in_every_place(zero):
    faults, _ = plan_faults(900, 0, zero)
    assert len(faults) == 900
    assert {fault["action"] for fault in faults} == set(ACTIONS)
    places = IN_A_STEP + BETWEEN_STEPS + ON_RANK_0 + AT_START + (IN_A_SNAPSHOT if zero else IN_A_RESCUE)
    assert {fault["place"] for fault in faults if fault["action"] == "kill"} == set(places)

"""Whose fault a stall is, from the ranks' reports. The cases that the emulator cannot stage are here too."""

import pytest

from hardy.distributed.stalls import GpuReport, Stage, explain_stall

REDUCING = {"phase": "reduce", "is_busy": True, "stage": Stage.BACKWARD_DONE}
IN_FORWARD = {"phase": "forward", "is_busy": True, "stage": Stage.STARTED}
VOTING = {"phase": "reduce", "is_busy": False, "stage": Stage.STARTED}
PYTHON_HANGS = IN_FORWARD | {"is_busy": False}
AHEAD = {"user_collectives": 1}


def explain(*ranks):
    """Two ranks to a node."""
    counts = {"user_collectives": 0, "own_collectives": 0}
    return explain_stall([GpuReport(n, f"node{n // 2}", **counts | r) for n, r in enumerate(ranks)], "5m")


@pytest.mark.parametrize(
    ("ranks", "culprit", "host", "may_be_the_batch"),
    [
        ([IN_FORWARD], 0, "node0", False),
        ([REDUCING, REDUCING, REDUCING | {"stage": Stage.FORWARD_DONE}], 2, "node1", False),
        ([VOTING, IN_FORWARD], 1, "node0", False),
        ([VOTING, REDUCING], 1, "node0", False),
        ([REDUCING, REDUCING, IN_FORWARD, IN_FORWARD], 2, "node1", False),
        ([IN_FORWARD | AHEAD, IN_FORWARD], 1, "node0", False),
        ([IN_FORWARD | AHEAD, PYTHON_HANGS], 1, None, True),
        ([IN_FORWARD | {"own_collectives": 1}, PYTHON_HANGS], 1, None, True),
        ([REDUCING, IN_FORWARD | AHEAD], None, None, True),
        ([VOTING, IN_FORWARD | AHEAD], None, None, True),
        ([REDUCING, REDUCING], None, None, False),
        ([IN_FORWARD | AHEAD, IN_FORWARD | AHEAD], None, None, False),
        ([REDUCING, IN_FORWARD, IN_FORWARD], None, None, False),
    ],
)
def test_the_rank_that_is_behind_is_blamed(ranks, culprit, host, may_be_the_batch):
    stall = explain(*ranks)
    assert (stall.culprit, stall.faulty_host, stall.may_be_the_batch) == (culprit, host, may_be_the_batch)


def test_idle_gpus_explain_nothing():
    assert explain(VOTING, PYTHON_HANGS) is None

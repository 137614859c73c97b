import re

import pytest
from torch.distributed.run import get_args_parser

from hardy.errors import UsageError
from hardy.launch.flags import build_parser, parse_flags


def test_every_flag_of_torchrun_is_taken_and_means_the_same_number_of_values():
    ours = build_parser()._option_string_actions
    for name, theirs in get_args_parser()._option_string_actions.items():
        assert (ours[name].nargs, ours[name].dest) == (theirs.nargs, theirs.dest), name


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--nproc-per-node=0", "positive number"),
        ("--nnodes=3:2", "a range such as 2:4"),
        ("--nnodes=1:2", "need --rdzv-endpoint"),
        ("--nnodes=1:2 --rdzv-backend=static", "needs --rdzv-backend=c10d"),
        ("--nnodes=2 --node-rank=2", "0 to 1"),
        ("--nnodes=2 --rdzv-endpoint=host:0", "port above 0"),
        ("--nnodes=2 --rdzv-conf=join=3", "join_timeout"),
        ("--rdzv-backend=etcd", "static and c10d"),
        ("--max-restarts=-1", "Leave it out"),
        ("--shutdown-timeout=soon", "not a duration"),
        ("--signals-to-handle=SIGKILL", "no signal that can be forwarded"),
        ("--print-completion=zsh", "for torchrun itself"),
        ("--tee=both", "3 (both)"),
        ("--preload=model.py", "after 'import'"),
        ("--no-python -m", "Drop one"),
        ("--standby --no-python true", "the launcher's own Python"),
        ("--no-such-flag", "hardy run --help"),
        ("python", "Leave out 'python'"),
        ("missing.py", "no script 'missing.py'"),
    ],
)
def test_wrong_usage_names_the_fix(flags, advice):
    with pytest.raises(UsageError, match=re.escape(advice)):
        parse_flags([*flags.split(), __file__])


def test_an_abbreviation_of_standalone_is_not_taken_for_standby():
    flags = parse_flags(["--stand", "--nnodes=2", __file__])
    assert (flags.rendezvous, flags.standby) == (None, False)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--nnodes=2 --node-rank=1 --master-addr=[::1] --master-port=7", ("::1", 7, 1, False)),
        ("--nnodes=2 --rdzv-endpoint=a:8", ("a", 8, 0, True)),
        ("--nnodes=2:3 --rdzv-endpoint=a", ("a", 29400, None, None)),
        ("--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=a:9 --rdzv-conf=is_host=0", ("a", 9, None, False)),
    ],
)
def test_where_nodes_meet(flags, expected):
    found = parse_flags([*flags.split(), __file__]).rendezvous
    assert (found.host, found.port, found.node_rank, found.is_host) == expected

from hypothesis import given
from hypothesis import strategies as st

from hardy.diagnosis.replay.narrowing import narrow
from hardy.faults.failures import ErrorKind, Failure

BAD, SMALL = (Failure(ErrorKind.EXCEPTION, f"{name}: x") for name in ("Bad", "TooSmall"))


@given(st.permutations(range(32)), st.lists(st.integers(1, 3), max_size=3), st.booleans())
def test_exactly_the_sets_that_fail_are_found(order, sizes, needs_two):
    wanted = [{order.pop() for _ in range(size)} for size in sizes]

    def probe(offsets):
        if needs_two and len(offsets) < 2:
            return SMALL
        return BAD if any(group <= set(offsets) for group in wanted) else None

    found = narrow(range(32), probe)
    assert sorted(group.offsets for group in found.groups) == sorted(tuple(sorted(g)) for g in wanted)
    assert set(found.rest) == set(order)


def test_a_batch_that_is_merely_too_large_takes_a_bounded_search():
    probes = []
    found = narrow(
        range(4096), lambda offsets: probes.append(offsets) or (BAD if len(offsets) > 3000 else None)
    )
    assert len(probes) < 400
    assert len(found.groups[0].offsets) > 3000

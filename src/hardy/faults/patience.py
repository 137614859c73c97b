"""How long to keep trying before an error is blamed on a sample or a batch."""

from enum import Enum, auto

from hardy.faults.classification import Origin


class Extent(Enum):
    """How many other samples fail in the same way."""

    FEW = auto()
    MANY = auto()
    """Far more than the skip budget allows, as when one server of several is down."""
    UNCACHED = auto()
    """All but those that were read lately."""
    ALL = auto()


_SHARES = {
    Origin.IO: {Extent.FEW: 0.1, Extent.MANY: 1.0, Extent.UNCACHED: 1.0, Extent.ALL: 1.0},
    Origin.UNKNOWN: {Extent.FEW: 0.0, Extent.MANY: 0.01, Extent.UNCACHED: 1.0, Extent.ALL: 1.0},
    Origin.BUG: {Extent.FEW: 0.0, Extent.MANY: 0.01, Extent.UNCACHED: 0.01, Extent.ALL: 0.01},
}


def seconds_for_sample(origin: Origin, extent: Extent, outage_timeout: float) -> float:
    return _SHARES[origin][extent] * outage_timeout


def ends_the_attempt(origin: Origin, extent: Extent) -> bool:
    """Whether to stop when that time is up, instead of dropping the sample."""
    return extent is Extent.ALL or (origin is Origin.IO and extent is not Extent.FEW)


def seconds_for_step(origin: Origin, may_be_a_sample: bool, outage_timeout: float) -> float:
    """`may_be_a_sample` holds until a search has found none at fault."""
    if origin is Origin.IO:
        return (0.1 if may_be_a_sample else 1.0) * outage_timeout
    return 0.01 * outage_timeout if origin is Origin.UNKNOWN else 0.0

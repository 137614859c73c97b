"""Where two traces first differ, and what may be the reason."""

from collections.abc import Sequence
from dataclasses import dataclass

from hardy.rundir.journal import Row
from hardy.text import abbreviate


@dataclass(frozen=True)
class Difference:
    row: Row
    """Of the run that is compared with the reference."""
    values: dict[str, tuple[str, str]]
    """By name: the reference's, and this run's."""

    def describe(self, has_ranks: bool) -> str:
        row = self.row
        where = {
            "before": f"at the start of step {row['step']}",
            "batch": f"in the batch of step {row['step']}",
            "after": f"after step {row['step']}",
            "end": "at the end",
        }[row["moment"]]
        rank = f", on rank {row['rank']}" if has_ranks else ""
        return f"The first difference is {where}{rank}: {describe_values(self.values)}."


def describe_values(values: dict[str, tuple[str, str]]) -> str:
    names = [
        name if "#" in expected + found else f"{name} ({found} instead of {expected})"
        for name, (expected, found) in values.items()
    ]
    return abbreviate(names, 5)


class Reference:
    def __init__(self, trace: Sequence[Row]) -> None:
        self._rows = {_place(row): row for row in trace}

    def first_difference(self, trace: Sequence[Row]) -> Difference | None:
        """The first row that differs from the reference. Steps that were redone are compared again."""
        for row in trace:
            if "values" in row and (values := self._differing(row, "values")):
                return Difference(row, values)
        return None

    def may_be_due_to_cut(self, difference: Difference, trace: Sequence[Row]) -> bool:
        """Whether the data may differ only because an epoch was ended early.

        A stream that goes on from there in the next epoch starts over after a restart. Its batches then
        never agree again, unlike those of a dataset that the next `on_epoch_start` puts right.
        """
        step = difference.row["step"]
        was_cut = any(row.get("may_go_on") and row["step"] <= step for row in self._rows.values())
        later = (row for row in trace if row["moment"] == "batch" and row["step"] > step)
        return (
            was_cut
            and difference.row["moment"] == "batch"
            and all(self._differing(row, "values") for row in later)
        )

    def lost_attributes(self, trace: Sequence[Row], until: Row | None) -> dict[str, tuple[str, str]]:
        """The unsaved attributes that agree with the reference until a restart, and then do not.

        One that disagrees even before, such as a timer, is none of them. Nor is a cache, which is
        right again by the next step. With `until`, those that differ on the way to that row; else after the last step.
        """
        rows = [row for row in trace if "unsaved" in row]
        noisy = {name for row in rows if not row["faults"] for name in self._differing(row, "unsaved")}
        if until is None:
            rows = list({row["rank"]: row for row in rows if row["moment"] == "after"}.values())
        else:
            rows = [row for row in rows if row["faults"] == until["faults"] and row["step"] <= until["step"]]
        lost: dict[str, tuple[str, str]] = {}
        for row in rows:
            lost |= {k: v for k, v in self._differing(row, "unsaved").items() if k not in noisy | lost.keys()}
        return lost

    def _differing(self, row: Row, key: str) -> dict[str, tuple[str, str]]:
        expected, found = self._rows.get(_place(row), {}).get(key, {}), row[key]
        pairs = ((name, (expected.get(name, "unset"), found.get(name, "unset"))) for name in expected | found)
        return {name: pair for name, pair in pairs if pair[0] != pair[1]}


def _place(row: Row) -> tuple[object, ...]:
    return row["moment"], row["step"], row["rank"]

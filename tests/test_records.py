import json
from dataclasses import dataclass, field

import pytest

from hardy.records import StrEnum, from_json, to_json


class Colour(StrEnum):
    RED = "red"


@dataclass(frozen=True)
class Inner:
    colour: Colour
    pair: tuple[int, str] = (0, "")


@dataclass(frozen=True)
class Outer:
    one: Inner | None = None
    many: list[Inner] = field(default_factory=list)
    by_name: dict[str, Inner] = field(default_factory=dict)
    numbers: tuple[int, ...] = ()
    pass_number: int = field(default=0, metadata={"key": "pass"})


def test_a_record_comes_back_from_json_text_with_its_types():
    inner = Inner(Colour.RED, (1, "a"))
    record = Outer(inner, [inner], {"a": inner}, (1, 2, 3), 4)
    stored = json.loads(json.dumps(to_json(record)))
    assert (stored["pass"], stored["one"]) == (4, {"colour": "red", "pair": [1, "a"]})
    assert from_json(Outer, stored) == record
    assert from_json(Outer, stored).one.colour is Colour.RED


def test_keys_of_newer_and_older_writers_are_tolerated():
    assert from_json(Outer, {"added_later": 1, "one": None}) == Outer()


@pytest.mark.parametrize("data", [3, {"one": "text"}, {"one": {}}, {"one": {"colour": "blue"}}, {"many": 3}])
def test_another_structure_is_refused(data):
    with pytest.raises((TypeError, ValueError)):
        from_json(Outer, data)

"""`FrozenDataclass` behaves as a frozen dataclass, and a record as a keyword-only one."""

from dataclasses import FrozenInstanceError, field, replace

import pytest

from steelyard.frozen import FrozenDataclass
from steelyard.results.record import Record, lazy_field


class Point(Record):
    x: int
    y: int = 2
    tags: tuple[str, ...] = field(default_factory=tuple)


def test_record_compares_hashes_and_prints_by_value():
    point = Point(x=lazy_field(lambda: 1))
    assert point == Point(x=1, y=2) != Point(x=1, tags=("a",))
    assert hash(point) == hash(Point(x=1))
    assert repr(point) == "Point(x=1, y=2, tags=())"


@pytest.mark.parametrize(("values", "name"), [({}, "x"), ({"x": 1, "z": 3}, "z")])
def test_record_rejects_missing_or_unknown_field(values, name):
    with pytest.raises(TypeError, match=f"'{name}'"):
        Point(**values)


def test_record_is_immutable():
    with pytest.raises(FrozenInstanceError):
        Point(x=1).x = 2
    with pytest.raises(FrozenInstanceError):
        del Point(x=1).x


class Segment(FrozenDataclass):
    start: int
    stop: int = 9
    labels: list[str] = field(default_factory=list, compare=False)
    step: int = field(default=1, kw_only=True)


def test_frozen_dataclass_binds_and_compares_as_dataclass_does():
    assert Segment(1, 2, ["a"]) == Segment(stop=2, start=1) != Segment(1, 2, step=2)
    assert hash(Segment(1, 9, ["a"])) == hash(Segment(1))
    assert Segment(1).labels is not Segment(1).labels
    assert repr(replace(Segment(1), step=3)) == "Segment(start=1, stop=9, labels=[], step=3)"
    with pytest.raises(TypeError, match="'start'"):
        Segment(first=1)

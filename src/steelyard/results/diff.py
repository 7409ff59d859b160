"""The result of `diff`."""

from typing import ClassVar, Literal

from steelyard.results.record import Record
from steelyard.results.result import BaseResult


class Change(Record):
    field: str
    first: float | str | None
    second: float | str | None


class Diff(BaseResult):
    """The differences between two results, as returned by `diff`.

    Attributes
    ----------
    comparable : bool
        Whether the two values measure the same quantity on the same records.
    obstacles : list of str
        Each reason why they are not comparable.
    same_objective, same_data : bool
        Whether those fingerprints are equal.
    better : {"first", "second", "tie"} or None
        The result with the lower value. None unless the results are comparable and each has one value.
    values : list of float, or None
        The two values, in `unit`.
    changes : list of records
        The `field`, and its `first` and `second` values, for each field that differs.

    Examples
    --------
    >>> import steelyard as sy
    >>> data = {"y": [1, 2], "p": [1, 4]}
    >>> result = sy.diff(sy.score(data, "y", "p"), sy.score(data, "y", "p - 1"))
    >>> result.better, result.values
    ('second', [2.0, 1.0])
    """

    kind = "diff"
    _operations: ClassVar = {"describe": "steelyard.reporting.diff:describe_diff"}

    comparable: bool
    obstacles: list[str]
    same_objective: bool
    same_data: bool
    better: Literal["first", "second", "tie"] | None
    values: list[float] | None
    unit: str | None
    changes: list[Change]
    scope: str

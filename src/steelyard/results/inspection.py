"""The result of `inspect`."""

from typing import ClassVar

from steelyard.results.record import Record
from steelyard.results.result import BaseResult

MAX_COUNTED_LEVELS = 1000


class InspectedColumn(Record):
    name: str
    kind: str | None = None  # "number", "date" or "text"
    missing: int | None = None
    low: float | str | None = None
    high: float | str | None = None
    levels: list[str] | None = None  # sorted, and truncated to MAX_COUNTED_LEVELS + 1
    first: list[float | str | None] | None = None
    problem: str | None = None  # the error that using the column would raise


class Inspection(BaseResult):
    """A summary of how a table is parsed, as returned by `inspect`.

    Attributes
    ----------
    saved_as : str or None
        The file format.
    header_row : int or None
        The row that names the columns.
    n : int
        The number of records.
    first_rows : list of int
        The row numbers of the first records.
    columns : list of records
        Each column's `name`, `kind`, `missing` count, range `low` to `high`, category `levels`, `first` values, and
        the `problem` that using it would raise.
    reading : list of str
        Notes on what the reader skipped or interpreted.

    Examples
    --------
    >>> import steelyard as sy
    >>> column = sy.inspect({"x": [3, 1, None]}).columns[0]
    >>> column.kind, column.missing, column.low, column.high
    ('number', 1, 1.0, 3.0)
    """

    kind = "inspection"
    _operations: ClassVar = {"describe": "steelyard.reporting.inspection:describe_inspection"}

    saved_as: str | None
    header_row: int | None
    n: int
    first_rows: list[int]
    columns: list[InspectedColumn]
    reading: list[str]

"""The contribution of one record to the value of an objective."""

from steelyard.results.record import Record


class Contribution(Record):
    """The weighted loss of one record, and its share of the total."""

    row: int
    file: str | None
    weighted_loss: float
    share: float | None  # of Σ w·loss

"""A time column as sortable numbers."""

import numpy as np

from steelyard.data.table import Array, Block, ColumnRequest, Table
from steelyard.errors import InputError
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.validation import format_value


class TimeKey(FrozenDataclass):
    """The value of a time column. Text is parsed as ISO 8601, to days since the epoch, as dates are."""

    column: str
    is_text: bool

    @classmethod
    def from_table(cls, table: Table, column: str) -> TimeKey:
        return cls(column, is_text=table.get_column_kind(column) == "text")

    @property
    def request(self) -> ColumnRequest:
        return ColumnRequest(labels=(self.column,)) if self.is_text else ColumnRequest((self.column,))

    def __call__(self, block: Block) -> Array:
        if not self.is_text:
            return block.numbers[self.column]
        labels = block.labels[self.column]
        codes, first_rows, code_indices = np.unique(labels.codes, return_index=True, return_inverse=True)
        texts = [labels.levels[code] if code >= 0 else "NaT" for code in codes.tolist()]
        timestamps = [self._parse_timestamp(text, block, row) for text, row in zip(texts, first_rows, strict=True)]
        return np.array(timestamps)[code_indices]

    def _parse_timestamp(self, text: str, block: Block, row: int) -> float:
        try:
            return float((np.datetime64(text.removesuffix("Z"), "us") - np.datetime64("1970")) / np.timedelta64(1, "D"))
        except ValueError, TypeError, OverflowError:
            raise InputError(
                _(
                    "Time column {name}: cannot parse {cell} in row {row} as a timestamp. Use numbers or dates such "
                    'as 2024-03-01, or time="row" if the rows are in time order.',
                    name=self.column,
                    cell=format_value(text),
                    row=block.format_row(row),
                )
            ) from None

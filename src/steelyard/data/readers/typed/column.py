"""The two representations to which every typed column is converted."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from steelyard.data.integer_levels import format_integer_levels
from steelyard.data.table import Array, Labels, format_label
from steelyard.errors import InputError
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _

_DAY = np.timedelta64(1, "D")
_EPOCH = np.datetime64("1970-01-01")
_MARKED_BATCH_SIZE = 1 << 16
_RUN_SAMPLE_SIZE = 1024
_RUN_SAMPLE_POSITIONS = np.arange(_RUN_SAMPLE_SIZE) * (5**0.5 - 1) / 2 % 1  # in [0, 1), and in step with no period


class NumericColumn(FrozenDataclass):
    """Numbers, booleans, dates or durations. `values` is undefined wherever `is_missing` is true."""

    values: Array
    is_missing: Array | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Array) -> NumericColumn:
        return NumericColumn(self.values[rows], None if self.is_missing is None else self.is_missing[rows])

    def add_mask(self, is_missing: Array) -> NumericColumn:
        return replace(self, is_missing=is_missing if self.is_missing is None else is_missing | self.is_missing)

    def read_numbers(self) -> Array:
        """Return float64 values, without copying if possible. Dates and durations are in days."""
        values = self.values
        if values.dtype.kind == "M":
            values = values - _EPOCH
        numbers: Array = values / _DAY if values.dtype.kind == "m" else np.asarray(values, dtype=np.float64)
        return numbers if self.is_missing is None else np.where(self.is_missing, np.nan, numbers)

    def read_literals(self) -> Array | None:
        """Return the values as strings if conversion to float64 could change their decimal form."""
        if self.values.dtype.kind in "iu" or self.values.dtype in (np.float32, np.float16):
            return self.values.astype(str)
        return None

    def _has_runs(self) -> bool:
        """Return whether most rows of a sample equal the next row."""
        if len(self) < 2 * _RUN_SAMPLE_SIZE:
            return False
        rows = (_RUN_SAMPLE_POSITIONS * (len(self) - 1)).astype(np.intp)
        return int(np.count_nonzero(self.values[rows] != self.values[rows + 1])) * 4 < _RUN_SAMPLE_SIZE

    def read_labels(self) -> Labels:
        if self.is_missing is None and self._has_runs():  # as in a table that is sorted by series
            bounds = np.concatenate([[0], np.flatnonzero(self.values[1:] != self.values[:-1]) + 1, [len(self)]])
            labels = self[bounds[:-1]]._factorize_labels()
            return Labels(labels.codes.repeat(np.diff(bounds)), labels.levels)
        return self._factorize_labels()

    def _factorize_labels(self) -> Labels:
        levels, codes = _factorize_values(self.values)
        if self.is_missing is None and self.values.dtype.kind in "iu":
            return Labels(codes, format_integer_levels(levels))
        is_missing = self.values != self.values  # NaN or NaT
        if self.is_missing is not None:
            is_missing |= self.is_missing
        return Labels(np.where(is_missing, -1, codes), tuple(_format_levels(levels)))


class EncodedColumn(FrozenDataclass):
    """Dictionary-encoded text: row i is `cells[codes[i]]`, and an empty cell is a missing value.

    Every cell occurs in some row. A cell that is stored with a numeric type is a `NativeNumber`.
    """

    cells: Sequence[str]
    codes: Array
    is_categorical: bool = False
    level_order: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.codes)


type TypedColumn = NumericColumn | EncodedColumn


def encode_cells(cells: Iterable[str]) -> EncodedColumn:
    code_by_cell = defaultdict[str, int](count().__next__)  # assigns codes in order of first lookup
    codes = np.fromiter(map(code_by_cell.__getitem__, cells), np.intp)
    return EncodedColumn(list(code_by_cell), codes)


def compact_codes(codes: Array) -> tuple[list[int], Array]:
    """Return the distinct values of `codes`, in which -1 is allowed, and each row's index among them."""
    shifted = codes.astype(np.intp) + 1  # widened first, because the sum overflows 8-bit codes
    used = np.flatnonzero(np.bincount(shifted, minlength=1))
    index_by_code = np.zeros(used.max(initial=0) + 1, dtype=np.int32)
    index_by_code[used] = np.arange(len(used))
    return (used - 1).tolist(), index_by_code[shifted]


def encode_dictionary(dictionary: Sequence[str], codes: Array) -> EncodedColumn:
    """Drop the entries of `dictionary` that no row uses. The code -1 is a missing value."""
    used_codes, indices = compact_codes(codes)
    return EncodedColumn([dictionary[code] if code >= 0 else "" for code in used_codes], indices)


def format_cells(column: TypedColumn) -> list[str]:
    """Return each row as text, which is empty for a missing value."""
    if isinstance(column, EncodedColumn):
        return [column.cells[code] for code in column.codes.tolist()]
    return [label or "" for label in column.read_labels().to_strings()]


def format_duration(duration: np.timedelta64) -> str:
    """Return `H:MM:SS[.fraction]`, which does not depend on the unit in which `duration` is stored."""
    if np.isnat(duration):
        return ""
    seconds, fraction = divmod(abs(duration), np.timedelta64(1, "s"))
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    decimals = f".{fraction // np.timedelta64(1, 'ns'):09}".rstrip(".0")
    return f"{'-' if duration.astype(np.int64) < 0 else ''}{hours}:{minute:02}:{second:02}{decimals}"


def build_unsupported_type_error(name: str, data_type: object) -> InputError:
    return InputError(
        _(
            "Column {name} has type {type}, which is not a number, a date or text. Convert the column, or omit it.",
            name=name,
            type=str(data_type)[:60],
        )
    )


def _factorize_values(values: Array) -> tuple[Array, Array]:
    """Return the sorted distinct values and each row's index among them. Dense integers need no sort."""
    if values.dtype.kind in "iu" and len(values):
        minimum = values.min()
        if (span := int(values.max()) - int(minimum)) < min(2 * len(values), 2**31):
            offsets = np.subtract(values, minimum, dtype=np.int32, casting="unsafe")  # any wraparound cancels
            is_used = np.zeros(span + 1, dtype=bool)
            for start in range(0, len(offsets), _MARKED_BATCH_SIZE):
                batch = offsets[start : start + _MARKED_BATCH_SIZE].astype(np.intp)
                is_used[batch.compress(~is_used.take(batch)) if start > span else batch] = True  # Reading is faster.
                if span < start + _MARKED_BATCH_SIZE and is_used.all():
                    return np.arange(span + 1).astype(values.dtype) + minimum, offsets
            codes = (np.cumsum(is_used, dtype=np.int32) - 1)[offsets]
            return np.flatnonzero(is_used).astype(values.dtype) + minimum, codes
    levels, codes = np.unique(values, return_inverse=True)
    return levels, codes.astype(np.int32)


def _format_levels(levels: Array) -> Iterable[str]:
    if levels.dtype.kind in "iu":
        return map(str, levels.tolist())
    if levels.dtype == np.float64:
        return map(format_label, levels.tolist())
    if levels.dtype.kind == "M":
        return map(str, np.datetime_as_string(levels, unit="auto"))
    return map(format_duration if levels.dtype.kind == "m" else format_label, levels)

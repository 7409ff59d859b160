"""The matching of rows by key, which loads whole columns into memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from steelyard.data.table import Array, Block, ColumnRequest, Labels, Table, concatenate_blocks, concatenate_labels
from steelyard.errors import InputError
from steelyard.expressions.name_resolution import resolve_column
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _

_MAX_JOIN_ROWS = 20_000_000


def read_all_rows(table: Table, request: ColumnRequest) -> Block:
    """Read every row into one block, without validating the values."""
    if not 0 < table.row_count <= _MAX_JOIN_ROWS:
        raise InputError(
            _(
                "Matching by key needs between 1 and {limit} rows in each table, not {size}. For more, put each "
                "candidate in a column of the data.",
                limit=f"{_MAX_JOIN_ROWS:,}",
                size=f"{table.row_count:,}",
            )
        )
    return concatenate_blocks(list(table.iter_blocks(request)))


class JoinKeys(FrozenDataclass):
    """The keys of some rows of a table. Each key column has one row of `codes` and one tuple of `levels`."""

    names: tuple[str, ...]
    codes: Array
    levels: tuple[Sequence[str], ...]
    rows: Array

    @classmethod
    def read(cls, table: Table, key: Sequence[str]) -> JoinKeys:
        names = tuple(dict.fromkeys(resolve_column(name, table) for name in key))
        block = read_all_rows(table, ColumnRequest(labels=names))
        for name, labels in block.labels.items():
            if labels.codes.min() < 0:
                raise InputError(
                    _(
                        "Row {row} has no {name}, which is a key column. Fill in the missing value.",
                        row=block.format_row(labels.codes.argmin()),
                        name=name,
                    )
                )
        columns = [block.labels[name] for name in names]
        codes = np.array([column.codes for column in columns])
        return cls(names, codes, tuple(column.levels for column in columns), block.get_row_numbers())

    def select_columns(self, indices: Sequence[int]) -> JoinKeys:
        names, levels = tuple(self.names[index] for index in indices), tuple(self.levels[index] for index in indices)
        return JoinKeys(names, self.codes[list(indices)], levels, self.rows)

    def format_row(self, index: Any) -> str:
        return str(self.rows[index])

    def format_key(self, index: Any) -> str:
        columns = zip(self.names, self.levels, self.codes[:, index], strict=True)
        return ", ".join(f"{name} = {levels[code]}" for name, levels, code in columns)


def factorize_keys(key_sets: Sequence[JoinKeys]) -> list[Array]:
    """Return an integer ID for each row of each set. Equal keys have equal IDs, which are below the total row count."""
    key_ids = np.zeros(sum(len(keys.rows) for keys in key_sets), dtype=np.int64)
    for column in range(len(key_sets[0].names)):
        parts = [Labels(keys.codes[column], keys.levels[column]) for keys in key_sets]
        labels = concatenate_labels(parts) if len(parts) > 1 else parts[0]
        key_ids = key_ids * len(labels.levels) + labels.codes
        if key_ids.max() >= len(key_ids):
            key_ids = np.unique(key_ids, return_inverse=True)[1]
    return np.split(key_ids, np.cumsum([len(keys.rows) for keys in key_sets[:-1]], dtype=int))


def index_rows(keys: JoinKeys, rows: Array, key_ids: Array, id_count: int, source_name: str) -> Array:
    """Return, for each ID, the one of `rows` that has it, or -1. `key_ids` has an entry for each of `rows`."""
    row_by_id = np.full(id_count, -1)
    row_by_id[key_ids] = rows
    is_overwritten = row_by_id[key_ids] != rows
    if is_overwritten.any():
        first, second = rows[key_ids == key_ids[is_overwritten.argmax()]][:2]
        raise InputError(
            _(
                "In {side}, rows {first} and {second} both have {key}. Remove one, or add a column to the key.",
                side=source_name,
                first=keys.format_row(first),
                second=keys.format_row(second),
                key=keys.format_key(first),
            )
        )
    return row_by_id

"""Marginal distributions of the target population. Each assigns records to categories that have target shares."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from steelyard.data.columns import parse_numeric_label
from steelyard.data.table import Array, Block, ColumnRequest, Table, format_label
from steelyard.errors import InputError
from steelyard.execution.hashing import mix_bits
from steelyard.execution.key_index import find_key_indices
from steelyard.expressions.name_resolution import resolve_column
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _

MAX_CATEGORIES = 1000
_SHARE_SUM_TOLERANCE = 0.011  # allows for shares rounded to two decimals


class TargetMargin(FrozenDataclass):
    columns: tuple[str, ...]
    category_names: tuple[str, ...]
    shares: Array

    @property
    def title(self) -> str:
        return ", ".join(self.columns)

    @property
    def request(self) -> ColumnRequest:
        return ColumnRequest(labels=self.columns)

    def encode_rows(self, block: Block) -> Array:
        """Return each row's category index, or -1 for a row outside the target."""
        raise NotImplementedError


class CategoricalMargin(TargetMargin):
    labels: tuple[tuple[str, ...], ...]  # for each category, one label per column

    def encode_rows(self, block: Block) -> Array:
        row_hashes = np.zeros(len(block), np.uint64)
        category_hashes = np.zeros(len(self.labels), np.uint64)
        for column, target_labels in zip(self.columns, zip(*self.labels, strict=True), strict=True):
            codes = {normalise_label(label): code for code, label in enumerate(target_labels)}
            labels = block.labels[column]
            row_codes = labels.recode(
                {level: codes.get(normalise_label(level), -1) for level in labels.get_observed_levels()}
            )
            category_codes = np.array([codes[normalise_label(label)] for label in target_labels], np.uint64)
            row_hashes = mix_bits(row_hashes + row_codes.astype(np.uint64))
            category_hashes = mix_bits(category_hashes + category_codes)
        order = np.argsort(category_hashes)
        return np.append(order, -1)[find_key_indices(category_hashes[order], row_hashes)]


class BinnedMargin(TargetMargin):
    edges: Array  # the interior edges of right-closed bins
    minimum: float
    maximum: float

    @property
    def request(self) -> ColumnRequest:
        return ColumnRequest(self.columns)

    def encode_rows(self, block: Block) -> Array:
        values = block.numbers[self.columns[0]]
        return np.where((values < self.minimum) | (values > self.maximum), -1, np.searchsorted(self.edges, values))


def normalise_label(label: str) -> str | float:
    """Map 1, 1.0 and true to one category. Long numbers stay text, since floats could merge distinct ones."""
    value = parse_numeric_label(label)
    return value if value is not None and abs(value) < 1e15 else label


def check_category_count(count: int) -> None:
    if count > MAX_CATEGORIES:
        raise InputError(
            _(
                "The target has more categories than the limit of {limit}. Merge some, or choose fewer columns with "
                "target_columns=.",
                limit=f"{MAX_CATEGORIES:,}",
            )
        )


def is_share_mapping(target: Any) -> bool:
    """Distinguish a mapping of columns to shares from a table given as a mapping of columns to values."""
    if not isinstance(target, Mapping):
        return False
    return not target or any(isinstance(value, Mapping) for value in target.values())


def parse_margins(target: Mapping[str, Any], table: Table) -> list[TargetMargin]:
    if not target or not all(isinstance(shares, Mapping) for shares in target.values()):
        raise InputError(_("target takes a table of inputs, or for each column a mapping of its categories to shares."))
    return [_parse_margin(resolve_column(name, table), shares) for name, shares in target.items()]


def _parse_margin(column: str, share_by_label: Mapping[Any, Any]) -> TargetMargin:
    check_category_count(len(share_by_label))
    labels = [format_label(label) for label in share_by_label]
    if len({normalise_label(label) for label in labels}) < len(labels):
        raise InputError(_("The target names a category of {name} twice. Give each one share.", name=column))
    parsed_shares = [parse_numeric_label(str(share)) for share in share_by_label.values()]
    for label, share in zip(labels, parsed_shares, strict=True):
        if share is None or not 0 <= share < math.inf:
            raise InputError(
                _("The target share of {label} in {name} must be a number from 0 to 1.", label=label, name=column)
            )
    shares = np.array(parsed_shares, dtype=np.float64)
    if abs(shares.sum() - 1) > _SHARE_SUM_TOLERANCE:
        raise InputError(
            _(
                "The target shares of {name} sum to {total}, not 1. Give the share of every category in use.",
                name=column,
                total=f"{shares.sum():g}",
            )
        )
    names = tuple(label for label, share in zip(labels, shares, strict=True) if share > 0)
    return CategoricalMargin((column,), names, shares[shares > 0] / shares.sum(), tuple((name,) for name in names))

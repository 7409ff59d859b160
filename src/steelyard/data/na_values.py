"""The `na_values` option: further cells that mean "missing"."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np

from steelyard.data.table import Block, Labels, format_label
from steelyard.errors import InputError
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _


class NaValues(FrozenDataclass):
    """A cell is missing if its text is in `texts`, or if it is a number in `numbers`: -999 also matches -999.0."""

    texts: frozenset[str] = frozenset()
    numbers: tuple[float, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.texts)

    def mask_block(self, block: Block, temporal_names: Collection[str] = ()) -> None:
        """Mark the matching values of a decoded block as missing. Columns in `temporal_names` hold day counts."""
        for name, values in block.numbers.items():
            if name not in temporal_names and (is_missing := np.isin(values, self.numbers)).any():
                block.numbers[name] = np.where(is_missing, np.nan, values)
                if name in block.literals:
                    block.literals[name] = np.where(is_missing, np.array(None), block.literals[name])
        for name, labels in block.labels.items():
            block.labels[name] = mask_labels(labels, self.texts)


def mask_labels(labels: Labels, missing_levels: frozenset[str]) -> Labels:
    """Return `labels` without `missing_levels`, whose rows become missing."""
    if missing_levels.isdisjoint(labels.levels):
        return labels
    levels = tuple(level for level in labels.levels if level not in missing_levels)
    return Labels(labels.recode({level: code for code, level in enumerate(levels)}), levels)


def parse_na_values(value: Any) -> NaValues:
    """Validate the option, which is a string, a number, or a collection of them."""
    if value is None:
        return NaValues()
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist()
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | dict) else [value]
    if not all(isinstance(item, str | Real) for item in items):
        raise InputError(_('na_values is {value}. Give strings or numbers, as in ["***", -999].', value=repr(value)))
    texts = frozenset(format_label(item).strip() for item in items)
    numbers = []
    for text in sorted(texts):
        with suppress(ValueError):
            numbers.append(float(text))
    return NaValues(texts, tuple(numbers))

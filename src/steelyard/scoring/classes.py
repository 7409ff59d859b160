"""The levels of categorical columns, and their matching to the classes of a prediction."""

from collections.abc import Collection, Sequence

import numpy as np

from steelyard.data.columns import parse_numeric_label
from steelyard.data.table import Array, Block, ColumnRequest, format_label
from steelyard.errors import InputError, suggest_choices
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list
from steelyard.objective.bound_objective import BoundObjective

MAX_LEVELS = 2_000
MAX_PENALIZED_LEVELS = 2_000_000
_PROBABILITY_TOLERANCE = 5e-7  # per class: the error of rounding to six decimals, which also covers float32
_FLOAT32_ERROR = 1e-7
_ANY_SHARE = 0.5  # represents every value strictly between 0 and 1
_ROUNDED_DECIMALS = range(2, 6)  # with one decimal, rounding cannot be told from a missing class


class _LevelSet[Level](FrozenDataclass):
    """The distinct values of a column. Every merge checks `limit`, which bounds the cost of the next."""

    column: str
    levels: set[Level]
    limit: int = MAX_LEVELS
    is_unpenalized_term: bool = False

    def __post_init__(self) -> None:
        if len(self.levels) <= self.limit:
            return
        if self.is_unpenalized_term:
            raise InputError(
                _(
                    "Column {name} has more categories than the limit of {limit}. Absorb it, as in y ~ x | {name}, "
                    "add a penalty such as ridge(0.1), or merge rare categories.",
                    name=self.column,
                    limit=self.limit,
                )
            )
        raise InputError(
            _(
                "Column {name} has more categories than the limit of {limit}. Merge rare categories, or omit "
                "the column.",
                name=self.column,
                limit=self.limit,
            )
        )

    def __add__(self, other: _LevelSet[Level]) -> _LevelSet[Level]:
        self.levels.update(other.levels)  # in place, so that a merge costs only as much as `other` is large
        return _LevelSet(self.column, self.levels, self.limit, self.is_unpenalized_term)


def match_label(label: str, choices: Collection[str]) -> str | None:
    """Return the choice that equals `label`, as text or else as a number or Boolean. Return None if there is none."""
    if label in choices:
        return label
    value = parse_numeric_label(label)
    if value is None:
        return None
    return next((choice for choice in choices if parse_numeric_label(choice) == value), None)


def resolve_level(label: str, name: str, levels: Sequence[str]) -> str:
    """Return the level of category `name` that `label` matches. Raise `InputError` if there is none."""
    level = match_label(label, levels)
    if level is None:
        hint = suggest_choices(label, levels)
        raise InputError(_("Column {name} never has the label {label}. {hint}", name=name, label=label, hint=hint))
    return level


def find_levels(
    bound_objective: BoundObjective,
    columns: Sequence[str],
    extra_columns: ColumnRequest = ColumnRequest(),
    limit: int = MAX_LEVELS,
    is_unpenalized_term: bool = False,
) -> dict[str, list[str]]:
    """Return the sorted levels of each column, among the records that remain when `extra_columns` are read too."""

    def collect_levels(block: Block) -> dict[str, _LevelSet[str]]:
        return {
            column: _LevelSet(column, block.labels[column].get_observed_levels(), limit, is_unpenalized_term)
            for column in columns
        }

    dataset = bound_objective.open_dataset(extra_columns | ColumnRequest(labels=tuple(columns)))
    level_sets = dataset.without_digest().map_reduce(collect_levels)
    return {
        column: sort_levels(level_sets[column].levels, bound_objective.table.get_level_order(column))
        for column in columns
    }


def find_integer_levels(bound_objective: BoundObjective, column: str) -> list[str]:
    """Return the sorted classes of a numeric column, whose values must be integers or shares of two classes."""
    loss = bound_objective.loss

    def collect_values(block: Block) -> _LevelSet[float]:
        values = block.numbers[column]
        counts = {level: np.count_nonzero(values == level) for level in (0.0, 1.0)}
        if sum(counts.values()) == len(values):  # avoids a sort
            return _LevelSet(column, {level for level, count in counts.items() if count})
        is_share = (values > 0) & (values < 1)
        is_valid = is_share | (values == np.rint(values))
        loss.check_domain(is_valid, values, block, _("outcomes of 0 or 1, or numbered classes"))
        return _LevelSet(column, set(np.unique(np.where(is_share, _ANY_SHARE, values))[: MAX_LEVELS + 1].tolist()))

    level_set = bound_objective.open_dataset(ColumnRequest((column,))).without_digest().map_reduce(collect_values)
    if _ANY_SHARE in level_set.levels:  # the loss then rejects any value outside [0, 1]
        return ["0", "1"]
    return [format_label(value) for value in sorted(level_set.levels)]


def sort_levels(levels: Collection[str], declared_order: Sequence[str] = ()) -> list[str]:
    """Sort levels in their declared order, or else numerically if all are numbers, or else as text."""
    if declared_order:
        return [level for level in declared_order if level in levels]
    ordered = sorted(levels)
    values = {level: value for level in ordered if (value := parse_numeric_label(level)) is not None}
    if len(values) == len(ordered):
        ordered.sort(key=values.__getitem__)
    return ordered


def resolve_positive_label(positive: str, column: str, levels: Sequence[str]) -> str:
    """Return the level that matches `positive`.

    A sample of negatives only is valid, so `positive` may be absent if there is one level, unless they differ only
    in case.
    """
    if len(levels) > 1 or levels[0].casefold() == positive.casefold():
        return resolve_level(positive, column, levels)
    return match_label(positive, levels) or positive


def build_missing_positive_error(column: str, loss_name: str, levels: Sequence[str]) -> InputError:
    return InputError(
        _(
            'Column {name} contains labels. Specify the positive class, as in {loss}(positive="{label}").',
            name=column,
            loss=loss_name,
            label=levels[-1],
        )
    )


def encode_classes(block: Block, column: str, classes: Sequence[str]) -> Array:
    """Return the index in `classes` of each record's label."""
    labels = block.labels[column]
    levels = labels.levels if len(labels.levels) <= len(classes) else labels.get_observed_levels()
    matches = {level: match_label(level, classes) for level in levels}
    indices = labels.recode({level: classes.index(match) for level, match in matches.items() if match is not None})
    if indices.min() < 0:
        unmatched = indices.argmin()
        raise InputError(
            _(
                "Row {row} has the label {label}, which has no column of probabilities. There are columns for: "
                "{classes}.",
                row=block.format_row(unmatched),
                label=labels.levels[labels.codes[unmatched]],
                classes=format_list(classes, 20),
            )
        )
    return indices


def check_probability_sums(probabilities: Array, block: Block) -> None:
    """Require each column of the classes × records array to sum to 1, within the rounding of its decimals."""
    sums = probabilities.sum(axis=0)
    is_invalid = np.abs(sums - 1) > _PROBABILITY_TOLERANCE * len(probabilities)
    if is_invalid.any():
        is_invalid &= np.abs(sums - 1) > (_estimate_rounding_error(probabilities) + _FLOAT32_ERROR) * len(probabilities)
    if is_invalid.any():
        index = is_invalid.argmax()
        raise InputError(
            _(
                "The probabilities in row {row} sum to {total}, not 1. Give a column for every class, with at least "
                "two decimals.",
                row=block.format_row(index),
                total=f"{sums[index]:.8g}",
            )
        )


def _estimate_rounding_error(probabilities: Array) -> float:
    """Return half a unit in the last decimal that any probability uses, or 0 if they are not rounded."""
    for decimals in _ROUNDED_DECIMALS:
        if np.abs(probabilities - probabilities.round(decimals)).max() <= _FLOAT32_ERROR:
            return 0.5 * 10.0**-decimals
    return 0.0

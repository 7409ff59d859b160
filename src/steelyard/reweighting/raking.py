"""Reweight the sample to the target's margins: post-stratification for one margin, raking for several.

A cell is a combination of one category from each margin. Its key is its flat index in the contingency table.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.errors import InputError
from steelyard.execution.key_index import find_key_indices
from steelyard.formatting import format_percent
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list
from steelyard.inference.keyed_sums import KeyedSums, merge_keyed_sums, sum_by_key
from steelyard.results.risk import TargetShare
from steelyard.reweighting.loss_stream import LossBlock, LossStream
from steelyard.reweighting.margins import TargetMargin, check_category_count

_MAX_MARGINS = 30
_MAX_ITERATIONS = 2000
_TOLERANCE = 1e-12
_ACCEPTABLE_ERROR = 1e-3  # convergence is sublinear if the solution has a cell of weight 0
_MAX_LEVERAGE = 0.2


class Raking(FrozenDataclass):
    margins: Sequence[TargetMargin]
    cell_keys: Array  # of the non-empty cells, sorted
    cell_factors: Array
    cell_shares: Array  # of the total weight, after raking
    target_shares: list[TargetShare]

    def compute_factors(self, block: Block) -> Array:
        """Return the factor of each row's cell, or 0 outside the target."""
        indices = find_key_indices(self.cell_keys, _encode_cells(self.margins, block))
        return np.where(indices >= 0, self.cell_factors[indices], 0.0)

    def reweight_rows(self, rows: LossBlock) -> LossBlock:
        """Apply each cell's factor, and drop the rows outside the target."""
        factors = self.compute_factors(rows.block)
        rows, factors = rows.select_rows(factors > 0), factors[factors > 0]
        return replace(rows, weights=factors if rows.weights is None else factors * rows.weights)


def _get_table_shape(margins: Sequence[TargetMargin]) -> tuple[int, ...]:
    return tuple(len(margin.category_names) for margin in margins)


def _encode_cells(margins: Sequence[TargetMargin], block: Block) -> Array:
    """Return each row's cell key, or -1 for a row outside the target."""
    codes = np.array([margin.encode_rows(block) for margin in margins])
    keys = np.ravel_multi_index(tuple(codes), _get_table_shape(margins), mode="clip")
    return np.where(codes.min(axis=0) < 0, -1, keys)


def _sum_by_cell(
    stream: LossStream, margins: Sequence[TargetMargin], get_values: Callable[[LossBlock], Array]
) -> KeyedSums:
    block_sums = stream.map_blocks(lambda rows: sum_by_key(_encode_cells(margins, rows.block), get_values(rows)))
    return merge_keyed_sums(block_sums)


def rake_to_margins(stream: LossStream, margins: Sequence[TargetMargin]) -> Raking:
    """Find a weight factor for each cell, such that the weighted sample has the shares of every margin."""
    shape = _get_table_shape(margins)
    check_category_count(sum(shape))
    if math.prod(shape) >= 1 << 62 or len(margins) > _MAX_MARGINS:
        raise InputError(_("The target has too many columns to match at once. Choose fewer with target_columns=."))

    def get_weights_and_counts(rows: LossBlock) -> Array:
        ones = np.ones(len(rows))
        return np.array([rows.apply_weights(ones), ones if rows.counts is None else rows.counts])

    keys, (weights, counts) = _sum_by_cell(stream, margins, get_weights_and_counts)
    total_weight = weights.sum()
    in_target = keys >= 0
    keys, weights, counts = keys[in_target], weights[in_target], counts[in_target]
    margin_codes = np.unravel_index(keys, shape)
    target_shares = []
    for margin, codes, size in zip(margins, margin_codes, shape, strict=True):
        category_counts = np.bincount(codes, counts, size)
        sample_shares = np.bincount(codes, weights / total_weight, size)
        _check_support(margin, category_counts)
        categories = zip(margin.category_names, category_counts, sample_shares, margin.shares, strict=True)
        target_shares += [
            TargetShare(column=margin.title, category=name, n=int(count), sample=float(sample), target=float(target))
            for name, count, sample, target in categories
        ]
    cell_shares = _fit_cell_shares(weights / weights.sum(), margins, margin_codes)
    return Raking(margins, keys, cell_shares / weights, cell_shares, target_shares)


def _check_support(margin: TargetMargin, category_counts: Array) -> None:
    empty_indices = np.flatnonzero(category_counts == 0)
    if len(empty_indices):
        raise InputError(
            _(
                "The target gives {share} to {name} = {labels}, but the sample has no held-out record there, so the "
                "loss cannot be estimated. Collect such records, or remove these categories from target=.",
                share=format_percent(margin.shares[empty_indices].sum()),
                name=margin.title,
                labels=format_list(f'"{margin.category_names[index]}"' for index in empty_indices),
            )
        )


def _fit_cell_shares(shares: Array, margins: Sequence[TargetMargin], margin_codes: Sequence[Array]) -> Array:
    """Iterative proportional fitting (Deming and Stephan, 1940)."""
    coded_margins = list(zip(margins, margin_codes, strict=True))
    for _iteration in range(_MAX_ITERATIONS):
        for margin, codes in coded_margins:
            shares = (shares * (margin.shares / np.bincount(codes, shares))[codes]).clip(1e-100)
        errors = [np.abs(np.bincount(codes, shares) - margin.shares) for margin, codes in coded_margins]
        worst = int(np.argmax([error.max() for error in errors]))
        if errors[worst].max() < _TOLERANCE:
            break
    if errors[worst].max() < _ACCEPTABLE_ERROR:
        return shares
    margin, category = margins[worst], int(errors[worst].argmax())
    raise InputError(
        _(
            'No weights on these records meet all the margins of the target at once: {name} = "{label}" misses its '
            "share of {share}. The sample lacks some combinations of categories. Collect them, or use fewer margins.",
            name=margin.title,
            label=margin.category_names[category],
            share=format_percent(margin.shares[category]),
        )
    )


class MarginRegression(FrozenDataclass):
    """The losses regressed on the margins. Only the residuals add to a raked mean's variance.

    See Deville and Särndal (1992).
    """

    raking: Raking
    fitted: Array  # centred; shape (candidates, cells)
    cell_leverage: Array  # per unit of weight

    def predict_rows(self, rows: LossBlock) -> tuple[Array, Array]:
        """Return each row's fitted losses and leverage."""
        indices = np.searchsorted(self.raking.cell_keys, _encode_cells(self.raking.margins, rows.block))
        leverage = self.cell_leverage[indices] * rows.weights
        is_adjusted = leverage <= _MAX_LEVERAGE  # the residuals of a small category underestimate its variance
        return self.fitted[:, indices] * is_adjusted, leverage * is_adjusted


def regress_on_margins(raked_stream: LossStream, raking: Raking, means: Array) -> MarginRegression:
    """Weighted least squares of the centred losses on the indicator columns of every margin."""
    margins = raking.margins
    _keys, cell_sums = _sum_by_cell(
        raked_stream, margins, lambda rows: rows.apply_weights(rows.losses - means[:, None])
    )
    shape = _get_table_shape(margins)
    offsets, column_count = np.cumsum([0, *shape[:-1]]), sum(shape)
    # For each margin and cell, the index of the indicator column that is 1.
    indicators = np.array(np.unravel_index(raking.cell_keys, shape)) + offsets[:, None]
    gram = np.zeros((column_count, column_count))
    right_hand_side = np.zeros((column_count, len(means)))
    for columns in indicators:
        np.add.at(right_hand_side, columns, cell_sums.T)
        np.add.at(gram, (columns, indicators), raking.cell_shares)
    scale = np.sqrt(np.outer(gram.diagonal(), gram.diagonal()))
    inverse = np.linalg.pinv(gram / scale, rcond=1e-10, hermitian=True) / scale
    coefficients = inverse @ right_hand_side
    fitted = sum(coefficients[columns] for columns in indicators)
    leverage = np.sum([inverse[columns, indicators].sum(axis=0) for columns in indicators], axis=0)
    return MarginRegression(raking, np.transpose(fitted), leverage)

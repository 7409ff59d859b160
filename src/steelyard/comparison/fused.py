"""A fused kernel that computes every candidate's Σ w·loss and the records' digest in one read of a block."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset
from steelyard.execution.digest import split_hash_multipliers
from steelyard.execution.digest_kernels import hash_float, sum_hashes
from steelyard.execution.hashing import INITIAL_HASH_STATE
from steelyard.execution.strided import make_columns_contiguous
from steelyard.expressions.ast import Column
from steelyard.frozen import FrozenDataclass
from steelyard.jit.arrays import as_kernel_array, broadcast_to_rows
from steelyard.jit.compiling import register_formula
from steelyard.jit.decorators import add_reassociated, jitable, jitable_fastmath, kernel
from steelyard.objective.aggregates import Aggregate
from steelyard.objective.losses.base import Loss
from steelyard.scoring.loss_sums import LossSums
from steelyard.scoring.prediction import Prediction
from steelyard.scoring.scorer import PredictionPair

_COLUMNS_PER_CALL = 24  # fixed, because Numba compiles once for each tuple length
_UNROLL_FACTOR = 4  # columns per loop over the rows, which share the loads of outcomes, weights and row hashes


@jitable_fastmath
def _add_product(total: float, left: float, right: float) -> float:
    """As `add_reassociated`, in one fused multiply-add."""
    return total + left * right


@jitable
def _initialise_hashes(row_hashes: Array, actual: Array, weights: Array, multipliers: Array) -> tuple[float, float]:
    """Hash the outcomes and weights into `row_hashes`, and return Σ w and Σ w·actual².

    Σ w is not finite unless every weight is positive and finite.
    """
    weight_sum = outcome_squares = 0.0
    actual_multiplier, weight_multiplier = multipliers[0], multipliers[1]
    for row in range(len(row_hashes)):
        row_hashes[row] = (
            INITIAL_HASH_STATE
            + hash_float(actual[row]) * actual_multiplier
            + hash_float(weights[row]) * weight_multiplier
        )
        weight_sum = add_reassociated(weight_sum, weights[row] if weights[row] > 0 else np.inf)
        outcome_squares = add_reassociated(outcome_squares, weights[row] * actual[row] * actual[row])
    return weight_sum, outcome_squares


@cache
def _compile_kernel(formula: Callable[..., Any]) -> Callable[..., tuple[float, float, float, Any]]:
    formula_code = register_formula(formula)

    def sum_losses(
        row_arrays: tuple[Array, Array, Array],
        columns: Any,
        start: int,
        all_multipliers: Array,
        settings: Any,
        all_totals: Array,
    ) -> tuple[float, float, float, Any]:
        """Write the totals of `columns` into `all_totals`, from index `start`.

        The first call also initialises the row hashes and the last call sums them, because every return to Python
        waits for the GIL.
        """
        formula_code  # noqa: B018 (captured, so that Numba's cache key depends on it)
        row_hashes, actual, weights = row_arrays
        weight_sum = outcome_squares = 0.0
        if start == 0:
            weight_sum, outcome_squares = _initialise_hashes(row_hashes, actual, weights, all_multipliers)
            if not weight_sum < np.inf:
                return 0.0, weight_sum, 0.0, np.uint64(0)
        multipliers = all_multipliers[2 + start :]
        totals = all_totals[start : start + _COLUMNS_PER_CALL]
        prediction_sum = 0.0  # finite only if every prediction is finite
        for i in range(0, len(totals), _UNROLL_FACTOR):
            column0, column1, column2, column3 = columns[i], columns[i + 1], columns[i + 2], columns[i + 3]
            m0, m1, m2, m3 = multipliers[i], multipliers[i + 1], multipliers[i + 2], multipliers[i + 3]
            total0 = total1 = total2 = total3 = 0.0
            for row in range(len(row_hashes)):
                p0, p1, p2, p3 = column0[row], column1[row], column2[row], column3[row]
                outcome, weight = actual[row], weights[row]
                prediction_sum = add_reassociated(prediction_sum, (p0 + p1) + (p2 + p3))
                row_hashes[row] += hash_float(p0) * m0 + hash_float(p1) * m1 + hash_float(p2) * m2 + hash_float(p3) * m3
                total0 = _add_product(total0, formula(outcome, p0, *settings), weight)
                total1 = _add_product(total1, formula(outcome, p1, *settings), weight)
                total2 = _add_product(total2, formula(outcome, p2, *settings), weight)
                total3 = _add_product(total3, formula(outcome, p3, *settings), weight)
            totals[i], totals[i + 1], totals[i + 2], totals[i + 3] = total0, total1, total2, total3
        is_last_call = start + _COLUMNS_PER_CALL >= len(all_totals)
        return prediction_sum, weight_sum, outcome_squares, sum_hashes(row_hashes) if is_last_call else np.uint64(0)

    sum_losses.__qualname__ = f"sum_losses_{formula.__qualname__}"
    return kernel(sum_losses)


class _FusedSummariser(FrozenDataclass):
    loss: Loss
    aggregator: Aggregate
    actual_column: str
    prediction_columns: tuple[str, ...]
    candidate_count: int
    hash_multipliers: Array  # for the outcome, the weights, and then each prediction column

    def __call__(self, block: Block) -> tuple[LossSums, float, int] | None:
        """Return the sums, Σ w and the hash sum, or None if a value is invalid, which the NumPy path then handles."""
        loss, row_count = self.loss, len(block)
        make_columns_contiguous(block)
        columns = [block.numbers[name] for name in self.prediction_columns]
        if len({column.flags.num for column in columns}) > 1 or not columns[0].flags.c_contiguous:
            columns = list(map(as_kernel_array, columns))  # Numba needs a homogeneous tuple
        actual = as_kernel_array(block.numbers[self.actual_column])
        row_arrays = (np.empty(row_count, dtype=np.uint64), actual, broadcast_to_rows(block.weights, row_count, 1.0))
        totals = np.empty(len(self.hash_multipliers) - 2)

        sum_losses = _compile_kernel(loss.formula)
        partial_sums = []
        for start in range(0, len(columns), _COLUMNS_PER_CALL):
            batch = columns[start : start + _COLUMNS_PER_CALL]
            batch += [batch[0]] * (_COLUMNS_PER_CALL - len(batch))
            partial_sums.append(
                sum_losses(row_arrays, tuple(batch), start, self.hash_multipliers, loss.float_settings, totals)
            )
        prediction_sum, weight_sum, outcome_squares, hash_sum = map(sum, zip(*partial_sums, strict=True))

        if not abs(prediction_sum + weight_sum + outcome_squares + sum(totals.tolist())) < np.inf:
            return None
        try:
            loss.check_actual(actual, block)
            if loss.restricts_predictions:
                for column in columns:
                    loss.check_predicted(column, block)
        except InputError:
            return None
        sums = LossSums(
            self.aggregator,
            total=totals[None, : self.candidate_count],
            weight=np.array([weight_sum if block.denominators is None else block.denominators.sum()]),
            count=np.array([row_count]),
            outcome_squares=np.array([0.0 if loss.is_classification else outcome_squares]),
        )
        return sums, weight_sum, hash_sum


def build_fused_summariser(
    pairs: Sequence[PredictionPair], aggregator: Aggregate, dataset: Dataset
) -> _FusedSummariser | None:
    """Return None unless the outcome and all predictions are plain columns, and the pass reads no others."""
    request, weights = dataset.request, dataset.weights
    if not pairs or request.labels or pairs[0].series_errors is not None:
        return None
    actual = pairs[0].actual
    if type(actual) is not Column:
        return None
    names = []
    for pair in pairs:
        tree = pair.prediction.trees[0]
        if type(tree) is not Column or pair.prediction != Prediction(pair.prediction.name, (tree,)):
            return None
        if pair.custom_loss is not None or pair.actual != actual:
            return None
        names.append(tree.name)
    if type(dataset.denominator) is Column:
        names.append(dataset.denominator.name)  # only to hash it; its total is discarded
    weight_column = weights.name if type(weights) is Column else None
    padding = [None] * (-len(names) % _UNROLL_FACTOR)
    multipliers, unread_columns = split_hash_multipliers(request, [actual.name, weight_column, *names, *padding])
    if unread_columns:
        return None
    return _FusedSummariser(pairs[0].loss, aggregator, actual.name, tuple(names), len(pairs), multipliers)

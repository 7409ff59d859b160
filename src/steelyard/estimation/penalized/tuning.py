"""The default strengths of a path, and the loss at each strength on held-out records."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import batched
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.column_moments import ColumnMoments
from steelyard.design.moments import CrossProducts
from steelyard.estimation.penalized.setup import PenalizedSetup
from steelyard.estimation.penalized.solve import build_start, map_minima, smooth_if_needed
from steelyard.execution.dataset import Dataset
from steelyard.execution.reduction import merge_summaries
from steelyard.inference.dependence import resolve_dependence
from steelyard.models.build_problem import bind_outcomes
from steelyard.models.specification import FitSpecification
from steelyard.problems.penalized.build import compute_moments
from steelyard.problems.penalized.problem import PenalizedProblem
from steelyard.resampling.folds import Folds, make_folds
from steelyard.solvers.penalized.smoothing import remove_smoothing
from steelyard.solvers.penalized.working_set import minimise_one
from steelyard.tolerances import FIRST_STRENGTH_MARGIN, MOMENTS_ROUNDING, SUM_ROUNDING, TAIL_STRENGTH_MARGIN
lazy from steelyard.estimation.penalized.tail import reweight_at_minimum, score_tail_folds

# The least lasso strength relative to the largest, as in glmnet (Friedman, Hastie and Tibshirani 2010).
_TALL_STRENGTH_RATIO, _WIDE_STRENGTH_RATIO = 1e-4, 1e-2
_RIDGE_RANGE = 1e3, 1e-4  # of the penalty's curvature, relative to that of the loss
_FOLD_ACCURACY = 100.0  # A fold's fit needs no certificate.
_MAX_SCORED_POINTS = 16
_MIN_PART_ROWS, _MAX_PRODUCT_CELLS = 1_000, 1 << 23  # to merge the cross-products of folds, and to hold them all


class StrengthLosses(NamedTuple):
    values: list[float]  # for each strength
    fold_count: int


def choose_strengths(setup: PenalizedSetup, count: int) -> tuple[list[float], Array]:
    """Return geometric strengths from one that removes every term, and the optimum there without the constraints."""
    unit_l1, unit_l2 = setup.unit_weights
    is_varied = setup.is_movable & ((unit_l1 > 0) | (unit_l2 > 0))
    upper = np.where(setup.is_movable & ~is_varied, np.inf, 0.0)
    regularizer = setup.build_regularizer(0.0)._replace(lower=-upper, upper=upper, constraints=None)
    start = build_start(setup, regularizer)
    if not setup.is_additive:
        strengths = choose_strengths(reweight_at_minimum(setup, regularizer, start), count)[0]
        return [strength * (1 + TAIL_STRENGTH_MARGIN) for strength in strengths], start
    problem = smooth_if_needed(setup.problem, start)
    point, evaluation, _multipliers = minimise_one(problem, regularizer, start)

    slopes = np.maximum(np.abs(evaluation.gradient) - regularizer.l1, 0)
    largest = float(np.max(slopes / unit_l1, where=is_varied & (unit_l1 > 0), initial=0.0))
    ratio = _TALL_STRENGTH_RATIO if problem.row_count > problem.width else _WIDE_STRENGTH_RATIO
    limits = [largest * (1 + FIRST_STRENGTH_MARGIN), largest * ratio] if largest > 0 else []
    if (is_ridge := is_varied & (unit_l1 == 0)).any():
        norms, means, _errors = problem.columns
        squares = np.tile(norms**2 - means**2 * problem.total_weight, problem.output_count)
        # The curvature of the parabola that has the loss's value and slope, since a loss may have none of its own.
        curvatures = (evaluation.slope_squares / (4 * np.float64(evaluation.total)) * squares / unit_l2)[is_ridge]
        limits += [_RIDGE_RANGE[0] * curvatures.max(), _RIDGE_RANGE[1] * float(np.median(curvatures))]
    limits = [limit for limit in limits if 0 < limit < np.inf] or [1.0, ratio]  # else no strength changes the fit
    return np.geomspace(max(limits), min(limits), count).tolist(), point


def cross_validate_strengths(
    specification: FitSpecification, dataset: Dataset, problem: PenalizedProblem, strengths: Sequence[float]
) -> StrengthLosses:
    """Fit the decreasing `strengths` to each fold's training records, with those records' own scales.

    `problem` is that of all the records.
    """
    table, aggregator = dataset.table, specification.bound_objective.objective.aggregator
    dependence = resolve_dependence(table, specification.cluster, specification.time, independent=False)
    outcome = specification.model.outcome_request
    folds = make_folds(dataset, outcome, dependence, specification.folds, specification.seed)
    parts = {fold: _select_fold(dataset, folds, fold) for fold in sorted(dataset.map_reduce(folds.find_distinct))}
    used_folds, products = [fold for fold in parts if fold >= 0], _compute_products(specification, problem, parts)
    held_out = [parts[fold] for fold in used_folds]

    def build_training(fold: int) -> PenalizedSetup:
        counts = moments = None
        if others := [other for other in folds.list_training_folds(fold) if other in products]:
            counts, summary = reduce(merge_summaries, ((parts[other].counts, products[other]) for other in others))
            moments = ColumnMoments.from_products(summary, counts.positive_count)
        records = dataset.filter_rows(folds.make_training_filter(fold), counts)
        return PenalizedSetup(specification, records, dataset.counts.total_weight, moments=moments)

    if aggregator.is_additive:
        scores = [_score_fold(build_training(fold), parts[fold], products.get(fold), strengths) for fold in used_folds]
        totals = np.sum(scores, axis=0)
    else:
        totals = np.array(score_tail_folds(zip(map(build_training, used_folds), held_out, strict=True), strengths))
    weight = sum(records.counts.denominator_total for records in held_out)
    count = sum(records.counts.complete_count for records in held_out)
    values = [aggregator.finish(total, weight, count) for total in np.nan_to_num(totals, nan=np.inf, posinf=np.inf)]
    return StrengthLosses(values, len(used_folds))


def _select_fold(dataset: Dataset, folds: Folds, fold: int) -> Dataset:
    return dataset.filter_rows(lambda block: folds.assign_rows(block) == fold)


def _compute_products(
    specification: FitSpecification, problem: PenalizedProblem, parts: dict[int, Dataset]
) -> dict[int, CrossProducts]:
    """Return the cross-products of each part, whose sums are those of the training sets, or none if they do not pay."""
    is_tall = problem.row_count >= _MIN_PART_ROWS * len(parts)
    if problem.products is None or not is_tall or problem.products.size * len(parts) > _MAX_PRODUCT_CELLS:
        return {}
    assert specification.model.layout is not None
    design, (loss, get_outcomes) = specification.model.layout.design, bind_outcomes(specification)
    moments = {fold: compute_moments(part, design, get_outcomes, loss, True) for fold, part in parts.items()}
    # A fold whose rows all have weight 0 or missing values is not a part, and yet it counts in a training set.
    if reduce(merge_summaries, (part.counts[:3] for part in parts.values())) != problem.batches.dataset.counts[:3]:
        return {}
    return {fold: one.products for fold, one in moments.items() if one.products is not None}


def _score_fold(
    training: PenalizedSetup, held_out: Dataset, products: CrossProducts | None, strengths: Sequence[float]
) -> list[float]:
    start = build_start(training, training.build_regularizer(strengths[0]))
    problem = smooth_if_needed(training.problem, start)
    points: Iterable[Array] = map_minima(
        lambda _strength, _regularizer, iterate: iterate.point, training, problem, strengths, start, _FOLD_ACCURACY
    )
    scorer = remove_smoothing(training.with_records(held_out))
    if products is not None:
        points, matrix = np.array(list(points)), training.shift_products(products)
        totals = np.array([evaluation.total for evaluation in replace(scorer, products=matrix).evaluate(points)])
        norms = np.sqrt(matrix.diagonal())
        if (SUM_ROUNDING * (np.abs(points) @ norms[:-1] + norms[-1]) ** 2 <= MOMENTS_ROUNDING * totals).all():
            return list(totals)  # Otherwise the residuals are so small that the products cancel.
    if held_out.table.in_memory and not held_out.options.get("executor"):  # Each pass would select the rows again.
        scorer = replace(scorer, batches=scorer.batches.cache_batches())
    return [
        evaluation.total
        for batch in batched(points, _MAX_SCORED_POINTS, strict=False)
        for evaluation in scorer.evaluate(np.array(batch))
    ]

"""Check the status, values and bound that a penalised fit claims."""

import math
from fractions import Fraction

from steelyard.certificates.bound import Bound
from steelyard.estimation.penalized.setup import NO_BOUND, PenalizedSetup
from steelyard.estimation.verify_claims import (
    UNDECLARED_DEPENDENCE,
    compare_figures,
    describe_unproved_status,
    describe_value_mismatch,
)
from steelyard.execution.dataset import Dataset
from steelyard.models.specification import FitSpecification
from steelyard.results.fit import Fit
lazy from steelyard.estimation.exact_problem import to_rational_array
lazy from steelyard.estimation.penalized.exact_problem import build_exact_problem, can_use_rationals
lazy from steelyard.estimation.penalized.tail_setup import PenalizedTailSetup


def find_penalized_failures(fit: Fit, specification: FitSpecification, dataset: Dataset) -> list[str]:
    not_proved = [describe_unproved_status(fit)]
    setup, strength = PenalizedSetup(specification, dataset), fit.strength or 0.0
    if fit.params is None or (setup.penalty.needs_strength and not 0 < strength < math.inf):
        return not_proved
    params: list[float | Fraction] = [*(fit.precise_params or fit.params).values()]
    if (precise := fit.certificate.precise) is not None and precise.multipliers is not None:
        dependent_indices = setup.list_dependent_indices() if fit.dependent else []
        bound, loss_total = _check_rationals(specification, dataset, params, precise.multipliers, dependent_indices)
    elif len(setup.dependent_columns) and not fit.dependent:
        return [UNDECLARED_DEPENDENCE]
    else:
        bound, loss_total = _check_floats(fit, setup, params, strength)
    if not bound.is_optimal:
        return not_proved
    for claimed, total in ((fit.loss_value, loss_total), (fit.penalty_value, bound.total - loss_total)):
        if claimed is None or not abs(claimed * setup.denominator - total) <= bound.tolerance:
            return [describe_value_mismatch(total / setup.denominator)]
    return compare_figures(fit, specification, dataset, bound, is_most_precise=True)


def _check_floats(
    fit: Fit, setup: PenalizedSetup, params: list[float | Fraction], strength: float
) -> tuple[Bound, float]:
    if (point := setup.read_point(params)) is None:
        return NO_BOUND
    if not setup.is_additive:
        return PenalizedTailSetup(setup).compute_bound(strength, point, fit.certificate)
    regularizer, max_gap = setup.build_regularizer(strength), (fit.gap or 0.0) * setup.denominator / 2
    return setup.compute_bound(setup.record_problem, regularizer, point, fit.certificate, None, max_gap)


def _check_rationals(
    specification: FitSpecification,
    dataset: Dataset,
    params: list[float | Fraction],
    multipliers: list[Fraction],
    dependent_indices: list[int],
) -> tuple[Bound, float]:
    if not can_use_rationals(specification, dataset):
        return NO_BOUND
    problem = build_exact_problem(specification, dataset, dependent_indices)
    return problem.compute_bound(to_rational_array(map(Fraction, params)), to_rational_array(multipliers))

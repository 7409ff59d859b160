"""The two bounds of a penalised fit under `max`, `cvar` or `worst_group`. No solver is used."""

import numpy as np

from steelyard.certificates.bound import Bound
from steelyard.certificates.penalized import compute_constraint_terms
from steelyard.certificates.tail import close_gap, evaluate_penalized_tail, scale_lower_bound
from steelyard.data.table import Array
from steelyard.estimation.penalized.setup import NO_BOUND, PenalizedSetup
from steelyard.estimation.tail.setup import TailSetup
from steelyard.problems.penalized.regularizer import Regularizer
from steelyard.results.fit import Certificate


class PenalizedTailSetup(TailSetup):
    def __init__(self, setup: PenalizedSetup) -> None:
        super().__init__(setup.specification, setup.dataset)
        self.setup = setup

    def compute_upper_bound(self, regularizer: Regularizer, point: Array) -> tuple[Bound, float, Array]:
        """Return the total at `point` with an infinite gap, the aggregate's part of it, and each record's loss."""
        problem, rows, distances = self.setup.problem, self.setup.constraint_rows, np.zeros(len(point))
        if rows:
            terms = compute_constraint_terms(rows, point, np.zeros(len(rows)), problem.norms)
            distances = distances + np.inf if terms is None else terms.distances
        bound, losses = evaluate_penalized_tail(problem, self.records, point, distances)
        penalty = regularizer.evaluate(point)
        error = regularizer.evaluate(np.abs(point) + distances) - penalty + self.setup.penalty_error * penalty
        return bound._replace(total=bound.total + penalty, error=bound.error + error), bound.total, losses

    def reweight_setup(self, factors: Array) -> PenalizedSetup:
        return PenalizedSetup(self.setup.specification, self.reweight_records(factors), source=self.setup)

    def compute_lower_bound(self, dual: PenalizedSetup, factors: Array, dual_bound: float, point: Array) -> float:
        """Convert `dual_bound`, which leaves out the columns that are dependent in the reweighted records alone.

        The optimum multiplies their errors by its parameters. Those differ from `point` by at most the condition number
        times both sets of residuals, which changes a squared loss by four times that share.
        """
        lower = scale_lower_bound(self.records, factors, dual_bound)
        if not (errors := dual.bound_null_errors(self.setup)).any():
            return lower
        bound = evaluate_penalized_tail(self.setup.problem, self.records, point, errors * np.abs(point))[0]
        return max(0.0, lower - bound.error - 4 * dual.null_condition * float(errors.max()) * bound.total)

    def compute_bound(self, strength: float, point: Array, certificate: Certificate) -> tuple[Bound, float]:
        """Return the bound that `certificate` proves, and the aggregate's total."""
        upper, loss_total, losses = self.compute_upper_bound(self.setup.build_regularizer(strength), point)
        if (reweighting := certificate.reweighting) is None:
            return close_gap(upper, 0.0), loss_total
        factors = self.compute_factors(losses, reweighting.threshold, reweighting.fractions)
        if not 0 < factors.max() < np.inf:
            return NO_BOUND
        dual = self.reweight_setup(factors)
        if (dual_point := dual.read_point(reweighting.params)) is None:
            return NO_BOUND
        regularizer = dual.build_regularizer(strength)
        bound = dual.compute_bound(dual.record_problem, regularizer, dual_point, certificate, None, 0.0)[0]
        claims = np.array([reweighting.total, reweighting.lower_bound])
        if not (np.abs(claims - bound.total) <= 2 * bound.tolerance).all():
            return NO_BOUND
        return close_gap(upper, self.compute_lower_bound(dual, factors, bound.lower, point)), loss_total

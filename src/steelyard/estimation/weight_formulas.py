"""A least-squares optimum as exact rational functions of the multiplier t on one group's weights.

The KKT system is linear in t. By Cramer's rule, each parameter and the minimum are ratios of two determinants,
which are polynomials in t.
"""

from typing import Any

import numpy as np
from flint import fmpq, fmpq_mat, fmpq_poly

from steelyard.data.table import Array
from steelyard.execution.dataset import Dataset
from steelyard.execution.exact import evaluate_exact_rows, read_exact_blocks
from steelyard.expressions.ast import ONE, ZERO, Node
from steelyard.expressions.polynomials import format_rational_function
from steelyard.expressions.rational import to_fraction, to_rational
from steelyard.models.specification import FitSpecification

MAX_PARAMETERS = 6
MAX_FORMULA_BITS = 1_500


def derive_weight_formulas(
    specification: FitSpecification, dataset: Dataset, indicator: Node
) -> tuple[dict[str, str], str] | None:
    """Return the formulas of the parameters and of the value, for the group where `indicator` is 1.

    Return None unless the problem is unpenalised, equality-constrained linear least squares with a unique optimum, and
    every formula is within the size limits.
    """
    model, aggregate = specification.model, specification.bound_objective.objective.aggregator
    is_sum = not (aggregate.epigraph or aggregate.is_tail or model.layout)  # a layout is that of a penalty
    if not specification.bound_objective.loss.is_least_squares or not is_sum or model.linear_form is None:
        return None
    if (
        not all(constraint.is_equality for constraint in specification.constraint_rows)
        or max(len(model.params), len(specification.constraint_rows)) > MAX_PARAMETERS
    ):
        return None
    pencil, total_weight = _build_kkt_pencil(specification, dataset, indicator)
    system_size = pencil.shape[1] - 1
    determinant = _interpolate_determinant(pencil[:, :system_size, :system_size])
    if determinant == 0:
        return None
    parameter_formulas = {}
    for index, name in enumerate(model.params):
        columns = list(range(system_size))
        columns[index] = system_size  # the right-hand side
        formula = _format_ratio(_interpolate_determinant(pencil[:, :system_size, columns]), determinant)
        if formula is None:
            return None
        parameter_formulas[name] = formula
    # The residual sum of squares is the Schur complement of the KKT matrix.
    denominator = determinant * aggregate.get_denominator(total_weight, dataset.counts.complete_count)
    value_formula = _format_ratio(_interpolate_determinant(pencil), denominator)
    if value_formula is None:
        return None
    return parameter_formulas, aggregate.format_transform(value_formula)


def _build_kkt_pencil(specification: FitSpecification, dataset: Dataset, indicator: Node) -> tuple[Array, Any]:
    """Return the bordered KKT matrix as pencil[0] + t·pencil[1], and the total weight as a polynomial in t.

    Rows and columns are ordered as the parameters, the constraints, and then the outcome.
    """
    model = specification.model
    assert model.linear_form is not None
    parameter_count = len(model.params)
    outcome_index = parameter_count + len(specification.constraint_rows)
    design_trees = [model.linear_form.coefficients.get(name, ZERO) for name in model.params]
    gram_indices = [*range(parameter_count), outcome_index]
    pencil = np.full((2, outcome_index + 1, outcome_index + 1), fmpq(0), dtype=object)
    weight_sums = [fmpq(0), fmpq(0)]
    for block in read_exact_blocks(dataset):
        outcome = evaluate_exact_rows(model.outcome, block) - evaluate_exact_rows(model.linear_form.offset, block)
        columns = np.array([*(evaluate_exact_rows(tree, block) for tree in design_trees), outcome])
        weights, in_group = evaluate_exact_rows(dataset.weights or ONE, block), evaluate_exact_rows(indicator, block)
        for power, masked_weights in enumerate((weights * (1 - in_group), weights * in_group)):
            pencil[power][np.ix_(gram_indices, gram_indices)] += (columns * masked_weights) @ columns.T
            weight_sums[power] += masked_weights.sum()
    for row, constraint in enumerate(specification.constraint_rows, parameter_count):
        for column, entry in [*constraint.coefficients.items(), (outcome_index, constraint.bound)]:
            pencil[0, row, column] = pencil[0, column, row] = to_rational(entry)
    return pencil, fmpq_poly(weight_sums)


def _interpolate_determinant(pencil: Array) -> Any:
    """Return det(pencil[0] + t·pencil[1]) as a polynomial, by solving a Vandermonde system at t = 0, 1, …"""
    nodes = range(pencil.shape[1] + 1)
    determinants = fmpq_mat([[fmpq_mat((pencil[0] + t * pencil[1]).tolist()).det()] for t in nodes])
    vandermonde = fmpq_mat([[t**power for power in nodes] for t in nodes])
    return fmpq_poly(vandermonde.solve(determinants).entries())


def _format_ratio(numerator: Any, denominator: Any) -> str | None:
    """Format a ratio of polynomials in lowest terms. Return None if it exceeds `MAX_FORMULA_BITS`."""
    divisor = numerator.gcd(denominator)
    if (denominator // divisor)(1) < 0:
        divisor = -divisor
    numerator_terms = [to_fraction(term) for term in (numerator // divisor).coeffs()]
    denominator_terms = [to_fraction(term) for term in (denominator // divisor).coeffs()]
    terms = numerator_terms + denominator_terms
    if sum(term.numerator.bit_length() + term.denominator.bit_length() for term in terms) > MAX_FORMULA_BITS:
        return None
    return format_rational_function(numerator_terms, denominator_terms)

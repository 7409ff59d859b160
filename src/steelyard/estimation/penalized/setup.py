"""A specification and its records as a penalised problem, and the check of a point of it. No solver is used."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import compress

import numpy as np

from steelyard.certificates.bound import Bound
from steelyard.certificates.penalized import (
    bound_penalized,
    compute_constraint_terms,
    evaluate_vertex,
    find_dependent_columns,
)
from steelyard.data.block_names import list_block_columns
from steelyard.data.table import Array
from steelyard.design.column_moments import ColumnMoments
from steelyard.design.coordinates import ExactVector, to_exact
from steelyard.design.linear_constraints import compute_parameter_bounds
from steelyard.design.moments import CrossProducts
from steelyard.design.segments import ExpressionSegment, LevelSegment
from steelyard.execution.dataset import Dataset, build_request
from steelyard.expressions.ast import ONE, Column, LabelTest, Node
from steelyard.expressions.printer import format_expression
from steelyard.models.build_problem import bind_outcomes
from steelyard.models.specification import FitSpecification
from steelyard.problems.penalized.build import build_penalized_problem
from steelyard.problems.penalized.problem import Evaluation, PenalizedProblem
from steelyard.problems.penalized.regularizer import Regularizer, SparseConstraints, compute_one_sided_slopes
from steelyard.problems.penalized.rows import BatchSource
from steelyard.results.fit import CenteredForm, Certificate
from steelyard.tolerances import EPS, MAX_LONG_SUM_ROUNDING, MAX_TAIL_CONDITION, SUM_ROUNDING
lazy from steelyard.design.preconditioning import count_null_columns, has_unresolved_terms

NO_BOUND = Bound(np.nan, np.inf), np.nan
_MAX_DIRECTION_CELLS = 5_000_000  # that a result saves


class PenalizedSetup:
    """Constructing it makes the first pass. Totals are those of the losses, so penalties include the denominator."""

    def __init__(
        self,
        specification: FitSpecification,
        dataset: Dataset,
        full_weight: float | None = None,
        source: PenalizedSetup | None = None,
        moments: ColumnMoments | None = None,
    ) -> None:
        """`full_weight` is that of all records, if `dataset` is a training fold, whose `moments` may be known.

        If `dataset` reweights the records of `source`, the loss is summed and the penalty is that of `source`.
        """
        self.specification, self.dataset = specification, dataset
        model, objective = specification.model, specification.bound_objective.objective
        assert model.layout is not None
        assert objective.active_penalty is not None
        layout = self.layout = model.layout
        self.penalty = objective.active_penalty
        width, coordinates = len(layout.is_indicator), layout.coordinates
        self.constraint_rows = [
            row._replace(coefficients={int(coordinates[index]): value for index, value in row.coefficients.items()})
            for row in specification.constraint_rows
        ]
        self._is_constrained = np.zeros(width * len(layout.prefixes), bool)
        self._is_constrained[[index for row in self.constraint_rows for index in row.coefficients]] = True
        can_shift = layout.intercept is not None and not self._is_constrained[width - 1 :: width].any()
        loss, get_outcomes = bind_outcomes(specification)
        self.problem, self._preparer, moments = build_penalized_problem(
            dataset, layout.design, model.outcome, get_outcomes, loss, len(layout.prefixes), can_shift, moments
        )
        self.initial_intercept = 0.0 if model.classes else float(moments.means[-1] - self._preparer.level)
        counts = dataset.counts
        self.denominator = objective.get_denominator(counts)
        self.is_additive = objective.aggregator.is_additive or source is not None
        if full_weight is not None and self.is_additive and not objective.aggregator.is_expectation:
            self.denominator *= counts.total_weight / full_weight  # a sum of fewer losses needs less penalty

        squares = moments.deviation_squares[:-1]
        self.scales = np.where(layout.is_indicator, 1.0, np.sqrt(squares / moments.total_weight))
        # The error of a standard deviation: from cancellation in its square, and from that of a derived column.
        scale_errors = (SUM_ROUNDING * moments.squares[:-1] + self.problem.columns.errors * np.sqrt(squares)) / squares
        is_scaled = layout.selections[[term.is_scaled for term in self.penalty.terms]].any(axis=0)
        self._relative_error = SUM_ROUNDING + min(moments.max_batch_rows * EPS / 2, MAX_LONG_SUM_ROUNDING)
        self._scale_error = 2 * float(
            scale_errors.max(where=is_scaled & (squares > 0) & ~layout.is_indicator, initial=0)
        )
        if source is not None:
            self.denominator, self.scales = source.denominator, source.scales
            self._scale_error = source.penalty_error

        self.is_parameter = np.zeros(len(self._is_constrained), bool)
        self.is_parameter[coordinates] = True
        is_free = ~np.any([*self.fixed_weights, *self.unit_weights], axis=0)
        if model.classes:  # only differences between classes matter, unless they are penalised
            self.is_parameter[:width] &= ~is_free[:width] | self._is_constrained[:width]
        is_free_column = (is_free & self.is_parameter & ~self._is_constrained).reshape(-1, width)[bool(model.classes) :]
        self._null_lines = find_dependent_columns(self.problem, is_free_column.all(axis=0))[0]
        self.null_condition = 0.0  # of the columns of `_null_lines`, in the records of `source`
        if source is not None and self._null_lines:
            is_involved = np.any([*self._null_lines.values()], axis=0)
            is_involved[-1] |= source.is_parameter[-1]  # the reweighted records may have another shift
            self.null_condition = find_dependent_columns(source.problem, is_involved)[1]
            if not self.null_condition <= MAX_TAIL_CONDITION:
                self._null_lines = source._null_lines
        if self._null_lines and self._has_unconfirmed_dependence(bool(is_free_column[:, -1].all()), source is not None):
            self._null_lines = {}
        self.dependent_columns = list(self._null_lines)
        self._is_unobserved = (
            is_free_column.all(axis=0) & ~layout.selections.any(axis=0) & (self.problem.norms[:width] == 0)
        )
        self.is_parameter.reshape(-1, width)[:, self.dependent_columns] = False

    def _has_unconfirmed_dependence(self, has_free_intercept: bool, is_charged: bool) -> bool:
        """Whether `_null_lines`, which hold in a norm, may not hold in every record to within its inputs' rounding.

        With `is_charged`, the bound is charged for their errors.
        """
        trees, dataset = list[Node](), self.dataset
        is_involved = np.any([*self._null_lines.values()], axis=0)
        for part in self.layout.design.segments:
            if isinstance(part, LevelSegment):
                trees += [LabelTest(part.name, label) for label in part.code_by_label]
            elif isinstance(part, ExpressionSegment):
                trees += part.trees
            elif is_involved[len(trees) :][: part.width].any():
                trees += map(Column, list_block_columns(part.name, part.width))
            else:
                trees += [ONE] * part.width
        involved = [*compress(trees, is_involved)]
        if (request := build_request(*involved)).numbers and not set(request.numbers) <= set(dataset.request.numbers):
            dataset = dataset.add_request(request)
        if (request.numbers or dataset.weights is not None) and not is_charged:  # a norm decides for plain indicators
            columns = [ONE, *involved] if has_free_intercept else involved
            if count_null_columns(dataset, columns) < len(self._null_lines):
                return True
        return has_unresolved_terms(dataset, trees, involved)

    def bound_null_errors(self, source: PenalizedSetup) -> Array:
        """For each column that is dependent here but not in `source`, bound its error relative to its norm there."""
        errors = np.zeros(self.problem.width)
        if columns := sorted(self._null_lines.keys() - source._null_lines.keys()):
            lines = np.array([self._null_lines[column] for column in columns])
            squares = self.problem.batches.map_reduce(lambda rows: rows.sum_weighted(rows.multiply(lines) ** 2))
            errors[columns] = np.sqrt(squares) + np.abs(lines) @ self.problem.columns.errors
            errors[columns] /= np.abs(lines[:, columns].diagonal()) * source.problem.columns.norms[columns]
        return np.tile(errors, self.problem.output_count)

    @property
    def penalty_error(self) -> float:
        """The relative error of the penalty."""
        return self._relative_error + self._scale_error

    def list_dependent_indices(self) -> list[int]:
        """Return the indices of the model's parameters whose columns are in `dependent_columns`."""
        return np.flatnonzero(np.isin(self.layout.coordinates % self.problem.width, self.dependent_columns)).tolist()

    def _sum_terms(self, strengths: Sequence[Fraction | int]) -> tuple[Array, Array]:
        l1 = l2 = np.broadcast_to(0.0, self.problem.width)  # A weight that no term has takes no memory.
        for term, strength, selection in zip(self.penalty.terms, strengths, self.layout.selections, strict=True):
            scales = selection * (self.scales if term.is_scaled else 1.0)
            if l1_strength := strength * term.l1_ratio:
                l1 = l1 + float(l1_strength) * self.denominator * scales
            if l2_strength := strength - l1_strength:
                l2 = l2 + float(l2_strength) * self.denominator * scales * scales
        return self.problem.tile_outputs(l1), self.problem.tile_outputs(l2)

    @cached_property
    def fixed_weights(self) -> tuple[Array, Array]:
        """l1 and l2 of the terms that have a strength."""
        return self._sum_terms([term.strength or 0 for term in self.penalty.terms])

    @cached_property
    def unit_weights(self) -> tuple[Array, Array]:
        """l1 and l2 of the other terms, at a strength of 1."""
        return self._sum_terms([int(term.strength is None) for term in self.penalty.terms])

    @cached_property
    def is_movable(self) -> Array:
        """A mask of the coordinates that a solver may move from 0."""
        return np.asarray(self.is_parameter & ((self.problem.norms > 0) | self._is_constrained))

    @cached_property
    def _region(self) -> tuple[Array, Array, SparseConstraints | None]:
        lower, upper = compute_parameter_bounds(self.constraint_rows, len(self.is_movable))
        limit = np.where(self.is_movable, np.inf, 0.0)
        lower, upper = np.maximum(lower, -limit), np.minimum(upper, limit)
        general_rows = [row for row in self.constraint_rows if len(row.coefficients) > 1]
        return lower, upper, SparseConstraints.from_rows(general_rows, len(upper)) if general_rows else None

    def build_regularizer(self, strength: float) -> Regularizer:
        (l1, l2), (unit_l1, unit_l2) = self.fixed_weights, self.unit_weights
        return Regularizer(l1 + strength * unit_l1, l2 + strength * unit_l2 if self._has_ridge else l2, *self._region)

    @cached_property
    def _has_ridge(self) -> bool:
        return bool(self.unit_weights[1].any())

    @cached_property
    def record_problem(self) -> PenalizedProblem:
        """The problem without the cross-products, whose rounding errors are the larger."""
        return replace(self.problem, products=None)

    def with_records(self, dataset: Dataset) -> PenalizedProblem:
        """Return the problem over other records, in the same coordinates."""
        return replace(self.record_problem, batches=BatchSource(dataset, self._preparer))

    def shift_products(self, products: CrossProducts) -> Array:
        """Return the cross-products of other records in the same coordinates."""
        return products.recenter(np.append(self._preparer.shift, [0.0, self._preparer.level]))

    def collect_multipliers(
        self, regularizer: Regularizer, point: Array, gradient: Array, general_multipliers: Array | None
    ) -> list[float]:
        """Return a multiplier for each constraint row. That of a bound is the slope that the bound holds back."""
        if not self.constraint_rows:
            return []
        gradient = regularizer.add_gradient(gradient, point, general_multipliers)
        left, right = compute_one_sided_slopes(gradient, regularizer.l1, point)
        slopes = np.maximum(left, 0) * (point == regularizer.lower) + np.minimum(right, 0) * (
            point == regularizer.upper
        )
        general = iter([] if general_multipliers is None else general_multipliers.tolist())
        lower, upper, _constraints = self._region
        multipliers = []
        for row in self.constraint_rows:
            if len(row.coefficients) > 1:
                multipliers.append(next(general, 0.0))
                continue
            ((index, coefficient),) = row.coefficients.items()
            multiplier = -float(slopes[index]) / float(coefficient)
            is_tightest = float(row.bound / coefficient) == (upper if slopes[index] < 0 else lower)[index]
            multipliers.append(multiplier + 0.0 if is_tightest and (multiplier > 0 or row.is_equality) else 0.0)
            slopes[index] *= not multipliers[-1]
        return multipliers

    def compute_bound(
        self,
        problem: PenalizedProblem,
        regularizer: Regularizer,
        point: Array,
        certificate: Certificate,
        evaluation: Evaluation | None = None,
        max_gap: float = np.inf,
    ) -> tuple[Bound, float]:
        """Return the bound that `certificate` proves, and the loss's total. `evaluation` at `point` saves a pass."""
        vertex, constraints = None, None
        if problem.loss.is_piecewise_linear:
            precise_tilt = None if certificate.precise is None else certificate.precise.tilt
            tilt = self.convert_to_point(precise_tilt or certificate.tilt or [], is_direction=True)
            vertex = evaluate_vertex(problem, point, tilt, certificate.tie or 0.0)
            evaluation = vertex.evaluation
        evaluation = evaluation or problem.evaluate(point[None])[0]
        if self.constraint_rows:
            multipliers = np.array(certificate.multipliers)
            constraints = compute_constraint_terms(self.constraint_rows, point, multipliers, problem.norms)
            if constraints is None:
                return Bound(
                    evaluation.total + regularizer.evaluate(point), np.inf, is_attained=False
                ), evaluation.total
        bound = bound_penalized(
            problem,
            regularizer,
            point,
            evaluation,
            is_parameter=self.is_parameter,
            relative_error=self._relative_error,
            constraints=constraints,
            vertex=vertex,
            max_gap=max_gap,
        )
        return bound._replace(
            error=bound.error + self._scale_error * (bound.total - evaluation.total)
        ), evaluation.total

    def _compute_intercept_shifts(self, point: Array, is_direction: bool) -> dict[int, Fraction]:
        """Return, by the index of its parameter, how much each intercept of the shifted problem exceeds the model's."""
        shift, width = self._preparer.shift, self.problem.width
        level, columns = Fraction(0 if is_direction else self._preparer.level), np.flatnonzero(shift).tolist()
        if not level and not columns:
            return {}
        shifts = [
            sum((Fraction(shift[column]) * Fraction(line[column]) for column in columns), -level)
            for line in point.reshape(-1, width)
        ]
        if len(shifts) > 1:  # the first class has no intercept
            shifts = [shift - shifts[0] for shift in shifts[1:]]
        return dict(zip(np.flatnonzero(self.layout.coordinates % width == width - 1).tolist(), shifts, strict=True))

    def convert_to_params(self, point: Array, is_direction: bool = False) -> tuple[Array, list[Fraction] | None]:
        """Return the parameters, and their exact values if the shift of the problem gives an intercept more digits."""
        params = point[self.layout.coordinates]
        shifts = self._compute_intercept_shifts(point, is_direction)
        intercepts = {index: Fraction(params[index]) - shift for index, shift in shifts.items()}
        params[list(intercepts)] = list(map(float, intercepts.values()))
        if all(value == params[index] for index, value in intercepts.items()):
            return params, None
        return params, [intercepts.get(index) or Fraction(value) for index, value in enumerate(params.tolist())]

    def convert_to_exact_params(self, point: Array) -> ExactVector:
        params, precise_params = self.convert_to_params(point)
        return precise_params or to_exact(params)

    def list_null_directions(self) -> Array | None:
        """Return, as columns, the directions of the unpenalised parameters that change no prediction."""
        width, output_count = self.problem.width, self.problem.output_count
        unobserved = np.flatnonzero(self._is_unobserved)
        if not 0 < (len(self._null_lines) + len(unobserved)) * len(self.is_parameter) <= _MAX_DIRECTION_CELLS:
            return None
        lines = [*self._null_lines.values(), *(np.eye(1, width, column)[0] for column in unobserved)]
        classes = np.eye(output_count)[output_count > 1 :]
        points = (np.outer(selector, line).ravel() for line in lines for selector in classes)
        directions = np.array([self.convert_to_params(point, is_direction=True)[0] for point in points]).T
        # A prediction has no tree for the column of a block, with which to test a new row.
        is_in_block = [directions[start:stop].any(axis=0) for start, stop in self.layout.blocks.values()]
        return np.asarray(directions[:, ~np.any([np.zeros(len(directions.T), bool), *is_in_block], axis=0)])

    def build_centered_form(self, point: Array, is_formula: bool) -> CenteredForm | None:
        """Return the non-zero terms about the origin of the shifted columns, or None if none is shifted."""
        shift, groups = (
            self._preparer.shift,
            [group for group in self.layout.groups if group is not self.layout.intercept],
        )
        if not shift.any():
            return None
        names = [name for group in groups for name in (group.names if is_formula else [format_expression(group.tree)])]
        origin = {name: value for name, value in zip(names, shift.tolist(), strict=True) if value}
        terms = [
            f"({name} {'-' if origin[name] > 0 else '+'} {abs(origin[name])!r})" if name in origin else name
            for name in names
        ]
        params = {}
        for prefix, (*slopes, intercept) in zip(
            self.layout.prefixes, point.reshape(-1, self.problem.width).tolist(), strict=True
        ):
            params[prefix + "Intercept"] = intercept + self._preparer.level
            params |= {prefix + term: slope for term, slope in zip(terms, slopes, strict=True) if slope}
        return CenteredForm(origin=origin, params=params)

    def read_point(self, params: Sequence[float | Fraction]) -> Array | None:
        """As `convert_to_point`, but return None if the bound would ignore a part of these claimed parameters."""
        point, is_slope = self.convert_to_point(params), (self.layout.coordinates + 1) % self.problem.width > 0
        # Only an intercept may have more digits than a float.
        has_extra_digits = any(value != float(value) for value in compress(params, is_slope))
        return None if has_extra_digits or point[~self.is_parameter].any() else point

    def convert_to_point(self, params: Sequence[float | Fraction], is_direction: bool = False) -> Array:
        point, coordinates = np.zeros(len(self.is_parameter)), self.layout.coordinates
        point[coordinates] = np.array(params, dtype=np.float64)
        for index, shift in self._compute_intercept_shifts(point, is_direction).items():
            point[coordinates[index]] = float(Fraction(params[index]) + shift)
        return point

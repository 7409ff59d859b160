"""Fit a model with absorbed categories, and put the optimum in the user's terms."""

from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cached_property

import numpy as np

from steelyard.data.integer_levels import select_levels
from steelyard.data.table import Array
from steelyard.design.level_basis import LevelBasis
from steelyard.design.level_codes import CodedCategory
from steelyard.design.terms import Design
from steelyard.errors import InputError
from steelyard.estimation.absorbed.setup import (
    build_absorbed_problem,
    exclude_separated_rows,
    get_proved_status,
)
from steelyard.estimation.solution import Solution
from steelyard.execution.blas import single_threaded_blas
from steelyard.execution.dataset import Dataset
from steelyard.expressions.ast import LabelTest, Node, NumberLiteral, make_sum
from steelyard.expressions.evaluate import evaluate
from steelyard.expressions.level_index import LevelIndex
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list
from steelyard.models.specification import FitSpecification
from steelyard.problems.absorbed import AbsorbedProblem
from steelyard.results.absorbed import AbsorbedCategory, AbsorbedEffects
from steelyard.results.fit import Uncertainty
from steelyard.results.record import lazy_field
from steelyard.solvers.absorbed.newton import GAP_MARGIN, AbsorbedOptimum, solve_absorbed
from steelyard.solvers.absorbed.projection import MIN_TOLERANCE, project_sums
from steelyard.solvers.absorbed.separation import find_recession_directions, label_components
from steelyard.tolerances import ESTIMABILITY_TOLERANCE, INPUT_ROUNDING
lazy from steelyard.inference.absorbed import ProjectedModel, estimate_absorbed_uncertainty
lazy from steelyard.models.absorbed_prediction import build_centered_sum, build_effect_sum, subtract_level_origins

_MAX_EXPLICIT_LEVELS, _MAX_EXPLICIT_CELLS = 300, 20_000_000  # for standard errors from indicators
_MIN_UNBIASED_ROWS_PER_LEVEL = 20
_PROJECTION_FLOOR = 1e-9  # for standard errors


def solve_with_absorbed(specification: FitSpecification, dataset: Dataset) -> Solution:
    with single_threaded_blas(dataset.table.row_count), np.errstate(all="ignore"):
        problem = build_absorbed_problem(specification, dataset)
        directions = find_recession_directions(problem)
        if directions is not None and not exclude_separated_rows(problem, directions):
            directions = None
        if problem.is_active is not None and not problem.is_active.any():
            raise InputError(
                _("The absorbed categories predict every record perfectly, so nothing is left to fit. Absorb fewer.")
            )
        problem, optimum = _solve_about_best_origins(problem)
    problem.release_rows()
    bound, names = optimum.bound, specification.model.params
    if not np.isfinite([bound.total, *optimum.point.slopes]).all():
        raise OverflowError
    fitted = _FittedEffects(problem, optimum, directions)
    solution = Solution(
        get_proved_status(problem) if bound.is_optimal else "unproved",
        optimum.point.slopes,
        bound.total,
        dependent_indices=fitted.dependent_indices,
        absorbed_rank=fitted.rank,
        notes=fitted.list_notes(tuple(names)),
        extra_fields={"absorbed": lazy_field(fitted.build_record)},
    )
    if bound.is_optimal:
        # With the rows in another order, `verify` finds another basis, and so another gap.
        solution.lower_bound = bound.compute_claimed_lower(GAP_MARGIN)
        solution.divergent_levels = fitted.separated_levels
        solution.unique = not fitted.dependent_indices
        solution.compute_uncertainty = lambda records: fitted.estimate_uncertainty(specification, records)
    return solution


def _solve_about_best_origins(problem: AbsorbedProblem) -> tuple[AbsorbedProblem, AbsorbedOptimum]:
    """Origins by level cost passes and space in the result, so they are tried only if one origin gives no proof."""
    optimum = solve_absorbed(problem)
    if optimum.bound.is_optimal or not problem.column_count or (origins := problem.find_level_origins()) is None:
        return problem, optimum
    centered = problem.center_within_levels(origins)
    with suppress(OverflowError):  # the variation within levels is too small to square
        retried = solve_absorbed(centered)
        if retried.bound.is_optimal or not retried.bound.total > optimum.bound.total:
            return centered, retried
    return problem, optimum


class _FittedEffects(FrozenDataclass):
    problem: AbsorbedProblem
    optimum: AbsorbedOptimum
    directions: list[Array] | None

    @cached_property
    def dependences(self) -> list[list[int]]:
        return self.problem.find_dependences(self.optimum.basis)

    @property
    def dependent_indices(self) -> list[int]:
        return sorted({index for indices in self.dependences for index in indices})

    @property
    def separated_count(self) -> int:
        return 0 if self.problem.is_active is None else int(np.count_nonzero(~self.problem.is_active))

    @cached_property
    def separated_levels(self) -> list[str]:
        return [
            f"{category.name}[{level}]"
            for category, direction in zip(self.problem.categories, self.directions or (), strict=False)
            for level in select_levels(category.levels, np.flatnonzero(direction))
        ]

    @cached_property
    def level_basis(self) -> LevelBasis:
        return self.problem.get_level_basis(self.optimum.sums.graph)

    @cached_property
    def rank(self) -> int:
        """An incomplete basis gives only an upper bound: each category outside the first two loses one level."""
        if self.level_basis.is_complete:
            return self.level_basis.rank
        weighted, graph = self.optimum.sums.graph, self.problem.graph
        other_count = np.count_nonzero(weighted.level_weights[graph.offsets[2] :])
        return weighted.forest.edge_count + int(other_count) - (len(self.problem.categories) - 2)

    def split_by_category(self, effects: Array) -> list[Array]:
        tables = self.problem.graph.split_by_category(effects)
        return tables if len(self.problem.categories) > 1 else [tables[0] + tables[1]]

    def list_notes(self, names: tuple[str, ...]) -> list[str]:
        problem, notes = self.problem, list[str]()
        if absorbed_names := [names[indices[0]] for indices in self.dependences if len(indices) == 1]:
            notes.append(
                _(
                    "The categories absorb {names}, so the data cannot determine those parameters. They are set to 0.",
                    names=format_list(absorbed_names),
                )
            )
        if self.directions is not None:
            notes.append(
                _(
                    "These levels are separated: {names}. Their effects are infinite, and predict {count} record(s) "
                    "perfectly. Those records add nothing to the loss or to the estimates.",
                    names=format_list(self.separated_levels),
                    count=self.separated_count,
                )
            )
        record_count = problem.row_count - self.separated_count
        if names and problem.loss.link == "logit" and record_count < _MIN_UNBIASED_ROWS_PER_LEVEL * self.rank:
            notes.append(_("With so few records for each level, log loss biases the estimates away from 0."))
        if not self.level_basis.is_complete:
            notes.append(
                _(
                    "The categories share too few records for a proof or an exact rank. For those, absorb fewer "
                    "categories, or merge levels of the smallest."
                )
            )
        elif not self.optimum.bound.is_optimal:
            notes.append(
                _(
                    "This happens where regressors separate the outcomes, or are nearly dependent once the categories "
                    "are absorbed. Leave out, centre or combine such regressors. If few records link the levels, "
                    "absorb fewer categories."
                )
            )
        return notes

    def build_record(self) -> AbsorbedEffects:
        problem, graph, (point, basis, _sums, _bound) = self.problem, self.problem.graph, self.optimum
        effects, components = self.split_by_category(point.effects), label_components(graph, graph.cell_row_counts > 0)
        component_lists = np.split(components, [graph.first_count])
        null_slopes, null_effects, null_tolerance = None, None, 0.0
        if self.level_basis.null_effects is not None or not basis.is_independent.all():
            # One generic combination of the dependences detects a row that breaks any of them.
            scales = np.where(problem.magnitudes[:-2] > 0, problem.magnitudes[:-2], np.abs(problem.origin[:-1]))
            multipliers = np.random.default_rng(0).uniform(1, 2, len(scales)) / np.where(scales > 0, scales, 1.0)
            multipliers[basis.is_independent] = 0.0
            null_slopes = basis.get_transform() @ multipliers
            level_part = 0.0 if self.level_basis.null_effects is None else self.level_basis.null_effects
            null_effects = self.split_by_category(level_part - basis.projections @ multipliers)
            tolerances = ESTIMABILITY_TOLERANCE * scales + INPUT_ROUNDING * np.abs(problem.origin[:-1])
            null_tolerance = float(np.abs(null_slopes) @ tolerances + ESTIMABILITY_TOLERANCE * np.abs(level_part).max())
        origins = problem.level_origins
        categories = [
            AbsorbedCategory(
                name=category.name,
                levels=list(category.levels),
                effects=effects[index].tolist(),
                components=component_lists[index].tolist() if index < 2 else None,
                directions=None if self.directions is None else self.directions[index].tolist(),
                null_effects=None if null_effects is None else null_effects[index].tolist(),
                origins=origins.values.tolist() if origins and origins.category_index == index else None,
            )
            for index, category in enumerate(problem.categories)
        ]
        return AbsorbedEffects(
            categories=categories,
            origin=problem.origin[:-1].tolist(),
            constant=float(problem.origin[-1]),
            rank=self.rank,
            component_count=int(components.max()) + 1,
            separated_count=self.separated_count,
            null_slopes=None if null_slopes is None else null_slopes.tolist(),
            null_tolerance=null_tolerance,
        )

    def estimate_uncertainty(self, specification: FitSpecification, dataset: Dataset) -> Uncertainty:
        problem, (point, basis, sums, bound) = self.problem, self.optimum
        regressors = np.flatnonzero(basis.is_independent)
        if not len(regressors):
            return Uncertainty(method=None)
        indexes = {category.name: LevelIndex(category.levels) for category in problem.categories}
        inputs: Sequence[Node] = problem.design.columns
        if (origins := problem.level_origins) is not None:
            name = problem.categories[origins.category_index].name
            inputs = subtract_level_origins(inputs, name, indexes[name], origins.values)

        def build_tree(slopes: Array, effects: Array) -> Node:
            terms = build_centered_sum(inputs, problem.origin[:-1], slopes)
            return make_sum([terms, build_effect_sum(indexes, self.split_by_category(effects))])

        # Each combination of the working columns is one regressor, less its projection on all the levels.
        with single_threaded_blas(problem.row_count):
            projection = project_sums(sums, sums.graph.forest.second_components, MIN_TOLERANCE**0.5, _PROJECTION_FLOOR)
        transform, combinations = basis.get_transform(), np.zeros((problem.column_count, len(regressors)))
        combinations[regressors] = np.linalg.inv(transform[np.ix_(regressors, regressors)])
        projections = basis.projections + projection.coefficients[:, :-1]
        columns = tuple(build_tree(transform @ column, -projections @ column) for column in combinations.T)
        eta = make_sum([build_tree(*point), problem.design.offset, NumberLiteral(Fraction(problem.origin[-1]))])
        if self.directions is not None:
            direction = build_effect_sum(indexes, self.directions)
            dataset = dataset.filter_rows(lambda block: evaluate(direction, block) == 0)
        projected = ProjectedModel(
            Design(columns, eta),
            regressors.tolist(),
            self._list_indicators(),
            self.rank,
            {category.name: self._count_active_levels(category) for category in problem.categories},
            [specification.model.params[index] for index in self.dependent_indices],
        )
        return estimate_absorbed_uncertainty(specification, dataset, projected, bound.total)

    def _count_active_levels(self, category: CodedCategory) -> int:
        if self.problem.is_active is None:
            return len(category.levels)
        return int(np.count_nonzero(np.bincount(category.codes, self.problem.is_active)))

    def _list_indicators(self) -> list[Node]:
        """Return a basis of the indicators of the levels, or none if there are too many."""
        problem = self.problem
        if self.rank > _MAX_EXPLICIT_LEVELS or self.rank * problem.row_count > _MAX_EXPLICIT_CELLS:
            return []
        levels = [(category.name, level) for category in problem.graph_categories for level in category.levels]
        return [LabelTest(*levels[index]) for index in sorted([*self.level_basis.nodes, *self.level_basis.pivots])]

"""Check the status, value and bound that a fit with absorbed categories claims.

The saved point is never moved. The projections of the regressors are too large to save, so they are computed again; the
certificate assumes nothing about their accuracy.
"""

import numpy as np

from steelyard.certificates.absorbed import bound_absorbed
from steelyard.data.table import Array
from steelyard.design.absorbed_origins import LevelOrigins
from steelyard.estimation.absorbed.setup import (
    build_absorbed_problem,
    exclude_separated_rows,
    get_proved_status,
)
from steelyard.estimation.verify_claims import (
    MODEL_MISMATCH,
    UNDECLARED_DEPENDENCE,
    compare_figures,
    describe_unproved_status,
)
from steelyard.execution.dataset import Dataset
from steelyard.models.specification import FitSpecification
from steelyard.problems.absorbed import AbsorbedPoint
from steelyard.results.fit import Fit
from steelyard.solvers.absorbed.newton import tighten_bound
from steelyard.solvers.absorbed.projection import (
    MIN_TOLERANCE,
    choose_initial_tolerance,
    find_column_basis,
    project_sums,
)

_MAX_ATTEMPTS = 4


@np.errstate(all="ignore")
def find_absorbed_failures(fit: Fit, specification: FitSpecification, dataset: Dataset) -> list[str]:
    not_proved = [describe_unproved_status(fit)]
    absorbed, problem = fit.absorbed, build_absorbed_problem(specification, dataset)
    if fit.params is None or fit.precise_params or absorbed is None:
        return not_proved
    effects, directions = list[Array](), list[Array]()
    for index, (category, saved) in enumerate(zip(problem.categories, absorbed.categories, strict=True)):
        code_by_level = {level: code for code, level in enumerate(saved.levels)}
        if saved.name.casefold() != category.name.casefold() or code_by_level.keys() != set(category.levels):
            return [MODEL_MISMATCH]
        order = list(map(code_by_level.__getitem__, category.levels))
        effects.append(np.array(saved.effects)[order])
        directions.append(np.array(saved.directions or [0] * len(order))[order])
        if saved.origins:
            problem = problem.center_within_levels(LevelOrigins(index, np.array(saved.origins, np.float64)[:, order]))
    if absorbed.separated_count and not exclude_separated_rows(problem, directions):
        return not_proved
    if fit.status != get_proved_status(problem):
        return not_proved
    effects += [np.zeros(1)] * (len(effects) == 1)  # the constant that stands for a second category
    point = AbsorbedPoint(np.array(list(fit.params.values()), np.float64), np.concatenate(effects))

    tolerance = choose_initial_tolerance(problem)
    basis, sums, projection, _is_resolved = find_column_basis(problem, tolerance)
    if not basis.is_independent.all() and not fit.dependent:
        return [UNDECLARED_DEPENDENCE]
    if problem.loss.link and absorbed.constant:
        return not_proved
    # The effects are relative to the saved origin, which depends on the order of the rows that were fitted.
    origin = np.array([*absorbed.origin, absorbed.constant], np.float64)
    shift, projections = problem.origin - origin, basis.projections + projection.coefficients[:, :-1]
    projections[: problem.graph.first_count] += shift[:-1] @ basis.get_transform()
    problem.origin, problem.magnitudes = origin, problem.magnitudes + np.insert(np.abs(shift), -1, 0.0)
    if problem.loss.link:  # the projections depend on the curvatures at the point
        sums = problem.compute_sums(point, basis._replace(projections=projections))
        tolerance = max(tolerance**2, MIN_TOLERANCE)
        projections += project_sums(sums, sums.graph.forest.second_components, tolerance).coefficients[:, :-1]
    basis = basis._replace(projections=projections)
    for attempt in range(_MAX_ATTEMPTS):
        sums = problem.compute_sums(point, basis, is_extended=attempt > 0)
        bound = (tighten_bound if attempt == _MAX_ATTEMPTS - 1 else bound_absorbed)(problem, point, basis, sums)
        failures = compare_figures(fit, specification, dataset, bound, False) if bound.is_optimal else not_proved
        if not failures:
            break
        # The solver refines the projections in each pass too, which matters under very unequal weights.
        projections += project_sums(sums, sums.graph.forest.second_components, MIN_TOLERANCE).coefficients[:, :-1]
    return failures

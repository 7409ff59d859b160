"""From the checked points to a status and a solution in the user's parameters."""

from dataclasses import replace

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.certificates.local_optimality import check_smooth_conditions
from steelyard.certificates.nonlinear_verdict import LocalVerdict, check_original_point
from steelyard.data.table import Array
from steelyard.design.rounding_errors import check_underflow
from steelyard.estimation.solution import Solution
from steelyard.execution.dataset import Dataset
from steelyard.expressions.ast import Column
from steelyard.expressions.printer import format_expression
from steelyard.formatting import format_number
from steelyard.i18n import _, format_list, join_messages
from steelyard.inference.nonlinear import estimate_local_uncertainty
from steelyard.models.specification import FitSpecification
from steelyard.problems.nonlinear.centering import Centering
from steelyard.problems.nonlinear.curve import CompiledCurve
from steelyard.problems.nonlinear.problem import NonlinearProblem
from steelyard.problems.nonlinear.surface import ObjectiveSurface
from steelyard.results.fit import Certificate, LocalOptimum
from steelyard.solvers.nonlinear.divergence import DivergentPath, find_divergent_path
from steelyard.solvers.nonlinear.random_starts import draw_starts
lazy from steelyard.estimation.nonlinear.intervals import compute_profile_limits

_MAX_LISTED_OPTIMA = 8
_RANK_SAMPLE_COUNT = 32  # random points, of which the one with the highest rank gives the generic rank
_ADVICE_OFFSET_RATIO = 20  # an input this many ranges from 0 is a likely cause of a failed check


def build_solution(
    specification: FitSpecification,
    dataset: Dataset,
    problem: NonlinearProblem,
    verdicts: list[LocalVerdict],
    has_start: Array,
) -> Solution:
    """`verdicts` are in centred parameters, best first."""
    best = verdicts[0]
    if (np.count_nonzero(best.null_directions, axis=0) == 1).any():  # a parameter that moves no prediction
        check_underflow(dataset, problem.original.curve.inputs)
    optima = [verdict for verdict in verdicts if verdict.is_strict]
    point = problem.to_original(best.point, has_start)
    # The conversion rounds the point, so the claim is checked again exactly as `verify` will check it.
    is_unchanged = problem.centering is None and (point == best.point).all()
    final = best if is_unchanged else check_original_point(problem, point)
    if _may_diverge(problem.full, best) and (path := find_divergent_path(problem, best)) is not None:
        solution = _build_divergent_solution(specification, path)
    elif problem.centering is not None and not _is_representable(best, final):
        return Solution("unproved", notes=[_describe_origin(problem.original.curve, problem.centering)])
    elif final.failures:
        note = join_messages([*final.failures, *_suggest_remedies(problem.original)])
        solution = Solution("unproved", point, final.total, notes=[note])
    else:
        others = [verdict for verdict in optima if verdict is not best]
        optima = [best, *others]
        solution = build_local_solution(specification, problem, point, final)
        if any(other.total <= best.total + best.tolerance for other in others):
            solution.unique = False

    listed_optima = []
    for verdict in optima[:_MAX_LISTED_OPTIMA]:
        optimum = problem.to_original(verdict.point, has_start)
        if np.isfinite(optimum).all():
            total = final.total if verdict is best else verdict.total
            value = specification.bound_objective.objective.compute_value(total, dataset.counts)
            params = dict(zip(specification.model.params, optimum.tolist(), strict=True))
            listed_optima.append(LocalOptimum(params=params, value=value))
    return replace(solution, extra_fields={"optima": listed_optima})


def build_local_solution(
    specification: FitSpecification, problem: NonlinearProblem, point: Array, verdict: LocalVerdict
) -> Solution:
    """`point` is in the user's parameters, and `verdict` in the centred ones."""
    null_directions = problem.transform_directions(verdict.point, verdict.null_directions)
    multipliers = (
        np.zeros(0) if verdict.multipliers is None else verdict.multipliers[: len(specification.constraint_rows)]
    )
    if problem.centering is not None and len(multipliers):
        # Only a bound of zero on a rescaled parameter has a factor other than 1.
        factors = problem.centering.compute_jacobian(verdict.point).diagonal()
        multipliers = multipliers / factors[[min(row.coefficients, default=0) for row in specification.constraint_rows]]
    notes: list[str] = []
    if specification.model.curve == "logistic5" and point[1] < point[0]:
        notes.append(_("This curve has the opposite asymmetry, so top is its lower plateau and bottom its upper one."))
    return Solution(
        "local",
        point,
        verdict.total,
        multipliers=multipliers,
        certificate=Certificate(multipliers=multipliers.tolist()),
        unique=None if verdict.is_strict else False,
        null_directions=null_directions if null_directions.size else None,
        dependent_indices=np.flatnonzero(null_directions.any(axis=1)).tolist(),
        compute_uncertainty=lambda records: estimate_local_uncertainty(specification, records, problem, point, verdict),
        compute_profile_limits=lambda *args: compute_profile_limits(specification, *args),
        notes=notes,
    )


def _may_diverge(surface: ObjectiveSurface, verdict: LocalVerdict) -> bool:
    # Beyond a kink a parameter stops mattering altogether, which is not divergence.
    if verdict.is_strict or not surface.is_in_memory or surface.curve.switching_functions:
        return False
    if verdict.failures:
        return True
    # Nor is it divergence if there are fewer distinct rows than parameters.
    distinct_row_count: int = np.unique(surface.batch.inputs[:, 0], axis=1).shape[1]
    return distinct_row_count >= len(verdict.point) and not _has_only_redundant_parameters(surface, verdict)


def _has_only_redundant_parameters(surface: ObjectiveSurface, verdict: LocalVerdict) -> bool:
    """Return whether the Jacobian has its generic rank at the point, so that the equation explains all the degeneracy.

    An equation such as a*b**(k*x) has a null direction at every point. Divergence lowers the rank further.
    """
    point, conditions = verdict.point, verdict.conditions
    if conditions is None or conditions.zero_curvature_directions.any() or surface.constraints.find_active(point).any():
        return False
    points = draw_starts(surface, np.full((_RANK_SAMPLE_COUNT, len(point)), np.nan), seed=0)
    expansion = surface.expand(points, order=2)
    if len(finite_indices := np.flatnonzero(expansion.is_finite)) == 0:
        return False
    points, expansion = points[finite_indices], expansion.select_points(finite_indices)
    generic = check_smooth_conditions(points, expansion, expansion.estimate_prediction_error(points))
    return bool(verdict.null_directions.shape[1] == generic.null_directions.any(axis=1).sum(axis=1).min())


def _build_divergent_solution(specification: FitSpecification, path: DivergentPath) -> Solution:
    params, last_point, indices = specification.model.params, path.points[-1], path.growing_indices
    if not path.has_converged:
        note = _(
            "The value was still falling as {names} grew. Bound those parameters, or try a simpler equation.",
            names=format_list(params[index] for index in indices),
        )
        return Solution("unproved", last_point, path.total, divergent_indices=indices, notes=[note])
    assignments = (f"{name} = {format_number(value)}" for name, value in zip(params, last_point.tolist(), strict=True))
    note = _(
        "This is the best path that the search met, not a proof that no distant point does better. It ended at "
        "{point}.",
        point=format_list(assignments, 20),
    )
    certificate = Certificate(path=path.points.tolist())
    return Solution("not_attained", None, path.total, certificate=certificate, divergent_indices=indices, notes=[note])


def _is_representable(centered: LocalVerdict, original: LocalVerdict) -> bool:
    tolerance = tolerances.REPRESENTATION_TOLERANCE * abs(centered.total)
    return abs(original.total - centered.total) <= tolerance + tolerances.DIVERGENCE_CHECK_FACTOR * original.tolerance


def _describe_origin(curve: CompiledCurve, centering: Centering) -> str:
    input_name, origin = next(iter(centering.origins.items()))
    input_text = format_expression(curve.restore_inputs(Column(input_name)))
    return _(
        "The best curve found has parameters that floating point cannot represent, because {input} is far from 0. "
        "Replace {input} with {centered}.",
        input=input_text,
        centered=f"({input_text} {'-' if origin > 0 else '+'} {abs(origin):.17g})",
    )


def _suggest_remedies(surface: ObjectiveSurface) -> list[str]:
    remedies: list[str] = [_("Try another start=, bounds on the parameters, or a simpler equation.")]
    inputs = next(surface.map_batches(lambda batch: batch.inputs[:, 0]))
    if (np.abs(inputs).min(axis=1) > _ADVICE_OFFSET_RATIO * np.ptp(inputs, axis=1)).any():
        remedies.append(_("A column lies far from 0 for its spread, as years do. Subtract an origin, as in x - 2000."))
    return remedies

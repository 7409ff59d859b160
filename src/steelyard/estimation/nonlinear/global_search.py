"""`search="global"`: improve a local optimum until a bound over the whole box proves it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from steelyard.certificates.box_bound import bound_boxes
from steelyard.certificates.global_optimality import compute_global_bound
from steelyard.certificates.nonlinear_verdict import LocalVerdict
from steelyard.certificates.partition import MAX_NONLINEAR_PARAMETERS
from steelyard.data.table import Array
from steelyard.errors import InputError
from steelyard.estimation.nonlinear.build_problem import build_constraints, build_curve, get_named_curve
from steelyard.estimation.nonlinear.search_region import build_root_box, choose_region
from steelyard.estimation.solution import Solution
from steelyard.execution.dataset import Dataset
from steelyard.expressions.ast import Call, Column, walk_nodes
from steelyard.expressions.evaluate import PREDICATES
from steelyard.formatting import format_number
from steelyard.i18n import _, format_list
from steelyard.models.specification import FitSpecification
from steelyard.problems.nonlinear.problem import MAX_ROWS_IN_MEMORY
from steelyard.problems.nonlinear.separable import Boxes, SeparableProblem
from steelyard.results.fit import CertifiedRegion
from steelyard.solvers.nonlinear.branch_and_bound import SearchLimits, SearchOutcome, run_branch_and_bound
from steelyard.tolerances import GLOBAL_GAP_SHARE, GLOBAL_REPLAY_SHARE, RELATIVE_GAP
from steelyard.validation import check_choice, validate_positive


def read_search_limits(search: str, node_limit: Any, time_limit: Any, *, is_single_fit: bool) -> SearchLimits:
    check_choice("search", search, ("local", "global"))
    limits = {"node_limit": node_limit, "time_limit": time_limit}
    stated_limits = {name: limit for name, limit in limits.items() if limit is not None}
    for name, limit in stated_limits.items():
        if search != "global":
            raise InputError(_('{name} applies only with search="global".', name=name))
        validate_positive(name, limit)
    return SearchLimits(**stated_limits, returns_on_interrupt=is_single_fit)


def check_searchable(specification: FitSpecification, dataset: Dataset) -> None:
    """Raise `InputError` if the problem has no rigorous bound."""
    curve = build_curve(specification)
    if not curve.is_least_squares or curve.loss_tree is not None or curve.aggregate.epigraph:
        raise InputError(
            _(
                'search="global" needs a sum or a mean of squared losses, because its bound eliminates the linear '
                "parameters by least squares. Use squared loss, with weights if needed, or leave out search."
            )
        )
    for call in (node for node in walk_nodes(curve.tree) if isinstance(node, Call)):
        if call.op in PREDICATES or (call.op == "where" and not isinstance(call.args[0], Column)):
            raise InputError(
                _(
                    'search="global" cannot bound a condition on a parameter, where the curve may jump. Write a '
                    "breakpoint with min or max, or leave out search."
                )
            )
    if (
        np.count_nonzero(~curve.is_linear) > MAX_NONLINEAR_PARAMETERS
        or dataset.counts.positive_count > MAX_ROWS_IN_MEMORY
    ):
        raise InputError(
            _(
                'search="global" takes at most {parameters} nonlinear parameters and {records} records. Fit fewer, '
                "or leave out search.",
                parameters=MAX_NONLINEAR_PARAMETERS,
                records=f"{MAX_ROWS_IN_MEMORY:,}",
            )
        )


def build_separable_problem(specification: FitSpecification, dataset: Dataset) -> SeparableProblem:
    check_searchable(specification, dataset)
    curve, constraints = build_curve(specification), build_constraints(specification)
    return SeparableProblem.from_records(curve, specification.model.outcome, constraints, dataset)


@np.errstate(all="ignore")
def search_globally(
    specification: FitSpecification,
    dataset: Dataset,
    verdicts: list[LocalVerdict],
    add_start: Callable[[list[LocalVerdict], Array], list[LocalVerdict]],
    build_solution: Callable[[list[LocalVerdict]], Solution],
) -> Solution:
    """`add_start` descends from a point, and returns `verdicts` with the optimum that it reaches, best first."""
    limits, outcome = specification.global_search, specification.model.outcome
    assert limits is not None
    curve, problem = build_curve(specification), build_separable_problem(specification, dataset)
    solution, rows = build_solution(verdicts), specification.constraint_rows
    root, region = build_root_box(problem, rows, {}), None
    if not np.isfinite(root).all():
        if solution.point is None:
            note = _(
                "The global search has no region to cover. Bound {names}.", names=format_list(problem.nonlinear_names)
            )
            return replace(solution, notes=[*solution.notes, note])
        region = CertifiedRegion(bounds=choose_region(problem, root, get_named_curve(specification), solution.point))
        root = build_root_box(problem, rows, region.bounds)

    def compute_target() -> float:
        if solution.point is None:
            return verdicts[0].total * (1 - GLOBAL_GAP_SHARE * RELATIVE_GAP)
        bound = compute_global_bound(curve, outcome, dataset, solution.point, 0.0)
        if bound.is_optimal:
            return 0.0
        # No box around the point has a higher bound than the point itself, whose bound is limited by rounding.
        nonlinear = problem.to_centered(solution.point)[None, ~problem.curve.is_linear]
        rounding = bound.total - bound_boxes(problem, Boxes(nonlinear, nonlinear), np.inf).lower[0]
        if solution.status != "local" or rounding > bound.total / 2:
            rounding = 0.0
        return float(bound.total - max(GLOBAL_GAP_SHARE * bound.tolerance, 1.5 * rounding))

    target = compute_target()

    def improve(point: Array) -> float:
        nonlocal verdicts, solution, target
        previous_total, verdicts = verdicts[0].total, add_start(verdicts, problem.to_original(point))
        if verdicts[0].total < previous_total:
            solution = build_solution(verdicts)
            target = compute_target()
        return target

    search = run_branch_and_bound(problem, root, target, improve, limits)
    solution = build_solution(verdicts)
    if solution.point is None or solution.total is None:
        return solution
    bound = compute_global_bound(curve, outcome, dataset, solution.point, 0.0)
    # Another machine rounds differently, and must reach the same bound.
    lower = min(search.lower_bound, bound.total, solution.total)
    lower = max(lower - GLOBAL_REPLAY_SHARE * max(bound.tolerance, (bound.total - lower) / 100), 0.0)
    is_closed = bound._replace(gap=bound.total - lower).is_optimal and solution.total - lower <= bound.tolerance
    is_optimal = is_closed and region is None and solution.status == "local"
    return replace(
        solution,
        status="optimal" if is_optimal else solution.status,
        lower_bound=lower,
        certificate=solution.certificate._replace(partition=search.partition),
        notes=[*solution.notes, *([] if is_closed else [_explain_gap(search, problem.nonlinear_names, root)])],
        extra_fields=solution.extra_fields | {"certified_region": region},
    )


def _explain_gap(search: SearchOutcome, names: list[str], root: Boxes) -> str:
    if search.reason == "closed":
        return _("The residuals are so small that rounding limits the lower bound, and the gap stays open.")
    # A timestamp needs more digits to locate it within its bounds.
    ratios = np.abs(search.weakest_point) / (root.high[0] - root.low[0])
    digit_counts = 4 + np.nan_to_num(np.log10(ratios), posinf=0).clip(0, 13).astype(int)
    point = format_list(
        f"{name} = {format_number(value, digit_count)}"
        for name, value, digit_count in zip(names, search.weakest_point, digit_counts.tolist(), strict=True)
    )
    if search.reason == "interrupted":
        return _("The global search was interrupted. Its bound is weakest near {point}.", point=point)
    if search.reason == "singularity":
        return _(
            "The lower bound stays weak near {point}, where the curve is singular. Exclude that with a constraint.",
            point=point,
        )
    return _(
        "The global search reached {limit}. Its bound is weakest near {point}. Narrow the bounds, or raise the limit.",
        limit=search.reason,
        point=point,
    )

"""Convert a solution to a `Fit`, in the user's names, units and aggregate."""

import math
from collections.abc import Sequence
from itertools import starmap
from typing import Any

import numpy as np

from steelyard.data.table import Block
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.estimation.solution import Solution
from steelyard.execution.dataset import Dataset
from steelyard.expressions.ast import Parameter
from steelyard.expressions.constraints import list_fixed_indices
from steelyard.expressions.printer import format_expression
from steelyard.expressions.serialization import encode_tree
from steelyard.frozen import FrozenDict
from steelyard.i18n import _, format_list, join_messages
from steelyard.inference.intervals import compute_param_intervals
from steelyard.models.model import Model
from steelyard.models.specification import FitSpecification
from steelyard.results.contribution import Contribution
from steelyard.results.fingerprint import compute_outcome_digest
from steelyard.results.fit import ChiSquare, ConstraintResult, DerivedQuantity, Fit, ModelDescription, Uncertainty
from steelyard.results.record import dependent_field, lazy_field
from steelyard.results.statement import build_common_fields, compute_model_inputs
lazy from steelyard.calibration.lack_of_fit import summarise_calibration
lazy from steelyard.design.feasible_point import compute_exact_slack
lazy from steelyard.estimation.estimability import compute_estimability_tolerances
lazy from steelyard.inference.chi_square import compute_chi_square
lazy from steelyard.inference.derived import LimitFunction, build_derived_quantities
lazy from steelyard.models.prediction import build_fit_scorer
lazy from steelyard.scoring.loss_sums import TopRecords, build_contributions, select_top_records

# Up to this many rows × parameters, the records are copied, so that no lazy field is affected by a later change to the
# caller's data.
_MAX_SNAPSHOT_CELLS = 200_000


def build_fit(specification: FitSpecification, dataset: Dataset, solution: Solution) -> Fit:
    """Build the result. Fields that need another pass over the records are evaluated on first access."""
    model, objective, counts = specification.model, specification.bound_objective.objective, dataset.counts
    names, point = model.params, solution.point

    def compute_value(total: float | None) -> float | None:
        return None if total is None else objective.compute_value(total, counts)

    value, lower_bound = compute_value(solution.total), compute_value(solution.lower_bound)
    loss_value = compute_value(solution.loss_total) if model.layout else value
    is_small = counts.positive_count * len(names) <= _MAX_SNAPSHOT_CELLS
    snapshot = dataset.create_snapshot() if is_small else None

    def get_fitted_records() -> Dataset:
        return snapshot or dataset.require_unchanged()

    def compute_uncertainty() -> Uncertainty:
        if solution.compute_uncertainty is None or point is None:
            return Uncertainty(method=None)
        return solution.compute_uncertainty(get_fitted_records())

    def get_profile_function(fit: Fit) -> LimitFunction | None:
        compute_limits = solution.compute_profile_limits
        if compute_limits is None or fit.uncertainty.interval_method != "profile":
            return None
        return lambda trees: compute_limits(fit, get_fitted_records(), trees)

    def build_params() -> dict[str, float]:
        assert point is not None
        return FrozenDict(zip(names, (point + 0.0).tolist(), strict=True))  # adding 0.0 turns −0.0 into 0.0

    def build_derived(fit: Fit) -> dict[str, DerivedQuantity]:
        return {} if point is None else build_derived_quantities(fit, specification.derived, get_profile_function(fit))

    outcome_transform = format_expression(model.outcome) if model.has_transformed_outcome else None
    lazy_digest = lazy_field(lambda: compute_outcome_digest(model.outcome, get_fitted_records()))
    inputs = lazy_field(lambda: compute_model_inputs(model.request, get_fitted_records))
    fit = Fit(
        **build_common_fields(dataset, objective, outcome_transform, lazy_digest, includes_penalty=True, inputs=inputs),
        unit=objective.get_value_unit(model.outcome_unit),
        scope=lazy_field(lambda: _describe_scope(specification, solution)),
        status=solution.status,
        model=lazy_field(lambda: describe_model(model)),
        params=None if point is None else lazy_field(build_params) if model.layout else build_params(),
        param_units=model.param_units,
        value=value,
        lower_bound=lower_bound,
        gap=None if value is None or lower_bound is None else value - lower_bound,
        loss_value=loss_value,
        penalty_value=None if value is None or loss_value is None else value - loss_value,
        certificate=solution.certificate,
        **_describe_optimal_set(model, dataset, solution),
        conflict=[specification.constraints[index] for index in solution.conflict_indices],
        constraints=_build_constraints(specification, solution, value),
        uncertainty=compute_uncertainty() if is_small and snapshot is None else lazy_field(compute_uncertainty),
        stderr=dependent_field(lambda fit: None if point is None else _compute_stderr(names, fit.uncertainty)),
        intervals=dependent_field(lambda fit: _compute_intervals(fit, get_profile_function(fit))),
        derived=dependent_field(build_derived) if specification.derived else {},
        level=specification.level,
        cluster=specification.cluster,
        time=specification.time,
        chi_square=_test_known_uncertainties(specification, dataset, solution),
        exact=solution.exact,
        largest=dependent_field(lambda fit: [] if point is None else _find_largest_losses(fit, get_fitted_records())),
        notes=solution.notes,
        calibration=None
        if model.layout or model.absorbed
        else dependent_field(lambda fit: summarise_calibration(fit, specification, get_fitted_records())),
        **solution.extra_fields,
    )
    return fit._attach_source((specification.bound_objective, dataset), specification.bound_objective.table.paths)


def describe_model(model: Model) -> ModelDescription:
    return ModelDescription(
        text=model.text,
        parameters=list(model.params),
        columns=model.columns,
        link=model.link,
        linear=model.linear_form is not None,
        formula=model.is_formula,
        classes=list(model.classes),
        positive=model.positive,
        levels=model.levels,
        date_levels=model.date_levels,
        knots=model.knots,
        outcome_unit=model.outcome_unit,
        outcome=encode_tree(model.outcome),
        predictors=[encode_tree(tree) for tree in model.predictors],
        blocks=model.layout.blocks if model.layout else model.blocks,
        open_categories=list(model.layout.open_categories) if model.layout else [],
        absorbed=list(model.absorbed),
        group_columns=model.group_columns,
        sigma_x=model.sigma_x,
        variance_inflation=model.variance_inflation and encode_tree(model.variance_inflation),
    )


def _describe_optimal_set(model: Model, dataset: Dataset, solution: Solution) -> dict[str, Any]:
    """Return the fields of a `Fit` that say which parameters the records do not determine."""
    names, ranges, directions = model.params, solution.ranges, solution.null_directions
    tolerances = None
    if directions is not None and directions.size and not model.layout:
        tolerances = compute_estimability_tolerances(model, dataset, directions)
    return {
        "unique": solution.unique,
        "ranges": None if ranges is None else dict(zip(names, (ranges + 0.0).tolist(), strict=True)),
        "undetermined": [] if directions is None else directions.T.tolist(),
        "estimability_tolerances": tolerances,
        "dependent": [names[index] for index in solution.dependent_indices],
        "runaway": [*(names[index] for index in solution.divergent_indices), *solution.divergent_levels],
    }


def _test_known_uncertainties(
    specification: FitSpecification, dataset: Dataset, solution: Solution
) -> ChiSquare | None:
    """Return the chi-square test, if the fit has `sigma` and its total is a sum of squares."""
    aggregator = specification.bound_objective.objective.aggregator
    is_sum = not (aggregator.epigraph or aggregator.is_tail or specification.model.layout)
    if specification.sigma_scale is None or not is_sum or solution.point is None or solution.total is None:
        return None
    record_count = dataset.counts.positive_count - solution.absorbed_rank
    return compute_chi_square(specification, solution.total, record_count, solution.null_directions)


def _build_constraints(
    specification: FitSpecification, solution: Solution, value: float | None
) -> list[ConstraintResult]:
    """Return each constraint with its activity and shadow price, where the multipliers are meaningful."""
    texts, rows = specification.constraints, specification.constraint_rows
    point = solution.point if solution.point is not None else solution.certificate.point
    has_open_gap = solution.status == "unproved" and solution.lower_bound is not None
    if not rows or point is None or solution.multipliers is None or has_open_gap:
        return [ConstraintResult(text=text, active=None, price=None) for text in texts]
    constraint_indices = np.array([row.constraint_index for row in rows])
    is_row_active = LinearConstraints.from_rows(rows, len(point)).find_active(np.asarray(point))
    if precise_params := solution.extra_fields.get("precise_params"):  # floats cannot resolve the slack of such a fit
        exact_point = list(precise_params.values())
        is_row_active &= (solution.multipliers != 0) | [compute_exact_slack(row, exact_point) <= 0 for row in rows]
    active_mask = np.bincount(constraint_indices, is_row_active) > 0
    multipliers = np.bincount(constraint_indices, np.abs(solution.multipliers))
    derivative = specification.bound_objective.objective.aggregator.differentiate(solution.total or 0.0, value or 0.0)
    return [
        ConstraintResult(text=text, active=is_active, price=multiplier * float(derivative) if is_active else 0.0)
        for text, is_active, multiplier in zip(texts, active_mask.tolist(), multipliers.tolist(), strict=True)
    ]


def _compute_stderr(names: Sequence[str], uncertainty: Uncertainty) -> dict[str, float | None]:
    if uncertainty.factor is None:
        return dict.fromkeys(names)
    row_norms = starmap(math.hypot, uncertainty.factor)  # hypot cannot overflow
    invalid_names = set(uncertainty.invalid)
    return {name: None if name in invalid_names else norm for name, norm in zip(names, row_norms, strict=True)}


def _compute_intervals(fit: Fit, compute_profile_limits: LimitFunction | None) -> dict[str, list[float] | None] | None:
    """Return the profile interval of each parameter of a curve, and otherwise that of its uncertainty."""
    if fit.params is None or fit.stderr is None:
        return None
    if compute_profile_limits is not None:
        limits = compute_profile_limits([*map(Parameter, fit.params)])
        is_undefined = np.isnan(limits).any(axis=1) | np.isin(list(fit.params), fit.uncertainty.invalid)
        return {name: None if is_undefined[index] else limits[index].tolist() for index, name in enumerate(fit.params)}
    return compute_param_intervals(fit, fit.params)


def _find_largest_losses(fit: Fit, dataset: Dataset) -> list[Contribution]:
    scorer = build_fit_scorer(fit)
    (pair,) = scorer.pairs
    if fit.model.sigma_x is not None:
        dataset = scorer.records

    def summarise_block(block: Block) -> tuple[TopRecords, float]:
        weighted_losses = block.apply_weights(pair.compute_losses(block))
        return select_top_records(weighted_losses, block), float(weighted_losses.sum())

    return build_contributions(*dataset.map_reduce(summarise_block))


def _describe_scope(specification: FitSpecification, solution: Solution) -> str:
    """State what the status does and does not claim."""
    claims = {
        "optimal": _("No other values of these parameters do better on these records, under this objective."),
        "local": _("No nearby values of these parameters do better on these records. Distant ones might."),
        "not_attained": _("On these records the objective approaches this value, but no finite parameters reach it."),
        "infeasible": _("No values of these parameters meet all the constraints, whatever the records."),
        "unproved": _("The search stopped short: other values of these parameters may do better."),
    }
    sentences: list[str] = [claims[solution.status]]
    if solution.status == "infeasible":
        return sentences[0]
    rows, names = specification.constraint_rows, specification.model.params
    fixed_names = [names[index] for index in list_fixed_indices(rows)]
    if fixed_names:
        sentences.append(
            _("With {names} fixed, other values of {names} were not examined.", names=format_list(fixed_names))
        )
    if len(fixed_names) < len(rows or specification.group_bounds):
        sentences.append(_("Values that break the constraints were not examined."))
    sentences.append(_("This does not show that the model is true, or that it will do as well on new data."))
    return join_messages(sentences)

"""The public function `verify`, which checks a fit's claims against the data without running a solver."""

import json
import os
from collections import defaultdict
from typing import Any, Unpack

from steelyard.data.table import ColumnRequest
from steelyard.errors import InputError
from steelyard.estimation.build_result import describe_model
from steelyard.estimation.family import is_convex
from steelyard.estimation.verify_claims import (
    CERTIFICATE_MISMATCH,
    DECIMAL_MISMATCH,
    MODEL_MISMATCH,
    describe_unproved_status,
)
from steelyard.estimation.verify_convex import find_convex_failures
from steelyard.estimation.verify_scope import CHECKED_MEMBERS, list_unchecked, list_unchecked_in_groups
from steelyard.execution.blas import single_threaded_blas
from steelyard.execution.dataset import Dataset
from steelyard.expressions.constraint_units import ConstraintUnitError
from steelyard.expressions.name_resolution import resolve_column
from steelyard.i18n import _, join_messages
from steelyard.models.absorbed_terms import restore_categories
from steelyard.models.specification import FitSpecification, rebuild_specification
from steelyard.objective.bound_objective import BoundObjective, allow_absent_labels
from steelyard.objective.objective import Objective
from steelyard.options import DataOptions
from steelyard.results.fit import Fit, ModelDescription
from steelyard.results.grouped_fit import Fits
from steelyard.results.record import to_json_types
from steelyard.results.result import BaseResult, public_api
from steelyard.results.saved import load_if_path
from steelyard.results.verification import Verification
from steelyard.scoring.alignment import restore_pivot
lazy from steelyard.estimation.absorbed.verification import find_absorbed_failures
lazy from steelyard.estimation.by_group import fit_groups
lazy from steelyard.estimation.nonlinear.verification import verify_local_fit
lazy from steelyard.estimation.penalized.exact_problem import check_exact_claim
lazy from steelyard.estimation.penalized.verification import find_penalized_failures
lazy from steelyard.estimation.tail.verification import find_tail_failures
lazy from steelyard.estimation.verify_exact import find_exact_failures, find_infeasibility_failures
lazy from steelyard.models.grouped_prediction import index_fitted_groups
lazy from steelyard.scoring.group_column import add_group_column

_GROUP_SUMMARY_FIELDS = ("status", "n", "params", "value")
_RECORD_MISMATCH = _("These are not the records that were fitted: a value differs, or rows were added or removed.")
_FIT_ACCESSORS = {"fit_path": "get_fit", "fits": "fit_of", "fit_each": "fits", "assay": "fit"}


def require_fit(result: BaseResult) -> Fit:
    """Return `result`, or raise `InputError` if it is not a single fit."""
    if not isinstance(result, Fit):
        message = _("This is not the result of a single fit. Give one, such as a file from fit --save.")
        if (accessor := _FIT_ACCESSORS.get(getattr(type(result), "kind", ""))) is not None:
            message = join_messages([message, _("In Python, take one from it with {name}.", name=accessor)])
        raise InputError(message)
    return result


@public_api
def verify(
    fit: Fit | Fits | str | os.PathLike[str], data: Any, *, weights: Any = None, **options: Unpack[DataOptions]
) -> Verification:
    """Check a fit's status, value and lower bound against the data, without running a solver.

    Parameters
    ----------
    fit : Fit, Fits or path
        A fit, the fits of groups, or the file in which one was saved.
    data : table or path
        The records that were fitted, in any order.
    weights : array, optional
        The weights again, if they were an array and the fit was loaded from a file.
    **options
        The options for reading `data`.

    Returns
    -------
    Verification
        `ok`, the reasons in `failures`, and the fields that were not checked in `unchecked`.

    Examples
    --------
    >>> import steelyard as sy
    >>> data = {"x": [0, 1, 2], "y": [1, 2, 2]}
    >>> sy.verify(sy.fit(data, "y ~ x"), data).ok
    True
    """
    source = load_if_path(fit)
    # Under mase and rmsse, each group has its own objective.
    fits = source if isinstance(source, Fits) and not Objective(source.objective.loss).is_scaled else None
    fit = require_fit(source) if fits is None else next(iter(index_fitted_groups(fits).values()))
    if weights is None and fit._has_data:
        weights = fit._get_source()[0].objective.weights
    data_options = fit.data._restore_options(options)
    data = restore_pivot(data, fit.data.pivot, allow_absent_labels(data_options), plain_names=True)
    bound_objective = BoundObjective(data, fit.objective._restore_objective(weights), allow_absent_labels(data_options))
    restore_categories(bound_objective, fit.model.absorbed)
    status: str
    if fits is None:
        failures, status, unchecked = _find_failures(fit, bound_objective), fit.status, list_unchecked(fit)
    else:
        failures, unchecked = _find_group_failures(fits, fit, bound_objective), list_unchecked_in_groups(fits)
        status = next((group.status for group in fits.groups if group.status != "optimal"), "optimal")
    result = Verification(ok=not failures, status=status, failures=failures, unchecked=unchecked)
    return result._add_input_paths(*source._input_paths, *bound_objective.table.paths)


def _find_failures(fit: Fit, bound_objective: BoundObjective) -> list[str]:
    """Check that the records, the constraints and the model are the fit's, and then its certificate."""
    request = fit.data._build_request(bound_objective.table)
    dataset = bound_objective.open_dataset(request._replace(exact=fit._is_exact))
    if dataset.counts.digest != fit.data.digest:
        return [_RECORD_MISMATCH]
    try:
        specification = _rebuild_specification(fit, bound_objective, dataset.request)
    except ConstraintUnitError as error:  # earlier releases saved fits with such constraints
        return [error.text]
    if bound_objective.objective.aggregator.is_ratio:  # its denominator needs the model's outcome
        dataset = bound_objective.open_dataset(dataset.request)
    return _find_claim_failures(fit, specification, dataset)


def _find_group_failures(fits: Fits, first: Fit, bound_objective: BoundObjective) -> list[str]:
    """Split the records as `fit` does, and check each group's saved fit in place of fitting it."""
    by, options = add_group_column(bound_objective, fits.by), bound_objective.options
    bound_objective.options = {**options, "missing": "drop"}
    specification = _rebuild_specification(first, bound_objective, first.data._build_request(bound_objective.table))
    bound_objective.options = options
    saved_fits, groups_by_digest = {group.name: group.fit for group in fits.groups}, defaultdict(list)
    for group in fits.groups:
        if group.fit is not None:
            groups_by_digest[group.fit.data.digest].append((group, group.fit))

    def check_group(specification: FitSpecification, dataset: Dataset) -> Fit:
        if dataset.counts.digest not in groups_by_digest:
            raise InputError(_RECORD_MISMATCH)
        for group, fit in groups_by_digest[dataset.counts.digest]:
            has_same_settings = _list_settings(fit) == _list_settings(first)
            if not has_same_settings or any(group[name] != fit[name] for name in _GROUP_SUMMARY_FIELDS):
                raise InputError(_("Its fit disagrees with its summary, or with the settings of the other groups."))
            if failures := _find_claim_failures(fit, specification, dataset):
                raise InputError(join_messages(failures))
        return fit

    problems: dict[str, str | None] = dict.fromkeys(saved_fits, _RECORD_MISMATCH)
    for checked in fit_groups(specification, by, check_group, allow_batching=False).groups:
        saved_fit = saved_fits.get(checked.name)
        if checked.fit is None:
            problems[checked.name] = checked.problem
        else:
            is_same = saved_fit is not None and saved_fit.data.digest == checked.fit.data.digest
            problems[checked.name] = None if is_same else _RECORD_MISMATCH
    return [_("In {name}: {problem}", name=name, problem=problem) for name, problem in problems.items() if problem]


def _list_settings(fit: Fit) -> list[Any]:
    """Return what defines the problem, apart from the model and the records."""
    objective_settings = [fit.objective[name] for name in ("sigma", *sorted(CHECKED_MEMBERS["objective"]))]
    constraints = [constraint.text for constraint in fit.constraints]
    return [objective_settings, constraints, fit.data.numbers, fit.data.labels, fit.data.missing]


def _rebuild_specification(fit: Fit, bound_objective: BoundObjective, request: ColumnRequest) -> FitSpecification:
    # "." in a formula must expand to the same columns as it did in the fit.
    table = bound_objective.table
    fitted_columns = {column for name in request.numbers for column in table.matrices.get(name, (name,))}
    fitted_columns.update(resolve_column(name, table) for name in fit.model.levels)
    other_columns = [name for name in table.column_names if name not in fitted_columns]
    return rebuild_specification(
        fit, bound_objective, exact=fit._is_exact, cluster=fit.cluster, time=fit.time, reserved_columns=other_columns
    )


def _find_claim_failures(fit: Fit, specification: FitSpecification, dataset: Dataset) -> list[str]:
    model = specification.model
    points = (fit.params, fit.precise_params, fit.exact.params if fit.exact else None)
    has_model_parameters = all(list(point) == fit.model.parameters for point in points if point)
    if not has_model_parameters or _normalise_model(fit.model) != _normalise_model(describe_model(model)):
        return [MODEL_MISMATCH]
    if fit.params is not None:  # a formula names its parameters after the columns, whose case may differ
        fit = fit._replace(params=dict(zip(model.params, fit.params.values(), strict=True)))
    if fit.n != dataset.counts.positive_count:
        return [
            _(
                "The result counts {claimed} records, and the data has {found}.",
                claimed=fit.n,
                found=dataset.counts.positive_count,
            )
        ]
    return _find_certificate_failures(fit, specification, dataset)


def _normalise_model(model: ModelDescription) -> str:
    """Serialize a model for a comparison that ignores the case of column names."""
    return json.dumps(to_json_types(model), ensure_ascii=False).casefold()


def _find_certificate_failures(fit: Fit, specification: FitSpecification, dataset: Dataset) -> list[str]:
    if fit.status == "unproved":
        return [_("This fit is unproved, so it has no proof to check.")]
    if fit.status == "infeasible":
        return find_infeasibility_failures(fit, specification)
    is_tail = specification.bound_objective.objective.aggregator.is_tail
    if is_tail and (fit.exact is not None or not is_convex(specification)):
        return [CERTIFICATE_MISMATCH]
    if not is_convex(specification):
        return verify_local_fit(fit, specification, dataset)
    if fit.exact is not None:
        return find_exact_failures(
            fit, specification, dataset, check_exact_claim if specification.model.layout else None
        )
    try:
        with single_threaded_blas(dataset.table.row_count):
            return _find_float_failures(fit, specification, dataset)
    except InputError:
        raise
    except ValueError, IndexError, TypeError, OverflowError:  # a vector is missing, of the wrong shape or not finite
        return [CERTIFICATE_MISMATCH]


def _find_float_failures(fit: Fit, specification: FitSpecification, dataset: Dataset) -> list[str]:
    """Choose the verifier of a convex fit. The penalised and tail ones accept no status but `optimal`."""
    model = specification.model
    has_zero_infimum = (fit.status, fit.value) == ("not_attained", 0)  # a tail mean has that if the plain mean does
    if fit.precise_params and [*map(float, fit.precise_params.values())] != [*(fit.params or {}).values()]:
        return [DECIMAL_MISMATCH]
    if model.absorbed:
        find_failures = find_absorbed_failures
    elif model.layout is not None:
        find_failures = find_penalized_failures
    elif specification.bound_objective.objective.aggregator.is_tail and not has_zero_infimum:
        find_failures = find_tail_failures
    else:
        return find_convex_failures(fit, specification, dataset)
    if (fit.status != "optimal" and not model.absorbed) or fit.params is None:
        return [describe_unproved_status(fit)]
    return find_failures(fit, specification, dataset)

"""The validated specification of a fit: objective, model, constraints and options."""

from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from typing import TYPE_CHECKING

from steelyard.data.table import ColumnRequest
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset, build_request
from steelyard.expressions.constraints import ConstraintRow, list_constraints
from steelyard.expressions.name_resolution import find_name, resolve_column
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.models.absorbed_terms import check_absorbed_options
from steelyard.models.model import Model
from steelyard.models.model_cache import read_model_cached
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.losses.base import Loss
from steelyard.objective.objective import Objective, specifies_variance
from steelyard.scoring.group_column import resolve_cluster
from steelyard.validation import check_choice, check_level, validate_folds, validate_seed
lazy from steelyard.models.derived import read_derived
lazy from steelyard.models.errors_in_variables import add_input_errors
lazy from steelyard.models.monotone import read_model_constraints
lazy from steelyard.models.parameter_groups import SharedParameters, expand_groups, find_group_columns
lazy from steelyard.models.sigma import read_sigma_scale
lazy from steelyard.results.fit import Fit

if TYPE_CHECKING:  # `dataclass` evaluates annotations, which would resolve a lazy import
    from steelyard.models.derived import DerivedDefinition
    from steelyard.models.parameter_groups import ParameterGroups
    from steelyard.solvers.nonlinear.branch_and_bound import SearchLimits


class FitSpecification(FrozenDataclass):
    """Everything that defines a fit."""

    bound_objective: BoundObjective
    model: Model
    constraints: list[str]
    constraint_rows: list[ConstraintRow]  # the constraints as linear rows over the parameters, with units converted
    start: Mapping[str, float] | None
    exact: bool
    stderr: str | None
    cluster: str | None
    level: float
    time: str | None = None  # a column, or "row" for the row order
    sigma_scale: float | None = None  # with `sigma`, the standard deviation of a record of weight 1
    derived: tuple[DerivedDefinition, ...] = ()
    global_search: SearchLimits | None = None
    folds: int | None = None  # of the cross-validation that chooses the strength of the penalty
    seed: int = 0
    groups: ParameterGroups | None = None
    group_bounds: list[ConstraintRow] = field(default_factory=list)  # rows over the parameters of `groups.template`
    needs_ranges: bool = True  # False if any one optimum of a piecewise-linear loss will do

    @property
    def is_tuned(self) -> bool:
        penalty = self.bound_objective.objective.active_penalty
        return penalty is not None and penalty.is_tuned

    @property
    def is_independent(self) -> bool:
        return self.cluster is None and self.time is None

    def open_dataset(self, other_columns: ColumnRequest | None = None) -> Dataset:
        """Return the records with the columns that the fit reads, and `other_columns`."""
        request, table = self.model.request, self.bound_objective.table
        if self.cluster or self.exact:
            request |= ColumnRequest(labels=(self.cluster,) if self.cluster else (), exact=self.exact)
        if self.time is not None and self.time in table.column_names:
            is_text = table.get_column_kind(self.time) == "text"
            request |= ColumnRequest(labels=(self.time,)) if is_text else ColumnRequest((self.time,))
        return self.bound_objective.open_dataset(request if other_columns is None else request | other_columns)


def read_specification(
    bound_objective: BoundObjective,
    model_text: str,
    *,
    subject_to: str | Sequence[str] = (),
    start: Mapping[str, float] | None = None,
    params: Sequence[str] | None = None,
    exact: bool = False,
    stderr: str | None = None,
    cluster: str | None = None,
    time: str | None = None,
    level: float = 0.95,
    derived: Mapping[str, str] | None = None,
    folds: int | None = None,
    seed: int = 0,
    shared: SharedParameters | None = None,
    group_columns: Mapping[str, str | None] | None = None,
    sigma_x: str | float | None = None,
    reserved_columns: Sequence[str] = (),
    is_saved: bool = False,
    saved_knots: dict[str, list[float]] | None = None,
) -> FitSpecification:
    """Validate the arguments of a fit. "." in a formula excludes the reserved columns, such as groups or time."""
    _check_loss(bound_objective.loss)
    _check_stderr(stderr, bound_objective.objective, is_independent=cluster is None and time is None)
    check_level(level)
    if (scaler := bound_objective.series_scaler) is not None and scaler.series_columns:
        reserved_columns = [*reserved_columns, *scaler.series_columns, *filter(None, [time])]
        if len(scaler.series_columns) == 1 and not is_saved:  # as in `risk`, `time` then only orders the training rows
            cluster, time = cluster or scaler.series_columns[0], None
    if cluster is not None:
        cluster = resolve_cluster(cluster, bound_objective.table)
        reserved_columns = [*reserved_columns, cluster]
    if time is not None and (time != "row" or find_name(time, bound_objective.table.column_names)):
        time = resolve_column(time, bound_objective.table)
        reserved_columns = [*reserved_columns, time]
    reserved_columns = [*reserved_columns, *bound_objective.tail_columns]
    if isinstance(sigma_x, str):
        reserved_columns = [*reserved_columns, *build_request(bound_objective.resolve_expression(sigma_x, "")).numbers]
    model = read_model_cached(
        model_text, bound_objective, params, reserved_columns, is_saved=is_saved, saved_knots=saved_knots
    )
    bound_objective.outcome = model.outcome
    if not is_saved and (shared is not None or ("[" in model.text and not model.is_formula)):
        column_names = bound_objective.table.column_names
        group_columns = find_group_columns(model, column_names, shared, checks_typos=params is None)
    groups = None
    if group_columns and any(group_columns.values()):
        model, groups = expand_groups(model, group_columns, bound_objective)
    if bound_objective.objective.active_penalty is not None:
        _check_penalty(bound_objective, model, exact=exact, stderr=stderr)
    constraints = list_constraints(subject_to)
    if model.absorbed:
        options = {"subject_to": constraints, "exact=True": exact, "classes > 2": model.classes}
        check_absorbed_options({**options, "sigma_x": sigma_x is not None})
    rows = [] if model.blocks or not constraints else read_model_constraints(constraints, model, bound_objective.table)
    sigma_scale = (
        None if bound_objective.objective.sigma is None else read_sigma_scale(bound_objective, model.outcome_unit)
    )
    if sigma_x is not None:
        model = add_input_errors(model, bound_objective, sigma_x, sigma_scale)
    definitions = () if derived is None else read_derived(derived, model)
    specification = FitSpecification(
        bound_objective, model, constraints, rows, start, exact, stderr, cluster, level, time, sigma_scale, definitions
    )
    if groups is not None:
        specification = replace(specification, groups=groups, group_bounds=groups.read_bounds(constraints))
    if folds is None and type(seed) is int and not seed:
        return specification
    if folds is not None and not specification.is_tuned:
        raise InputError(_('folds needs a strength that cross-validation chooses, as in penalty="lasso(cv)".'))
    return replace(specification, folds=validate_folds(folds), seed=validate_seed(seed))


def rebuild_specification(
    fit: Fit,
    bound_objective: BoundObjective,
    *,
    exact: bool = False,
    cluster: str | None = None,
    time: str | None = None,
    reserved_columns: Sequence[str] = (),
) -> FitSpecification:
    """Rebuild the specification of an existing fit from its model and constraints."""
    table, saved_columns = bound_objective.table, fit.model.group_columns
    return read_specification(
        bound_objective,
        fit.model.text,
        subject_to=[constraint.text for constraint in fit.constraints],
        params=None if fit.model.formula else list(saved_columns) or fit.model.parameters,
        group_columns={name: column and resolve_column(column, table) for name, column in saved_columns.items()},
        sigma_x=fit.model.sigma_x,
        exact=exact,
        cluster=cluster,
        time=time,
        reserved_columns=reserved_columns,
        is_saved=True,
        saved_knots=fit.model.knots,
    )


def _check_loss(loss: Loss) -> None:
    if loss.fit_instead is not None and not loss.is_classification:
        raise InputError(
            _(
                "{loss} can score but not fit. Fit {other} loss, then score the predictions under {loss}.",
                loss=loss.name,
                other=loss.fit_instead,
            )
        )
    if loss.fit_instead is not None:
        raise InputError(
            _(
                "{loss} loss can score but not fit: it is not convex in a model's log-odds, so no optimum could be "
                "proved. Fit {other} loss, then score that fit under {loss}.",
                loss=loss.name,
                other=loss.fit_instead,
            )
        )


def _check_penalty(bound_objective: BoundObjective, model: Model, *, exact: bool, stderr: str | None) -> None:
    loss, objective = bound_objective.loss, bound_objective.objective
    if model.layout is None or not (loss.is_piecewise_linear or (loss.is_smooth and loss.link == model.link)):
        raise InputError(
            _("A penalty needs a named convex loss, and a model that is linear in its parameters, such as a formula.")
        )
    if stderr is not None:
        raise InputError(_("A penalised fit has no standard errors. Leave out stderr=."))
    is_quadratic = loss.is_least_squares and objective.aggregator.is_additive
    if exact and (not is_quadratic or model.layout.blocks or objective.active_penalty.needs_strength):  # type: ignore[union-attr]
        raise InputError(
            _(
                "With a penalty, exact=True needs a mean or sum of squared losses, a given strength, and at most 64 "
                "parameters in a block or category. Leave out exact=True."
            )
        )


def _check_stderr(stderr: str | None, objective: Objective, *, is_independent: bool) -> None:
    if stderr is None:
        return
    check_choice("stderr", stderr, ("classical", "robust"))
    if stderr == "classical" and not (is_independent and specifies_variance(objective.weights, objective.weight_kind)):
        raise InputError(
            _(
                "Classical standard errors need independent records, and precision or frequency weights if any. "
                "Leave out stderr=."
            )
        )

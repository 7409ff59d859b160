"""Models that can be refitted to any subset of the records."""

from collections.abc import Sequence
from dataclasses import replace

from steelyard.comparison.threshold import ThresholdProblem
from steelyard.comparison.threshold_rule import restore_problem
from steelyard.data.table import ColumnRequest
from steelyard.errors import InputError
from steelyard.estimation.by_group import fit_groups
from steelyard.estimation.fit import fit_records
from steelyard.execution.dataset import Dataset
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.inference.dependence import Dependence, RowFilter
from steelyard.models.specification import FitSpecification, read_specification, rebuild_specification
from steelyard.objective.bound_objective import WEIGHTS_COLUMN, BoundObjective, allow_absent_labels
from steelyard.results.fit import Fit
from steelyard.results.grouped_fit import Fits
from steelyard.results.threshold import Threshold
from steelyard.risk_estimation.training_overlap import merge_group_fits
from steelyard.scoring.group_column import add_group_column
lazy from steelyard.solvers.nonlinear.branch_and_bound import SearchLimits


class GroupedSpecification(FrozenDataclass):
    specification: FitSpecification
    by: str


type Specification = FitSpecification | GroupedSpecification | ThresholdProblem


def parse_specification(
    model: str, bound_objective: BoundObjective, reserved_columns: Sequence[str]
) -> FitSpecification:
    """Parse `model`. A loss that cannot be optimised is replaced by its surrogate."""
    surrogate = bound_objective.loss.fit_instead
    if surrogate is not None:
        positive_label = bound_objective.loss.positive
        if positive_label is not None:
            quote = "'" if '"' in positive_label else '"'
            surrogate = f"{surrogate}(positive={quote}{positive_label}{quote})"
        objective = bound_objective.objective.replace(loss=surrogate)
        bound_objective = BoundObjective(bound_objective.table, objective, bound_objective.options)
    return read_specification(bound_objective, model, reserved_columns=reserved_columns)


def restore_specification(fit: Fit | Fits | Threshold, bound_objective: BoundObjective) -> Specification:
    """Bind the model, objective and constraints of `fit` to the table of `bound_objective`."""
    if isinstance(fit, Fits):
        by = add_group_column(bound_objective, fit.by)
        shared = restore_specification(merge_group_fits(fit), bound_objective)
        assert isinstance(shared, FitSpecification)
        return GroupedSpecification(shared, by)
    weights = None
    if fit.objective.weights == WEIGHTS_COLUMN:
        weights = bound_objective.objective.weights
        if isinstance(weights, str | None):
            raise InputError(_("Its weights were an array. Give the same weights in the objective of this call."))
    if isinstance(fit, Threshold):
        return restore_problem(fit, bound_objective.table, bound_objective.options, weights)
    fit_objective = BoundObjective(
        bound_objective.table, fit.objective._restore_objective(weights), allow_absent_labels(bound_objective.options)
    )
    unused_columns = fit.data._list_unused_columns(fit_objective.table, ignored=[fit.cluster, fit.time])
    if fit.path is not None:  # the choice of the strength is repeated too
        specification = rebuild_specification(
            fit, fit_objective, cluster=fit.cluster, time=fit.time, reserved_columns=unused_columns
        )
        return replace(specification, folds=fit.path.folds, seed=fit.path.seed or 0)
    specification = rebuild_specification(fit, fit_objective, reserved_columns=unused_columns)
    if fit.model.linear:
        return specification
    # A descent from the parameters would stay in the basin that the held-out records helped to choose.
    limits = None if fit.certificate.partition is None else SearchLimits(returns_on_interrupt=False)
    if len(fit.optima or ()) > 1:  # a multistart search chose among them
        return replace(specification, global_search=limits)
    return replace(specification, start=fit.params, global_search=limits)


def apply_tuning_plan(specification: Specification, dependence: Dependence, seed: int) -> Specification:
    """Make the folds that tune a penalty respect the records' dependence, unless they have their own."""
    if not isinstance(specification, FitSpecification) or not specification.is_tuned:
        return specification
    return replace(
        specification,
        cluster=specification.cluster or getattr(dependence.cluster, "column", None),
        time=specification.time or getattr(dependence.time, "column", None),
        seed=seed if specification.folds is None else specification.seed,
    )


def fit_subset(
    specification: Specification, request: ColumnRequest, row_filter: RowFilter | None = None
) -> Fit | Fits | Threshold:
    """Fit to the filtered rows. `request` has every candidate's columns, so all drop the same incomplete rows."""

    def select_rows(dataset: Dataset) -> Dataset:
        return dataset if row_filter is None else dataset.filter_rows(row_filter)

    if isinstance(specification, ThresholdProblem):
        return specification.solve(
            select_rows(specification.bound_objective.open_dataset(specification.request | request))
        )
    if isinstance(specification, GroupedSpecification):
        subset = select_rows(specification.specification.open_dataset(request))
        fits = fit_groups(
            specification.specification, specification.by, fit_records, allow_batching=True, subset=subset
        )
        for group in fits.groups:
            if not group._is_solved:
                raise InputError(_("Group {name} has no fit. {problem}", name=group.name, problem=group.problem or ""))
        return fits
    fit = fit_records(specification, select_rows(specification.open_dataset(request)))
    if not fit.answered:
        raise InputError(
            _(
                "The fit has status {status}, so it gives no predictions. Simplify the model, or bound its parameters.",
                status=fit.status,
            )
        )
    return fit

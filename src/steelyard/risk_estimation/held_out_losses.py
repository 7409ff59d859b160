"""Turn candidates into losses on records that none of them was fitted to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import field
from functools import partial
from typing import Any

import numpy as np

from steelyard.data.table import Array, Block, ColumnRequest, Table
from steelyard.errors import InputError
from steelyard.execution.dataset import build_request
from steelyard.expressions.ast import ONE, Node
from steelyard.expressions.name_resolution import find_name
from steelyard.expressions.printer import format_expression
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list
from steelyard.inference.dependence import Dependence, RowFilter
from steelyard.models.absorbed_terms import restore_categories
from steelyard.models.specification import FitSpecification
from steelyard.objective.bound_objective import BoundObjective
from steelyard.resampling.cross_validation import CrossValidation, LossFunction, cross_validate
from steelyard.resampling.folds import make_folds
from steelyard.results.risk import EvaluationMode
from steelyard.reweighting.loss_stream import LossStream, build_loss_stream
from steelyard.scoring.group_column import add_group_column
from steelyard.scoring.prediction import is_model
from steelyard.scoring.scorer import LossEvaluator, Scorer
lazy from steelyard.risk_estimation.refitting import (
    Specification,
    apply_tuning_plan,
    fit_subset,
    parse_specification,
    restore_specification,
)
lazy from steelyard.risk_estimation.training_overlap import find_training_rows

_FITTED_KINDS = ("fit", "fits", "threshold")


class HoldOutPlan(FrozenDataclass):
    """How training records are separated from evaluation records."""

    dependence: Dependence
    fold_count: int | None
    seed: int
    id_column: str | None
    fitted_on: Any

    @property
    def reserved_columns(self) -> list[str]:
        """The cluster, time and id columns, which are neither model inputs nor candidates."""
        columns = [*(key.column for key in self.dependence.keys), self.id_column]
        return [column for column in columns if column]


class HeldOutLosses(FrozenDataclass):
    scorer: Scorer  # with each model fitted to all the records
    stream: LossStream
    evaluation_modes: dict[str, EvaluationMode]
    training_streams: dict[str, LossStream] = field(default_factory=dict)  # each model on its training records
    cross_validation: CrossValidation | None = None
    notes: list[str] = field(default_factory=list)
    unchecked_fits: list[str] = field(default_factory=list)  # their overlap with the records is unknown

    def get_variance_inflation(self, names: Sequence[str]) -> Array | None:
        """Return a factor for each of `names`, or None without cross-validation."""
        if self.cross_validation is None:
            return None
        is_refitted = [self.evaluation_modes[name] == "cross_validated" for name in names]
        return np.where(is_refitted, self.cross_validation.variance_inflation, 1.0)


def build_held_out_losses(
    bound_objective: BoundObjective,
    actual: Any,
    candidates: dict[str, Any],
    extra_columns: ColumnRequest,
    plan: HoldOutPlan,
) -> HeldOutLosses:
    """Cross-validate models and fits to these same records, and exclude the records that other fits were trained on."""
    objective, table = bound_objective.objective, bound_objective.table
    model_names = [name for name, candidate in candidates.items() if is_model(candidate, table)]
    fits = {name: item for name, item in candidates.items() if getattr(type(item), "kind", None) in _FITTED_KINDS}
    modes: dict[str, EvaluationMode] = {name: "held_out" if name in fits else "fixed" for name in candidates}
    if not model_names and not fits:
        scorer = Scorer(bound_objective, actual, candidates, extra_columns)
        stream = build_loss_stream(objective, scorer.records, extra_columns, scorer.loss_evaluator, len(candidates))
        return HeldOutLosses(scorer, stream, modes)

    training_filters, extra_columns = _find_training_filters(fits, bound_objective, plan, extra_columns)
    fixed_candidates = {name: candidate for name, candidate in candidates.items() if name not in model_names}
    fixed_scorer = Scorer(bound_objective, actual, fixed_candidates, extra_columns)

    reserved_columns = [*plan.reserved_columns, *_find_prediction_columns(candidates, table)]
    models = {name: parse_specification(candidates[name], bound_objective, reserved_columns) for name in model_names}
    request = fixed_scorer.records.request
    for name, specification in models.items():
        _check_outcome(name, specification, fixed_scorer)
        restore_categories(bound_objective, specification.model.absorbed)  # a surrogate loss has its own table
        request |= specification.model.request
    specifications: dict[str, Specification] = dict(models)

    full_overlaps, partial_overlaps, notes = _classify_overlaps(bound_objective, request, training_filters)
    if model_names and (penalty := bound_objective.objective.penalty) is not None:
        notes.append(_("Models are fitted with the penalty {penalty}, which no loss here includes.", penalty=penalty))
    for name in full_overlaps:
        with _prefix_errors(name):
            specifications[name] = restore_specification(candidates[name], bound_objective)

    specifications = {
        name: apply_tuning_plan(item, plan.dependence, plan.seed) for name, item in specifications.items()
    }
    predictions = candidates | _list_predictions(fixed_scorer)
    predictions |= _fit_models({name: specifications[name] for name in model_names}, request)
    scorer = Scorer(bound_objective, fixed_scorer.actual, predictions, request)
    scorer.unit = fixed_scorer.unit
    build_stream = partial(build_loss_stream, objective, scorer.records, extra_columns)
    training_streams = {
        pair.prediction.name: build_stream(LossEvaluator((pair,)), 1, partial_overlaps.get(pair.prediction.name))
        for pair in scorer.pairs
        if pair.prediction.name in specifications or pair.prediction.name in partial_overlaps
    }

    compute_losses: LossFunction = scorer.loss_evaluator
    exclusions = list(partial_overlaps.values())
    cross_validation = None
    if specifications:
        cross_validation = _cross_validate_models(scorer, specifications, plan)
        compute_losses = cross_validation.compute_losses
        exclusions.append(cross_validation.folds.is_training_only)
        modes |= dict.fromkeys(specifications, "cross_validated")
    stream = build_stream(compute_losses, len(candidates), partial(_exclude_rows, exclusions) if exclusions else None)
    unchecked_fits = [name for name in fits if name not in training_filters]
    return HeldOutLosses(scorer, stream, modes, training_streams, cross_validation, notes, unchecked_fits)


def check_has_held_out(summary: object) -> None:
    """`summary` is the result of a pass over a `LossStream`, which is None if it has no records."""
    if summary is None:
        raise InputError(_("Every record was used to train one of the fits, so none is held out. Pass other records."))


def _list_predictions(scorer: Scorer) -> dict[str, Any]:
    """Return candidates for another scorer. A comparison of labels is undone, so that it is not encoded twice."""
    return {
        pair.prediction.name: pair.serialize_prediction() if pair.actual == ONE else pair.prediction
        for pair in scorer.pairs
    }


def _find_training_filters(
    fits: dict[str, Any], bound_objective: BoundObjective, plan: HoldOutPlan, request: ColumnRequest
) -> tuple[dict[str, RowFilter], ColumnRequest]:
    """Return a filter for each fit whose training records can be identified, and `request` with their columns."""
    filters = {}
    for name, fit in fits.items():
        if fit.kind == "threshold" and fit.by:  # its digest covers the group column
            add_group_column(bound_objective, fit.by)
        training_rows = find_training_rows(fit, name, bound_objective, plan.id_column, plan.fitted_on)
        if training_rows is not None:
            filters[name] = training_rows.row_filter
            request |= training_rows.request
    return filters, request


def _classify_overlaps(
    bound_objective: BoundObjective, request: ColumnRequest, training_filters: dict[str, RowFilter]
) -> tuple[list[str], dict[str, RowFilter], list[str]]:
    """Return the fits trained on all of the records, those trained on some of them, and a note about each."""
    dataset = bound_objective.open_dataset(request)
    counts = dataset.map_reduce(
        lambda block: {name: int(row_filter(block).sum()) for name, row_filter in training_filters.items()}
    )
    full_overlaps = [name for name, count in counts.items() if count == dataset.counts.positive_count]
    partial_overlaps = {
        name: training_filters[name] for name, count in counts.items() if 0 < count < dataset.counts.positive_count
    }
    notes: list[str] = [
        _("{name} was fitted to these very records, so its model was cross-validated.", name=name)
        for name in full_overlaps
    ]
    notes += [
        _(
            "{name} was fitted to {count} of these records. They are left out, for every candidate alike.",
            name=name,
            count=counts[name],
        )
        for name in partial_overlaps
    ]
    return full_overlaps, partial_overlaps, notes


def _cross_validate_models(
    scorer: Scorer, specifications: dict[str, Specification], plan: HoldOutPlan
) -> CrossValidation:
    records = scorer.records
    predictions = _list_predictions(scorer)

    def fit_fold(training_filter: RowFilter) -> tuple[LossFunction, Sequence[int]]:
        fits = _fit_models(specifications, records.request, training_filter)
        return Scorer(scorer.bound_objective, scorer.actual, predictions | fits).loss_evaluator, [
            fit.n for fit in fits.values()
        ]

    outcome = ColumnRequest(
        tuple(name for name in build_request(scorer.actual).numbers if name in records.request.numbers)
    )
    folds = make_folds(records, outcome, plan.dependence, plan.fold_count, plan.seed)
    return cross_validate(records, folds, fit_fold, len(predictions))


def _fit_models(
    specifications: dict[str, Specification], request: ColumnRequest, row_filter: RowFilter | None = None
) -> dict[str, Any]:
    fits = {}
    for name, specification in specifications.items():
        with _prefix_errors(name):
            fits[name] = fit_subset(specification, request, row_filter)
    return fits


@contextmanager
def _prefix_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(
            _("{name} cannot be cross-validated on these records. {problem}", name=name, problem=error.text)
        ) from None


def _check_outcome(name: str, specification: FitSpecification, scorer: Scorer) -> None:
    model_columns = collect_columns(specification.model.outcome)
    actual_columns = collect_columns(scorer.actual)
    if model_columns.isdisjoint(actual_columns) and actual_columns.issubset(scorer.bound_objective.table.column_names):
        raise InputError(
            _(
                "{name} predicts {outcome}, but is to be judged on {actual}. Name the same outcome in both.",
                name=name,
                outcome=format_list(sorted(model_columns)),
                actual=format_expression(scorer.actual),
            )
        )


def collect_columns(tree: Node | None) -> set[str]:
    """Return the names of the columns that an expression reads."""
    request = build_request(tree)
    return {*request.numbers, *request.labels}


def _find_prediction_columns(candidates: dict[str, Any], table: Table) -> list[str]:
    """Return the candidates that are columns, which "." in a formula must not expand to."""
    columns = (
        find_name(candidate, table.column_names) for candidate in candidates.values() if isinstance(candidate, str)
    )
    return [column for column in columns if column]


def _exclude_rows(exclusions: Sequence[RowFilter], block: Block) -> Array:
    return np.asarray(~np.any([is_excluded(block) for is_excluded in exclusions], axis=0))

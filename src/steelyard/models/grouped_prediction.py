"""Apply a fit that was made with `by` to a table: each row is predicted by the fit of its group."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from steelyard.data.table import Array, Block, ColumnRequest
from steelyard.errors import InputError
from steelyard.expressions.ast import Node
from steelyard.expressions.group_switch import iter_group_rows, make_group_switch
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.models.prediction import build_fit_prediction, build_response_prediction, evaluate_rows
from steelyard.objective.bound_objective import BoundObjective
from steelyard.options import DataOptions
from steelyard.results.fit import Fit
from steelyard.results.grouped_fit import Fits
from steelyard.scoring.alignment import bind_new_inputs
from steelyard.scoring.group_column import add_group_column
from steelyard.scoring.prediction import Prediction


class GroupValidator(FrozenDataclass):
    """Rejects a row whose group has no fit, and applies the checks of each fit to its own rows."""

    column: str
    code_by_label: dict[str, int]
    validators: list[Callable[[Block], None] | None]

    def __call__(self, block: Block) -> None:
        labels = block.labels[self.column]
        codes = labels.recode(self.code_by_label)
        if codes.min() < 0:
            raise InputError(
                _(
                    "Row {row} is in the group {label} of {name}, which has no fitted parameters. Fit that group, "
                    "or leave it out with where=.",
                    row=block.format_row(codes.argmin()),
                    label=labels.to_strings()[codes.argmin()],
                    name=self.column,
                )
            )
        if any(self.validators):
            for code, indices in iter_group_rows(codes):
                if (validate := self.validators[code]) is not None:
                    validate(block.take(indices))


def index_fitted_groups(fits: Fits) -> dict[str, Fit]:
    """Return the fits that have parameters, by group."""
    fitted = {group.name: group.fit for group in fits.groups if group.params is not None and group.fit is not None}
    if not fitted:
        raise InputError(_("No group has fitted parameters to predict with. Print the fit to see why."))
    return fitted


def _combine_predictions(fits: Fits, bound_objective: BoundObjective, build: Callable[[Fit], Prediction]) -> Prediction:
    column = add_group_column(bound_objective, fits.by)
    predictions = {label: build(fit) for label, fit in index_fitted_groups(fits).items()}
    first = next(iter(predictions.values()))  # the groups share the model, and so its classes, link and columns
    trees = tuple(
        make_group_switch(column, {label: prediction.trees[index] for label, prediction in predictions.items()})
        for index in range(len(first.trees))
    )
    code_by_label = {label: code for code, label in enumerate(predictions)}
    validator = GroupValidator(column, code_by_label, [prediction.validator for prediction in predictions.values()])
    request = first.validator_request | ColumnRequest(labels=(column,))
    return replace(first, trees=trees, validator=validator, validator_request=request)


def build_grouped_prediction(
    fits: Fits, name: str, bound_objective: BoundObjective, unit: str | None, actual: Node
) -> Prediction:
    return _combine_predictions(
        fits, bound_objective, lambda fit: build_fit_prediction(fit, name, bound_objective, unit, actual)
    )


def build_grouped_response(fits: Fits, bound_objective: BoundObjective) -> Prediction:
    return _combine_predictions(
        fits, bound_objective, lambda fit: build_response_prediction(fit, fits.model, bound_objective, None)
    )


def bind_grouped_inputs(fits: Fits, data: Any, options: DataOptions) -> BoundObjective:
    return bind_new_inputs(data, next(iter(index_fitted_groups(fits).values())).data.pivot, options)


def predict_groups(fits: Fits, data: Any, options: DataOptions) -> Array:
    bound_objective = bind_grouped_inputs(fits, data, options)
    return evaluate_rows(build_grouped_response(fits, bound_objective), bound_objective)

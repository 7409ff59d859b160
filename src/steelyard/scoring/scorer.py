"""The loss of each candidate on each record, which `score`, `compare`, `risk` and the ledgers share."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from steelyard.data.table import Array, Block, ColumnRequest
from steelyard.errors import InputError
from steelyard.execution.dataset import build_request, check_finite, evaluate_finite_rows
from steelyard.expressions.ast import ONE, Column, LabelEquality, LabelTest, Node
from steelyard.expressions.evaluate import broadcast_to_rows, evaluate
from steelyard.expressions.printer import format_expression
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.objective.aggregates import TailMean
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.losses.base import Loss, SmoothLoss
from steelyard.objective.losses.classification import ClassificationLoss
from steelyard.objective.losses.costs import CostMatrix
from steelyard.objective.losses.sample_metrics import SampleMetric
from steelyard.scoring import classes
from steelyard.scoring.distributions import check_same_levels
from steelyard.scoring.label_matching import check_label_encoding, find_predicted_positive
from steelyard.scoring.prediction import INFINITE_ETA, Prediction, build_prediction
from steelyard.scoring.tails import Tail, find_tails
lazy from steelyard.execution.exact import evaluate_exact_rows
lazy from steelyard.expressions.rational import EXACT, make_irrational_error
lazy from steelyard.scoring.cost_matrix import bind_cost_matrix
lazy from steelyard.scoring.series_errors import compute_series_errors, get_series_indices


class PredictionPair(FrozenDataclass):
    """An outcome and a prediction, encoded for the loss. It references no data, so it can be sent to workers."""

    loss: Loss
    actual: Node  # with class probabilities, the label column
    prediction: Prediction
    custom_loss: Node | None = None  # the resolved expression of a user-written loss
    series_errors: Array | None = None  # for a loss that `is_series_root`, the RMSE of each series
    tail: Tail | None = None  # under a `TailMean`, it rescales the losses so that their mean is the value
    exact_tail: Tail | None = None

    @property
    def request(self) -> ColumnRequest:
        outcome_request = build_request(self.actual)
        if self.prediction.classes:
            outcome_request = ColumnRequest(labels=outcome_request.numbers)
        return outcome_request | self.prediction.request

    def serialize_prediction(self) -> str | dict[str, str]:
        """Return the prediction as text from which a `Scorer` builds this pair again."""
        tree = self.prediction.trees[0]
        if self.actual == ONE and isinstance(tree, LabelEquality):
            return tree.other
        return self.prediction.serialize()

    def evaluate_actual(self, block: Block) -> Array:
        """Evaluate the outcome. With class probabilities, return class indices."""
        if self.prediction.classes:
            return classes.encode_classes(block, build_request(self.actual).numbers[0], self.prediction.classes)
        return evaluate_outcome(self.actual, self.loss, block)

    def compute_losses(self, block: Block, actual: Array | None = None) -> Array:
        """Return the unweighted losses. Pass `actual` if the outcome has already been evaluated."""
        losses = self.compute_unscaled_losses(block, actual)
        return losses if self.tail is None else self.tail.scale_losses(losses, block)

    def compute_unscaled_losses(self, block: Block, actual: Array | None = None) -> Array:
        """`compute_losses` without the factors of `tail`."""
        if actual is None:
            actual = self.evaluate_actual(block)
        loss, prediction = self.loss, self.prediction
        if prediction.distribution is not None:
            return prediction.distribution.compute_losses(loss, actual, block)
        if loss.is_smooth and prediction.link == loss.link == "logit" and not prediction.classes:
            # Use the log-odds, since a probability that rounds to 0 or 1 could give an infinite loss.
            eta = prediction.evaluate_linear(block)
            losses = cast(SmoothLoss, loss).evaluate_derivatives(actual, eta)[0]
            if (is_infinite := np.abs(eta) > INFINITE_ETA / 2).any():
                losses[is_infinite & (losses > 0)] = np.inf
            return losses
        predicted = prediction.evaluate_mean(block)
        self._check_predicted(predicted, block)
        losses = self._apply_loss(block, actual, predicted)
        if self.series_errors is not None:
            return np.asarray(losses / self.series_errors[get_series_indices(block)])
        if self.custom_loss is not None and not (losses > -np.inf).all():  # +inf is valid; NaN and -inf are not
            check_finite(np.minimum(losses, 0), block, _("The loss of {name}", name=prediction.name))
        if self.custom_loss is not None and loss.has_error_costs:
            loss.check_domain(losses >= 0, losses, block, _("costs of 0 or more"))
        return losses

    def compute_exact_losses(self, block: Block) -> Array:
        """Return rational losses for an exact block. A floating-point pass must already have validated the records."""
        if self.exact_tail is not None:
            return self.exact_tail.scale_losses(replace(self, exact_tail=None).compute_exact_losses(block), block)
        if not self.loss.is_rational:
            raise make_irrational_error(_("{loss} loss", loss=self.loss.name))
        if (distribution := self.prediction.distribution) is not None:
            return distribution.compute_losses(self.loss, evaluate_exact_rows(self.actual, block), block, exact=True)
        predicted = [evaluate_exact_rows(tree, block) for tree in self.prediction.build_mean_trees()]
        if self.prediction.classes:
            return self._apply_loss(block, self.evaluate_actual(block), np.array(predicted), exact=True)
        return self._apply_loss(block, evaluate_exact_rows(self.actual, block), predicted[0], exact=True)

    def _check_predicted(self, predicted: Array, block: Block) -> None:
        try:
            if self.prediction.classes:
                for probabilities in predicted:  # the base method, since a loss of labels would expect labels
                    ClassificationLoss.check_predicted(cast(ClassificationLoss, self.loss), probabilities, block)
                classes.check_probability_sums(predicted, block)
            else:
                self.loss.check_predicted(predicted, block)
        except InputError as error:
            raise InputError(_("In {name}: {problem}", name=self.prediction.name, problem=error.text)) from None

    def _apply_loss(self, block: Block, actual: Array, predicted: Array, exact: bool = False) -> Array:
        if self.custom_loss is not None:
            variables = {"actual": actual, "predicted": predicted}
            if exact:
                values = evaluate(self.custom_loss, block, variables, arithmetic=EXACT)
            else:
                values = evaluate(self.custom_loss, block, variables)
            return np.asarray(broadcast_to_rows(values, len(block)))
        convert = EXACT.number if exact else float
        if self.prediction.classes:
            return cast(ClassificationLoss, self.loss).evaluate_multiclass(actual, predicted, convert)
        return self.loss.evaluate(actual, predicted, convert)


class LossEvaluator(FrozenDataclass):
    """A callable that maps a block to the losses of each candidate."""

    pairs: tuple[PredictionPair, ...]

    def __call__(self, block: Block) -> list[Array]:
        return list(self.iter_losses(block))

    def iter_losses(self, block: Block) -> Iterator[Array]:
        """Yield one candidate's losses at a time, so that they are consumed while still in the CPU cache."""
        outcome_cache: dict[tuple[Node, tuple[str, ...]], Array] = {}
        for pair in self.pairs:
            key = (pair.actual, pair.prediction.classes)
            if key not in outcome_cache:
                outcome_cache[key] = pair.evaluate_actual(block)
            yield pair.compute_losses(block, outcome_cache[key])


class Scorer:
    """Pairs each candidate with the outcome, and opens the records with their columns and any extra ones."""

    def __init__(
        self,
        bound_objective: BoundObjective,
        actual: Any,
        candidates: Mapping[str, Any],
        extra_columns: ColumnRequest = ColumnRequest(),
    ) -> None:
        self.bound_objective = bound_objective
        tree = bound_objective.resolve_expression(actual, "actual")
        self.outcome_unit = bound_objective.infer_unit(tree)
        self.actual = bound_objective.outcome = bound_objective.convert_to_unit(tree, self.outcome_unit)[0]
        self.unit = bound_objective.objective.get_value_unit(self.outcome_unit, bound_objective.cost_unit)
        self._outcome_levels: list[str] | None = None
        predictions = [
            build_prediction(candidate, name, bound_objective, self.outcome_unit, self.actual)
            for name, candidate in candidates.items()
        ]
        check_same_levels({one.name: one.distribution for one in predictions if one.distribution is not None})
        self.pairs = tuple(map(self._build_pair, predictions))
        self._check_positive_class()
        self.open_records(merge_requests([*(pair.request for pair in self.pairs), extra_columns]))

    def open_records(self, request: ColumnRequest) -> None:
        """Set `records`, and update the losses that depend on which records are complete."""
        self.records = self.bound_objective.open_dataset(request)
        if self.bound_objective.loss.is_series_root:
            squares = LossEvaluator(tuple(replace(pair, series_errors=None) for pair in self.pairs))
            errors = compute_series_errors(self.records, squares.iter_losses)
            self.pairs = tuple(replace(pair, series_errors=rmse) for pair, rmse in zip(self.pairs, errors, strict=True))
        self.loss_evaluator = LossEvaluator(self.pairs)

    def select_tails(self, by: tuple[str, ...] = ()) -> Scorer:
        """Under a `TailMean`, return a copy whose losses have the value as their mean, within each group of `by`."""
        aggregator = self.bound_objective.objective.aggregator
        if not isinstance(aggregator, TailMean):
            return self
        pairs = tuple(replace(pair, tail=None, exact_tail=None) for pair in self.pairs)
        find = partial(
            find_tails, self.records, aggregator=aggregator, key_columns=self.bound_objective.tail_columns, by=by
        )
        tails = find(LossEvaluator(pairs))
        exact_tails: Sequence[Tail | None] = [None] * len(pairs)
        if self.records.request.exact and self.bound_objective.loss.is_rational and not by:
            exact_tails = find(lambda block: [pair.compute_exact_losses(block) for pair in pairs], exact=True)
        selected = copy(self)
        selected.pairs = tuple(
            replace(pair, tail=tail, exact_tail=exact_tail)
            for pair, tail, exact_tail in zip(pairs, tails, exact_tails, strict=True)
        )
        selected.loss_evaluator = LossEvaluator(selected.pairs)
        return selected

    def split_series(self, group_column: str) -> Scorer:
        """Return the scorer for the values of the groups. It differs only for a mean over series or over a tail."""
        if self.bound_objective.series_scaler is None:
            return self.select_tails((group_column,))
        split = copy(self)
        split.bound_objective = self.bound_objective.split_series(group_column)
        split.open_records(self.records.request)
        return split

    def serialize_actual(self) -> str:
        """Return the outcome as text, including the positive label if only the candidates name it."""
        tree = self.actual
        outcome_trees = {pair.actual for pair in self.pairs}
        if (
            len(outcome_trees) == 1
            and isinstance(self.pairs[0].actual, LabelTest)
            and not self.bound_objective.loss.positive
        ):
            tree = self.pairs[0].actual
        return tree.name if isinstance(tree, Column) else format_expression(tree)

    def check_single_trials(self) -> None:
        """Reject an outcome that is a share: its loss is a mean over trials, and omits the variance among them."""
        evaluate_actual = self.pairs[0].evaluate_actual
        if self.records.map_reduce(lambda block: np.count_nonzero(evaluate_actual(block) % 1)):
            raise InputError(
                _(
                    'The outcome is a share, so the trials in a row differ in loss. Use weight_kind="sampling" to '
                    "count each row as one record, or give each outcome, 0 or 1, its own row."
                )
            )

    def _build_pair(self, prediction: Prediction) -> PredictionPair:
        loss = self.bound_objective.loss
        if not loss.is_classification:
            if prediction.classes:
                raise InputError(
                    _(
                        "Probabilities by class need log, brier or zero_one loss, and quantiles need pinball or "
                        "interval, not {loss}.",
                        loss=self.bound_objective.objective.loss,
                    )
                )
            return PredictionPair(loss, self.actual, prediction, self.bound_objective.custom_loss_tree)
        if isinstance(loss, CostMatrix):
            return PredictionPair(*bind_cost_matrix(loss, self.actual, prediction, self.bound_objective))
        if len(prediction.classes) > 2 and isinstance(loss, SampleMetric) and loss.is_binary_only and not loss.positive:
            raise classes.build_missing_positive_error(format_expression(self.actual), loss.name, prediction.classes)
        if prediction.classes and loss.is_binary_only:
            prediction = _select_class_probability(prediction, loss.positive or "1")
        positive = loss.positive or prediction.positive
        if isinstance(self.actual, Column):
            if not prediction.classes:
                pair = self._build_label_pair(self.actual.name, positive, prediction)
                return replace(pair, custom_loss=self.bound_objective.custom_loss_tree)
        elif prediction.classes or (
            positive and not (isinstance(self.actual, LabelTest) and self.actual.label == positive)
        ):
            raise InputError(
                _("Labels must be a column, not the expression {text}.", text=format_expression(self.actual))
            )
        return PredictionPair(loss, self.actual, prediction, self.bound_objective.custom_loss_tree)

    def _build_label_pair(self, column: str, positive: str | None, prediction: Prediction) -> PredictionPair:
        """Pair the outcome `column` with one predicted label or probability per record."""
        loss, table = self.bound_objective.loss, self.bound_objective.table
        (tree,) = prediction.trees
        label_column = None  # the column of predicted labels, if the prediction is one
        if isinstance(tree, Column) and loss.predicts == "label" and loss.threshold is None and not prediction.positive:
            label_column = tree.name
        is_text_outcome = table.get_column_kind(column) == "text"
        is_text_prediction = label_column is not None and table.get_column_kind(label_column) == "text"

        if label_column and loss.compares_labels and not positive and (is_text_outcome or is_text_prediction):
            # Encode the comparison as a 0/1 prediction of the constant outcome 1.
            validate = partial(check_label_encoding, column, label_column)
            return PredictionPair(
                loss, ONE, replace(prediction, trees=(LabelEquality(column, label_column),), validator=validate)
            )
        if positive is None:
            if is_text_outcome:
                levels = self._get_outcome_levels(column)
                if not all(classes.match_label(level, ("0", "1")) for level in levels):
                    raise classes.build_missing_positive_error(column, loss.name, levels)
            return PredictionPair(loss, self.actual, prediction)

        label = classes.resolve_positive_label(positive, column, self._get_outcome_levels(column))
        if prediction.positive and not classes.match_label(prediction.positive, [label]):
            raise InputError(
                _(
                    "{name} predicts the label {own}, not {label}.",
                    name=prediction.name,
                    own=prediction.positive,
                    label=label,
                )
            )
        # A numeric prediction of a text outcome is already an indicator of the positive class.
        if label_column and (is_text_prediction or not is_text_outcome):
            predicted_label = find_predicted_positive(label, column, label_column, self.bound_objective)
            prediction = replace(prediction, trees=(LabelTest(label_column, predicted_label),))
        return PredictionPair(loss, LabelTest(column, label), prediction)

    def _check_positive_class(self) -> None:
        """Fits may name different positive classes, under which a metric such as F1 measures different things."""
        loss = self.bound_objective.loss
        if isinstance(loss, SampleMetric) and loss.is_binary_only:
            labels = sorted({pair.actual.label if isinstance(pair.actual, LabelTest) else "1" for pair in self.pairs})
            if not all(classes.match_label(label, labels[:1]) for label in labels):
                raise classes.build_missing_positive_error(format_expression(self.actual), loss.name, labels)

    def _get_outcome_levels(self, column: str) -> list[str]:
        """Return the levels of the outcome column, which cost one pass for all candidates."""
        if self._outcome_levels is None:
            self._outcome_levels = classes.find_levels(self.bound_objective, [column])[column]
        return self._outcome_levels


def _select_class_probability(prediction: Prediction, positive: str) -> Prediction:
    """Reduce class probabilities to the probability of `positive`."""
    label = classes.match_label(positive, prediction.classes)
    if label is None:
        raise InputError(
            _(
                "{name} has no probability for the label {label}. Set positive= to one of its labels.",
                name=prediction.name,
                label=positive,
            )
        )
    tree = prediction.build_mean_trees()[prediction.classes.index(label)]
    return replace(prediction, trees=(tree,), classes=(), link=None, positive=label)


def evaluate_outcome(tree: Node, loss: Loss, block: Block) -> Array:
    """Evaluate an outcome expression, and check that it is finite and in the domain of `loss`."""
    values = evaluate_finite_rows(tree, block)
    loss.check_actual(values, block)
    return values


def merge_requests(requests: Sequence[ColumnRequest]) -> ColumnRequest:
    """Return the union of `requests` in time linear in their number, which chaining `|` would make quadratic."""
    numbers = dict.fromkeys(name for request in requests for name in request.numbers)
    labels = dict.fromkeys(name for request in requests for name in request.labels)
    return ColumnRequest(tuple(numbers), tuple(labels), any(request.exact for request in requests))

"""The forms of `cost` beyond two constants: costs for each record, and a cost matrix for several classes."""

from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property

import numpy as np

from steelyard.data.table import Array
from steelyard.expressions.ast import ONE, ZERO, Name, Node, NumberLiteral, make_call
from steelyard.i18n import _
from steelyard.objective.losses.base import NumberConverter, check_setting
from steelyard.objective.losses.classification import ClassificationLoss, LabelLoss
from steelyard.tolerances import SUM_ROUNDING


class RecordCost(LabelLoss):
    """Example-dependent misclassification costs (Elkan, 2001): `fp` and `fn` are expressions in the columns."""

    fp: Node | Fraction = Fraction(1)
    fn: Node | Fraction = Fraction(1)
    name = "cost"
    has_error_costs = True

    def __post_init__(self) -> None:
        super().__post_init__()
        constants = [cost for cost in (self.fp, self.fn) if isinstance(cost, Fraction)]
        check_setting(self.name, min(constants, default=0) >= 0, _("costs of 0 or more"))

    @property
    def custom_expression(self) -> Node:
        fp, fn = (NumberLiteral(cost) if isinstance(cost, Fraction) else cost for cost in (self.fp, self.fn))
        threshold = NumberLiteral(Fraction(1, 2) if self.threshold is None else self.threshold)
        is_positive = make_call("==", Name("actual"), ONE)
        return make_call(
            "where",
            make_call(">", Name("predicted"), threshold),
            make_call("where", is_positive, ZERO, fp),
            make_call("where", is_positive, fn, ZERO),
        )


class CostMatrix(ClassificationLoss):
    """A cost for each pair of an actual and a predicted class. Unlisted errors cost 1, and unlisted matches 0."""

    entries: tuple[tuple[str, str, Fraction], ...]  # the actual label, the predicted label and the cost
    classes: tuple[str, ...] = ()  # set when the loss is paired with class probabilities
    name = "cost"
    predicts = "label"
    fit_instead = "log"

    def __post_init__(self) -> None:
        check_setting(self.name, all(cost >= 0 for *_labels, cost in self.entries), _("costs of 0 or more"))
        pairs = {(actual, predicted) for actual, predicted, _cost in self.entries}
        check_setting(self.name, len(pairs) == len(self.entries), _("one cost for each pair of labels"))

    @cached_property
    def _matrix(self) -> Sequence[Sequence[Fraction]]:
        costs = {(actual, predicted): cost for actual, predicted, cost in self.entries}
        return [[costs.get((row, column), Fraction(row != column)) for column in self.classes] for row in self.classes]

    def evaluate_multiclass(self, actual: Array, probabilities: Array, convert: NumberConverter = float) -> Array:
        """Predict the class of least expected cost. Tied classes share the decision, so their order has no effect."""
        matrix = np.array([list(map(convert, row)) for row in self._matrix])
        expected_costs = matrix.T @ probabilities
        tolerance = SUM_ROUNDING if convert is float else 0
        is_chosen = (expected_costs <= expected_costs.min(axis=0) * (1 + tolerance)).astype(int)
        return np.asarray((matrix[actual.astype(np.intp)].T * is_chosen).sum(axis=0) / is_chosen.sum(axis=0))

    def get_range(self, class_count: int = 2) -> tuple[float, float]:
        return 0.0, max([1.0, *(float(cost) for *_labels, cost in self.entries)])

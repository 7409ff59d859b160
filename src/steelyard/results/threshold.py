"""The result of `optimize_threshold`."""

from typing import Any, ClassVar, Literal, Unpack, cast

from steelyard.data.table import Array
from steelyard.options import DataOptions
from steelyard.results.record import Record
from steelyard.results.result import ObjectiveResult, public_api


class ThresholdCurve(Record):
    """The value at a sample of the thresholds that includes the best one."""

    thresholds: list[float]
    values: list[float]
    feasible: list[bool]


class ThresholdRule(Record):
    """The best rule on one set of records. A field is None if no threshold satisfies the requirements."""

    status: Literal["optimal", "infeasible"]
    value: float | None = None
    threshold: float | None = None
    range: list[float] | None = None
    other_ranges: list[list[float]] | None = None
    selection_rate: float | None = None
    recall: float | None = None
    precision: float | None = None
    requirements: dict[str, float] | None = None
    unconstrained_value: float | None = None
    curve: ThresholdCurve | None = None


class GroupThreshold(ThresholdRule):
    name: str
    n: int


class Threshold(ObjectiveResult, ThresholdRule):
    """The best rule "positive above `threshold`", as returned by `optimize_threshold`.

    It is a candidate in `score`, `compare` and `risk`. On its own records, `risk` finds it again in each fold.

    Attributes
    ----------
    status : {"optimal", "infeasible"}
        Whether any threshold satisfies the requirements. With `by`, whether one does in every group.
    value : float or None
        The objective's value on these records, which is optimistic for new ones.
    threshold : float or None
        Halfway between the two nearest scores, in `score_unit`. It is −∞ if every record is positive.
    range : list of float, or None
        Every t with low ≤ t < high is as good as `threshold`.
    other_ranges : list, or None
        The highest few separate ranges that are equally good. They select more records.
    selection_rate, recall, precision : float or None
        The rates of the rule, counted as the requirements count them.
    require : list of str
        The requirements, as given.
    requirements : dict of str to float, or None
        The rule's value of each required rate.
    unconstrained_value : float or None
        The best value without the requirements.
    curve : record or None
        The `values` at a sample of the `thresholds`, and whether each is `feasible`.
    actual, predicted : str
        The outcome and the score, as expressions.
    positive, score_unit : str or None
        The label that counts as 1, and the unit of the score.
    by : str or None
        The grouping column.
    groups : list of records, or None
        With `by`, each group's `name`, `n` and own rule. The result's value and rates are of these rules together.

    Examples
    --------
    >>> import steelyard as sy
    >>> rule = sy.optimize_threshold({"y": [0, 0, 1], "p": [0.1, 0.2, 0.6]}, "y", "p", "zero_one")
    >>> rule.status, rule.threshold, rule.range
    ('optimal', 0.4, [0.2, 0.6])
    """

    kind = "threshold"
    _operations: ClassVar = {
        "describe": "steelyard.reporting.threshold:describe_threshold",
        "figures": "steelyard.reporting.threshold:build_threshold_figures",
        "as_prediction": "steelyard.comparison.threshold_rule:build_rule_prediction",
        "predict": "steelyard.comparison.threshold_rule:predict_decisions",
        "iter_frames": "steelyard.comparison.threshold_rule:iter_decision_frames",
        "attach_data": "steelyard.comparison.threshold_rule:attach_threshold_data",
    }

    actual: str
    predicted: str
    positive: str | None
    score_unit: str | None
    require: list[str]
    by: str | None
    groups: list[GroupThreshold] | None

    @property
    def answered(self) -> bool:
        """False if no threshold satisfies the requirements."""
        return self.status == "optimal"

    @public_api
    def predict(self, data: Any, **options: Unpack[DataOptions]) -> Array:
        """Apply the rule to each row of a table.

        Parameters
        ----------
        data : table, str or path-like
            A table with the columns that the score and `by` read.
        **options
            The options of every function that reads data, such as `missing`, `sheet`, `executor` and `lang`.

        Returns
        -------
        numpy.ndarray
            1 for a positive decision and 0 for a negative one. A row in memory that is left out gets NaN.

        Raises
        ------
        InputError
            If the rule is infeasible, or has no threshold for a row's group.

        Examples
        --------
        >>> import steelyard as sy
        >>> rule = sy.optimize_threshold({"y": [0, 0, 1], "p": [0.1, 0.2, 0.6]}, "y", "p", "zero_one")
        >>> rule.predict({"p": [0.3, 0.5]}).tolist()
        [0.0, 1.0]
        """
        return cast("Array", self._dispatch("predict", data, options))

    def _is_consistent(self) -> bool:
        rules: list[ThresholdRule] = [self] if self.groups is None else [*self.groups]
        for rule in rules:
            curve = rule.curve
            if curve is None or not len(curve.thresholds) == len(curve.values) == len(curve.feasible):
                return False
            ranges = [rule.range, *(rule.other_ranges or ())]
            has_answer = None not in (rule.threshold, rule.value) and all(len(ends or ()) == 2 for ends in ranges)
            if "optimal" in (rule.status, self.status) and not has_answer:
                return False
        return (self.by is None) == (self.groups is None) and (self.value is not None or not self.answered)

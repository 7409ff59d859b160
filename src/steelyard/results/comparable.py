"""The differences that make the values of two results incomparable."""

import math
from typing import Any

from steelyard.i18n import Message, _
from steelyard.objective.aggregates import Ratio
from steelyard.objective.losses.registry import read_loss, read_metric
from steelyard.results.fingerprint import normalize_expression
from steelyard.results.fit import Fit
from steelyard.results.record_identity import have_same_records
from steelyard.results.result import ObjectiveResult


def find_differences(first: ObjectiveResult, second: ObjectiveResult) -> list[Message]:
    """Return a message for each difference. The weight kind and the reason do not affect a value, and are ignored."""
    return find_objective_differences(first, second) + find_record_differences(first, second)


def find_objective_differences(first: ObjectiveResult, second: ObjectiveResult) -> list[Message]:
    left, right = first.objective, second.objective
    differences = []
    has_same_loss = read_loss(left.loss) == read_loss(right.loss)
    if left.aggregate == right.aggregate == Ratio.name:
        has_same_loss = read_metric(left.loss) == read_metric(right.loss)
    if not has_same_loss:
        differences.append(_("The losses differ: {one} against {other}.", one=left.loss, other=right.loss))
    if left.outcome != right.outcome:
        untransformed = _("the outcome as it is")
        scales = {"one": left.outcome or untransformed, "other": right.outcome or untransformed}
        differences.append(_("The losses are taken on different scales: {one} against {other}.", **scales))
    if normalize_expression(left.weights) != normalize_expression(right.weights):
        weights = {"one": left.weights or _("no weights"), "other": right.weights or _("no weights")}
        differences.append(_("The weights differ: {one} against {other}.", **weights))
    sigmas_x = [result.model.sigma_x if isinstance(result, Fit) else None for result in (first, second)]
    if sigmas_x[0] != sigmas_x[1]:
        differences.append(_("The weights differ, since sigma_x is part of them."))
    if left.aggregate != right.aggregate:
        aggregates = {"one": left.aggregate, "other": right.aggregate}
        differences.append(_("The aggregates differ: {one} against {other}.", **aggregates))
    if first.unit != second.unit and has_same_loss:
        units = {"one": first.unit or _("no unit"), "other": second.unit or _("no unit")}
        differences.append(_("The units differ: {one} against {other}.", **units))
    return differences


def find_record_differences(first: ObjectiveResult, second: ObjectiveResult) -> list[Message]:
    if first.n != second.n:
        return [_("The records differ: {one} against {other} of them.", one=first.n, other=second.n)]
    left, right = first.objective, second.objective
    if left.outcome != right.outcome or normalize_expression(left.weights) != normalize_expression(right.weights):
        return []  # the digests then differ even for the same records; this is reported as an objective difference
    if first.fingerprint.outcomes is None or second.fingerprint.outcomes is None:
        if first.fingerprint.data != second.fingerprint.data:
            return [_("The columns in use differ, so nothing shows that the records are the same.")]
    elif first.fingerprint.outcomes != second.fingerprint.outcomes:
        return [_("The outcomes or the weights have other values: these are other records, or rescaled ones.")]
    if left.aggregate == right.aggregate and not math.isclose(left.denominator, right.denominator):
        return [_("The denominators differ: {one} against {other}.", one=left.denominator, other=right.denominator)]
    if first.kind == second.kind == "score" and not _are_scores_on_same_records(first, second):
        return [_("The outcomes are equal, but the other columns do not show that the records are the same.")]
    return []


def _are_scores_on_same_records(first: Any, second: Any) -> bool:
    if first.fingerprint.data == second.fingerprint.data:
        return True
    # Two files may each hold their own predictions under one column name.
    predictions: set[str] = set()
    for score in (first, second):
        predictions.update([score.predicted] if isinstance(score.predicted, str) else score.predicted.values())
    return have_same_records(first.column_digests, second.column_digests, predictions)

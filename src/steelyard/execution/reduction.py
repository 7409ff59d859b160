"""Combine the summaries of two blocks."""

from typing import Any

from steelyard.execution.group_totals import GroupTotals


def merge_summaries[Summary](left: Summary, right: Summary) -> Summary:
    """Merge tuples and dicts entry by entry, sets by union, and anything else with `+`. None is the identity.

    A `GroupTotals` in `left` is updated in place, so that a merge costs only as much as `right` is large.
    """
    summary: Summary = _merge_values(left, right)
    return summary


def _merge_values(left: Any, right: Any) -> Any:
    if left is None:
        return right
    if right is None:
        return left
    if isinstance(left, tuple):
        entries = map(_merge_values, left, right, strict=True)
        return type(left)(*entries) if hasattr(left, "_fields") else tuple(entries)
    if isinstance(left, dict):
        return left | {key: _merge_values(left.get(key), value) for key, value in right.items()}
    if isinstance(left, GroupTotals):
        return left.merge_totals(right)
    if isinstance(left, set):
        return left | right
    return left + right

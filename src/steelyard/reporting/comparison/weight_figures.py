"""A slider and a chart of the ranking as a function of a multiplier t on one group's weights."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from steelyard.comparison.envelope import compute_fold_change
from steelyard.comparison.group_weights import compute_group_sensitivities
from steelyard.comparison.ranking import compute_ranks
from steelyard.comparison.rounding import BoundedValue
from steelyard.data.table import Array, Block
from steelyard.expressions.ast import ONE, Call, Name, Node, NumberLiteral, replace_nodes
from steelyard.expressions.constraints import evaluate_number
from steelyard.expressions.parser import parse_expression
from steelyard.formatting import format_number
from steelyard.i18n import _, format_list, join_messages
from steelyard.objective.aggregates import get_aggregate
from steelyard.reporting.charts import Axis, Chart, Figure, LineMark, Slider, SliderPosition
from steelyard.reporting.comparison.flip_marks import MAX_LINES, build_flip_marks, format_flip, select_plotted_names
from steelyard.reporting.comparison.ranking_figures import MAX_BARS, get_candidate_losses
from steelyard.reporting.score.breakdown import append_unit
from steelyard.results.comparison import LOSS_NAME, Comparison, Flip, GroupSensitivity
from steelyard.scoring.grouping import Grouping
from steelyard.scoring.scorer import LossEvaluator
from steelyard.square_root import compute_exact_root
from steelyard.tolerances import TIE_TOLERANCE

_TARGET_STOP_COUNT = 80
_MAX_PLOTTED_FLIPS = 12
_MAX_FRACTIONAL_FACTOR = 4
_MIN_TICK_SPACING = 0.13  # as a fraction of the slider's length


class _RivalWinsGrouping(Grouping, kw_only=True):
    """Group 1 holds the records on which the second of two candidates has the lower loss."""

    losses: LossEvaluator

    def assign_groups(self, block: Block, exact: bool = False) -> Array:
        pairs = self.losses.pairs
        winner_losses, rival_losses = (
            [pair.compute_exact_losses(block) for pair in pairs] if exact else self.losses(block)
        )
        return (rival_losses < winner_losses).astype(np.intp)


def build_weight_figures(result: Comparison) -> list[Figure]:
    selection = _select_group(result)
    if selection is None or not selection[0].lines:  # the value under a tail aggregate has no single formula
        return []
    group, slider_label = selection
    names = select_plotted_names(result, group.leads, MAX_BARS)
    nearest_flips = sorted(group.flips, key=lambda flip: compute_fold_change(flip.at))[:_MAX_PLOTTED_FLIPS]
    flips = sorted(nearest_flips, key=lambda flip: flip.at)
    grid = _build_multiplier_grid(flips)
    unit = result.total_unit if result.rates else result.unit

    multipliers: list[Any] = grid.tolist()
    if group.denominator[0] > 0:  # otherwise the value is undefined at t = 0
        multipliers.insert(0, 0.0)
    sign = -1 if result.greater_is_better and not result.rates else 1  # makes the least the best
    if result._is_exact and all(rate.exact_factor is not None for rate in result.rates):
        multipliers = _round_to_simple_fractions(multipliers, flips)
        stop_values = _evaluate_exact_lines(result, group, names, multipliers)
    else:
        stop_values = _evaluate_lines(result, group, names, np.array(multipliers)).T.tolist()
    stops = _build_stops(multipliers, stop_values, sign, names, flips)
    if flips:
        caption = _("Drag the slider to re-rank the candidates. The winner changes at each ▲.")
    else:
        caption = _("Drag the slider to re-rank the candidates. No weight on these records changes the winner.")
    slider = Slider(slider_label, names, unit, stops, multipliers.index(1.0))
    slider_figure = Figure("slider", _("Sensitivity to the weights"), caption, slider)
    if not flips:
        return [slider_figure]

    values = sign * _evaluate_lines(result, group, names, grid)
    regrets = values - values.min(axis=0)
    line_names = select_plotted_names(result, group.leads, MAX_LINES)
    positive_flips = [flip for flip in flips if flip.at > 0]
    marks = [
        *(LineMark(grid, regrets[names.index(name)], colour, name) for colour, name in enumerate(line_names)),
        *build_flip_marks(positive_flips, [0.0] * len(positive_flips), grid[0], grid[-1], log_scale=True),
    ]
    x_axis = Axis(_("the factor t"), "log", (grid[0], grid[-1]))
    y_axis = Axis(append_unit(_("regret (excess over the best)"), unit))
    caption = _("A candidate wins where its regret is 0. The stated objective is t = 1.")
    chart = Chart(x_axis, y_axis, marks, aspect=0.35)
    return [slider_figure, Figure("weights", _("The winner at every weight"), caption, chart)]


def _select_group(result: Comparison) -> tuple[GroupSensitivity, str] | None:
    """Return the most sensitive group of `vary`, or else the records that favour the closest rival, with a label."""
    if result.varied:
        group = result.varied[0]
        condition = group.group if group.group == result.vary else f"{result.vary} = {group.group}"
        return group, _("Multiply the weights where {condition} by", condition=condition)
    if result.vary is not None or result.rates or not result._has_data or not result.robustness:
        return None
    margin = min(result.robustness.rivals, key=lambda margin: margin.weight_ratio, default=None)
    if margin is None or margin.weight_ratio == math.inf:
        return None
    if not any(gap.records_lost for gap in result.gaps or [] if gap.rival == margin.rival):
        return None
    winner = result.ranking[0].name
    candidates = get_candidate_losses(result, [entry.name for entry in result.ranking])
    candidates = replace(candidates, exact=result._is_exact)
    grouping = _RivalWinsGrouping("", ONE, losses=LossEvaluator(candidates.select_names([winner, margin.rival]).pairs))
    (group,) = compute_group_sensitivities(candidates, grouping, {})
    label = _(
        "On {count} of the records {rival} does better than {name}. Multiply their weights by",
        count=f"{group.n:,}",
        rival=margin.rival,
        name=winner,
    )
    return group, label


def _build_multiplier_grid(flips: Sequence[Flip]) -> Array:
    """Return a logarithmic grid over whole decades around the flips. It includes 1 and every positive flip."""
    positions = [flip.at for flip in flips if flip.at > 0]
    exponents = [-0.5, 0.5, *map(math.log10, positions)]
    low, high = math.floor(min(exponents) - 0.2), math.ceil(max(exponents) + 0.2)
    steps_per_decade = max(1, _TARGET_STOP_COUNT // (high - low))
    rounded = [float(f"{t:.3g}") for t in np.logspace(low, high, (high - low) * steps_per_decade + 1)]
    return np.unique([*rounded, *positions, 1.0])


def _round_to_simple_fractions(multipliers: Sequence[float], flips: Sequence[Flip]) -> list[Fraction]:
    """Round each multiplier, or below 1 its reciprocal, to a quarter or an integer. Keep the flips exact."""
    fractions = {flip.exact for flip in flips if flip.exact is not None}
    for t in multipliers:
        factor = max(t, 1 / t) if t else 0
        rounded = Fraction(round(4 * factor), 4) if factor < _MAX_FRACTIONAL_FACTOR else Fraction(f"{factor:.2g}") // 1
        fractions.add(1 / Fraction(rounded) if 0 < t < 1 else Fraction(rounded))
    return sorted(fractions)


def _evaluate_exact_lines(
    result: Comparison, group: GroupSensitivity, names: Sequence[str], multipliers: Sequence[Fraction]
) -> list[list[Any]]:
    """Return the candidates' exact values, or totals, at each multiplier, from their formulas in t."""
    formulas = {line.name: parse_expression(line.formula) for line in group.lines}

    def evaluate_formula(tree: Node, t: Fraction) -> Any:
        if isinstance(tree, Call) and tree.op == "sqrt":
            return compute_exact_root(evaluate_formula(tree.args[0], t))
        return evaluate_number(replace_nodes(tree, lambda node: NumberLiteral(t) if node == Name("t") else None))

    factor = next((rate.exact_factor for rate in result.rates if rate.name == LOSS_NAME), None)
    entries: dict[str, Any] = {entry.name: entry for entry in result.ranking}

    def compute_value(name: str, t: Fraction) -> Any:
        value, entry = evaluate_formula(formulas[name], t), entries[name]
        if factor is None:
            return value
        return entry.exact_total + (-factor if result.greater_is_better else factor) * (value - entry.exact)

    return [[compute_value(name, t) for name in names] for t in multipliers]


def _evaluate_lines(result: Comparison, group: GroupSensitivity, names: Sequence[str], multipliers: Array) -> Array:
    """Return one row of values per candidate. With exchange rates, return the totals, which decide the rank."""
    lines = {line.name: line for line in group.lines}
    # At t = 0 an infinite slope contributes 0, not NaN.
    sums = [lines[name].intercept + np.where(multipliers > 0, lines[name].slope * multipliers, 0) for name in names]
    denominators = group.denominator[0] + group.denominator[1] * multipliers
    values: Array = get_aggregate(result.objective.aggregate).transform_clipped(np.array(sums) / denominators)
    rate = next((rate for rate in result.rates if rate.name == LOSS_NAME), None)
    if rate is None:
        return values
    # The result does not store the unit conversion, but each slope is that factor times the candidate's value.
    factors = (rate.slopes[entry.name] / entry.value for entry in result.ranking if 0 < abs(entry.value) < math.inf)
    unit_factor = next(factors, 1)
    totals = {entry.name: entry.total or 0 for entry in result.ranking}
    other_costs = np.nan_to_num([totals[name] - rate.rate * rate.slopes[name] for name in names])
    return np.asarray(other_costs[:, None] + rate.rate * unit_factor * values)


def _build_stops(
    multipliers: Sequence[Any], values: Sequence[Sequence[Any]], sign: int, names: Sequence[str], flips: Sequence[Flip]
) -> list[SliderPosition]:
    flip_labels = {t: format_flip(flip) for flip in flips for t in (flip.at, flip.exact)}
    flip_indices = [index for index, t in enumerate(multipliers) if t in flip_labels]
    decade_indices = [
        index for index, t in enumerate(multipliers) if t > 0 and float(t) == 10.0 ** round(math.log10(t))
    ]
    flip_ticks = _select_spaced_ticks(flip_indices, len(multipliers))
    decade_ticks = _select_spaced_ticks([0, multipliers.index(1.0), *decade_indices], len(multipliers))

    stops = []
    for index, (t, stop_values) in enumerate(zip(multipliers, values, strict=True)):
        ranks = compute_ranks(
            {
                name: BoundedValue(
                    sign * value,
                    TIE_TOLERANCE * abs(value) if isinstance(value, float) and math.isfinite(value) else 0,
                )
                for name, value in zip(names, stop_values, strict=True)
            }
        )
        winners = [name for name in names if ranks[name] == 1]
        verdict = (
            _("{name} wins.", name=winners[0]) if len(winners) == 1 else _("{names} tie.", names=format_list(winners))
        )
        if t == 1:
            verdict = join_messages([verdict, _("These are the weights as stated.")])
        is_flip = t in flip_labels
        label = flip_labels[t] if is_flip else format_number(t)
        tick = label if index in (flip_ticks if is_flip else decade_ticks) else None
        stops.append(
            SliderPosition(f"t = {label}", verdict, stop_values, [ranks[name] for name in names], tick, is_flip)
        )
    return stops


def _select_spaced_ticks(indices: Iterable[int], stop_count: int) -> list[int]:
    """Greedily select, in the order given, the stop indices whose labels do not overlap."""
    selected: list[int] = []
    for index in indices:
        if all(abs(index - other) >= _MIN_TICK_SPACING * stop_count for other in selected):
            selected.append(index)
    return selected

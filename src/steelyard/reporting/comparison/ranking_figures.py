"""Bar charts of the candidates' values: their components, and the rankings under other objectives."""

import math
from collections.abc import Sequence

import numpy as np

from steelyard.comparison.candidate_losses import CandidateLosses
from steelyard.data.table import Array, Block
from steelyard.i18n import _, gloss_keyword, join_messages
from steelyard.objective.aggregates import get_aggregate
from steelyard.objective.losses.registry import read_loss
from steelyard.objective.losses.sample_metrics import SampleMetric
from steelyard.reporting.bars import build_ranking_chart, build_stacked_bar_chart, format_rank_heading
from steelyard.reporting.charts import Chart, ColorKey, Figure
from steelyard.reporting.metric_figures import build_rank_figures
from steelyard.reporting.score import breakdown
from steelyard.reporting.score.downsampling import (
    find_top_indices,
    format_row_label,
    select_plot_sample,
    select_top_records,
)
from steelyard.results.comparison import Comparison, RankingEntry
from steelyard.scoring.grouping import MAX_BY_GROUPS, group_by_category
from steelyard.scoring.ledger import get_scorer
from steelyard.scoring.scorer import LossEvaluator

MAX_BARS = 12

type _Component = tuple[str, Array]  # a label, and its contribution to each candidate's value


def get_candidate_losses(result: Comparison, names: Sequence[str]) -> CandidateLosses:
    """Return the floating-point losses of `names` on the data attached to `result`."""
    candidates = CandidateLosses.from_scorer(get_scorer(result), exact=False, is_negated=result.greater_is_better)
    return candidates.select_names(names).require_unchanged_data()


def build_contribution_figures(result: Comparison) -> list[Figure]:
    entries = [entry for entry in result.ranking[:MAX_BARS] if math.isfinite(entry.value)]
    if not any(entry.value for entry in entries):
        return []
    metric = read_loss(result.objective.loss)
    is_metric = isinstance(metric, SampleMetric)
    if result.greater_is_better or (isinstance(metric, SampleMetric) and not metric.is_signed_error):
        caption = [_("The greatest value is the best. The bars share one scale.")]
    else:
        caption = [_("Shorter is better. The bars share one scale.")]
    if len(entries) < len(result.ranking):
        caption.append(
            _(
                "Of {count} candidates, the best {shown} with finite values are drawn.",
                count=len(result.ranking),
                shown=len(entries),
            )
        )
    if result.rates:
        caption.append(_("They show the loss alone, while the ranks count the other costs too."))
    if is_metric or result.actual is None or not result._has_data or get_aggregate(result.objective.aggregate).epigraph:
        chart = _build_value_chart(entries, result.unit)
        return [Figure("contributions", _("The candidates side by side"), join_messages(caption), chart)]

    candidates = get_candidate_losses(result, [entry.name for entry in entries])
    if result.by is None:
        components, remainder_label = _decompose_by_record(result, candidates)
    else:
        components, remainder_label = _decompose_by_group(result, candidates, result.by)
    layers: list[tuple[str, ColorKey, Array]] = [
        (label, colour, values) for colour, (label, values) in enumerate(components)
    ]
    if remainder_label is not None:
        totals = np.array([breakdown.compute_contribution_total(result, entry.value) for entry in entries])
        layers.append((remainder_label, "muted", totals - sum(values for _label, values in components)))
    headings = [format_rank_heading(entry.rank, entry.name, entry.value, result.unit) for entry in entries]
    chart = build_stacked_bar_chart(breakdown.format_contribution_title(result), headings, layers)
    caption.append(_("Their parts come in the order of the legend."))
    return [Figure("contributions", _("Contributions to each candidate's value"), join_messages(caption), chart)]


def _build_value_chart(ranking: Sequence[RankingEntry], unit: str | None) -> Chart:
    bars = [(entry.rank, entry.name, entry.value) for entry in ranking]
    return build_ranking_chart(breakdown.append_unit(_("value"), unit), bars, unit)


def _count_components(item_count: int) -> int:
    """Return how many records or groups to draw separately. A remainder of one item is drawn as itself."""
    return item_count if item_count == breakdown.MAX_RECORD_BARS + 1 else breakdown.MAX_RECORD_BARS


def _decompose_by_record(result: Comparison, candidates: CandidateLosses) -> tuple[list[_Component], str | None]:
    """Return the records with the largest weighted loss for any candidate, and the label of the remainder."""
    losses = LossEvaluator(candidates.pairs)
    component_count = _count_components(result.n)

    def compute_weighted_losses(block: Block) -> Array:
        return block.apply_weights(np.array(losses(block)))

    block = select_top_records(
        candidates.records, lambda block: [(compute_weighted_losses(block).max(axis=0), component_count)]
    )
    contributions = compute_weighted_losses(block).T / candidates.denominator
    components: list[_Component] = [
        (_("row {row}", row=format_row_label(block, index)), contributions[index]) for index in range(len(block))
    ]
    return components, breakdown.describe_other_records(result.n - len(components))


def _decompose_by_group(
    result: Comparison, candidates: CandidateLosses, by: str
) -> tuple[list[_Component], str | None]:
    """Return the groups with the largest contribution for any candidate, and the label of the remainder."""
    grouping = group_by_category(by, get_scorer(result).bound_objective, MAX_BY_GROUPS)
    contributions = candidates.compute_sums(grouping).total / candidates.denominator
    indices = find_top_indices(contributions.max(axis=1), _count_components(len(contributions)))
    components = [(f"{by} = {grouping.levels[index]}", contributions[index]) for index in indices]
    return components, breakdown.describe_other_groups(len(contributions) - len(components))


def build_alternative_figures(result: Comparison) -> list[Figure]:
    """Each objective has its own chart and scale, because values under different objectives are not comparable."""
    return [
        Figure(
            f"alternative{index}",
            _("Under another objective: {loss}", loss=gloss_keyword(alternative.objective.loss)),
            _(
                "This is {objective}. Its values cannot be compared with those of any other objective.",
                objective=alternative.objective.text,
            ),
            _build_value_chart(alternative.ranking[:MAX_BARS], alternative.unit),
        )
        for index, alternative in enumerate(result.alternatives, 1)
    ]


def build_worked_example_figures(result: Comparison) -> list[Figure]:
    """Show how one record contributes to the winner's value."""
    if isinstance(read_loss(result.objective.loss), SampleMetric):
        return build_rank_figures(result, [entry.name for entry in result.ranking])
    if not result._has_data or result.actual is None:
        return []
    winner = result.ranking[0]
    sample = select_plot_sample(result, get_candidate_losses(result, [winner.name]).pairs[0])
    return [
        breakdown.build_record_steps(
            sample, winner.value, _("From one record to the value of {name}", name=winner.name)
        )
    ]

"""Build the `Comparison` result: rank the candidates, and split, price and vary their values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from steelyard.comparison.candidate_losses import CandidateLosses
from steelyard.comparison.costs import ExactCost, find_pareto_frontier, parse_rates
from steelyard.comparison.gaps import compare_groups, find_infinite_losses
from steelyard.comparison.optimal_fits import find_family_optima
from steelyard.comparison.ranking import build_ranking, compute_values
from steelyard.comparison.requirements import Requirement, find_violations
from steelyard.comparison.scorers import Scorers, build_other_losses
from steelyard.comparison.sensitivity import build_sensitivity_fields
from steelyard.comparison.significance_test import plan_significance_test
from steelyard.errors import InputError
from steelyard.execution.views import find_pivot
from steelyard.expressions.ast import Column
from steelyard.expressions.printer import format_expression
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, join_messages
from steelyard.results.comparison import AlternativeRanking, Comparison, Exclusion, GroupComparison, RankingEntry
from steelyard.results.fingerprint import compute_outcome_digest
from steelyard.results.record import lazy_field
from steelyard.results.statement import build_common_fields, build_statement
from steelyard.scoring.alignment import list_key_columns
from steelyard.scoring.coverage import diagnose_quantiles
from steelyard.scoring.grouping import Grouping
from steelyard.scoring.scorer import Scorer
from steelyard.square_root import SquareRoot
lazy from steelyard.comparison.target_weights import name_target_weights


class ComparisonQuery(FrozenDataclass):
    """The parsed arguments of `compare`."""

    actual: Any  # None if the candidates hold scores
    predictions: Mapping[str, Any]
    exclusions: list[Exclusion]  # by `subject_to`
    requirements: Sequence[Requirement]
    costs: dict[str, ExactCost]
    rates: Mapping[str, Any] | None
    by: Grouping | None
    vary: Grouping | None
    exact: bool
    greater_is_better: bool
    risk_keywords: Mapping[str, Any]  # the arguments that `risk` takes too


def build_comparison(query: ComparisonQuery, scorers: Scorers) -> Comparison:
    scorer, costs, by, vary = scorers.main, query.costs, query.by, query.vary
    bounded_costs = {entry.cost_name for entry in query.requirements if entry.cost_name}
    rates = parse_rates(query.rates, costs, scorer.unit, bounded_costs, query.exact)
    losses = CandidateLosses.from_scorer(scorer, query.exact, query.greater_is_better)
    all_values = compute_values(losses)
    if rates and any(isinstance(bounded.value, SquareRoot) for bounded in all_values.values()):
        raise InputError(_('The root of this mean is irrational, so it has no exact value. Use aggregate="mean".'))
    alternatives = [build_other_losses(other, losses, query.greater_is_better) for other in scorers.alternatives]
    required_losses = [build_other_losses(other, losses) for other in scorers.required]
    exclusions = query.exclusions + find_violations(query.requirements, costs, required_losses)
    excluded_names = {exclusion.name for exclusion in exclusions}
    values = losses.convert_to_losses({name: value for name, value in all_values.items() if name not in excluded_names})

    ranking = build_ranking(all_values, values, rates.compute_totals(values) if rates else None)
    diagnostics = diagnose_quantiles(scorer)
    ranking = [entry._replace(**fields) if (fields := diagnostics.fields[entry.name]) else entry for entry in ranking]
    losses = losses.select_names(entry.name for entry in ranking)
    offsets = rates.compute_offsets(values) if rates else {}
    family_optima = find_family_optima(query.predictions, scorer, all_values)
    return Comparison(
        **_build_input_fields(query, scorers),
        **build_sensitivity_fields(losses, ranking, vary, offsets),
        scope=_describe_scope(has_family_optimum=bool(family_optima)),
        ranking=ranking,
        excluded=exclusions,
        infinite=find_infinite_losses(losses.select_names(entry.name for entry in ranking if entry.value == math.inf)),
        groups=_compare_groups(losses, scorer, by) if by and ranking else None,
        alternatives=[_rank_alternative(other.select_names(values)) for other in alternatives],
        rates=rates.compute_sensitivities(values) if rates else [],
        total_unit=rates.total_unit if rates else None,
        frontier=find_pareto_frontier(values, costs) if costs else None,
        families=family_optima,
        significance_test=plan_significance_test(
            scorer, ranking, losses.objective, query.actual, query.predictions, query.risk_keywords, offsets
        ),
        notes=diagnostics.notes
        + scorers.target_notes
        + _build_notes(ranking, varies_required_loss=bool(scorers.required) and vary is not None),
    )


def _build_input_fields(query: ComparisonQuery, scorers: Scorers) -> dict[str, Any]:
    """Return the fields that state the records, the objective and the candidates."""
    scorer, raking = scorers.main, scorers.raking
    outcome, objective = scorer.actual, scorer.bound_objective.objective
    transform = None if query.actual is None or isinstance(outcome, Column) else format_expression(outcome)
    digest = lazy_field(lambda: compute_outcome_digest(outcome, scorer.records.require_unchanged()))
    stated_objective = objective if raking is None else name_target_weights(objective, raking)
    fields = build_common_fields(scorer.records, stated_objective, transform, digest)
    return fields | {
        "unit": scorer.unit,
        "actual": None if query.actual is None else scorer.serialize_actual(),
        "greater_is_better": query.greater_is_better,
        "predicted": lazy_field(lambda: {pair.prediction.name: pair.serialize_prediction() for pair in scorer.pairs}),
        "key": list_key_columns(query.risk_keywords["key"], scorer.bound_objective.table),
        "long": [pivot.long, pivot.column] if (pivot := find_pivot(scorer.records.table)) and pivot.long else None,
        "by": query.by and query.by.text,
        "vary": query.vary and query.vary.text,
        "costs": [cost.to_record(name) for name, cost in query.costs.items()],
        "target": raking.target_shares if raking else None,
    }


def _compare_groups(losses: CandidateLosses, scorer: Scorer, grouping: Grouping) -> list[GroupComparison]:
    """Under mase or a tail, a group's values need its own weights, and its part of the lead needs the overall."""
    groups = compare_groups(losses, grouping)
    if (split := scorer.split_series(grouping.text)) is scorer:
        return groups
    own_groups = compare_groups(CandidateLosses.from_scorer(split, False).select_names(losses.names), grouping)
    return [own._replace(gaps=group.gaps) for own, group in zip(own_groups, groups, strict=True)]


def _rank_alternative(losses: CandidateLosses) -> AlternativeRanking:
    values = compute_values(losses)
    ranking = build_ranking(values, losses.convert_to_losses(values))
    statement = build_statement(losses.objective, losses.records.counts, table=losses.records.table)
    return AlternativeRanking(objective=statement, unit=losses.unit, ranking=ranking)


def _describe_scope(has_family_optimum: bool) -> str:
    sentences = [_("This orders these candidates on these records, under this objective.")]
    if not has_family_optimum:
        sentences.append(_("It does not show that any of them is the best possible."))
    sentences.append(_("It does not say how they will do on new data: risk estimates that."))
    return join_messages(sentences)


def _build_notes(ranking: list[RankingEntry], varies_required_loss: bool) -> list[str]:
    notes: list[str] = []
    winning_values = {entry.value if entry.total is None else entry.total for entry in ranking if entry.rank == 1}
    if len(winning_values) > 1:
        notes.append(_("The tied values differ by no more than rounding can explain. exact=True (--exact) settles it."))
    if varies_required_loss:
        notes.append(_("Requirements were checked at the weights as stated, and not again as t moves."))
    return notes

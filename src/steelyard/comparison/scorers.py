"""The scorers of a comparison: one for each objective, all on the same records."""

from typing import TYPE_CHECKING, Any, NamedTuple

from steelyard.comparison.candidate_losses import CandidateLosses
from steelyard.data.table import ColumnRequest
from steelyard.errors import InputError
from steelyard.execution.dataset import build_request
from steelyard.i18n import _
from steelyard.objective.bound_objective import WEIGHTS_COLUMN, BoundObjective
from steelyard.objective.objective import Objective
from steelyard.scoring.scorer import Scorer, merge_requests
lazy from steelyard.comparison.target_weights import apply_target
lazy from steelyard.reweighting.target import Target

if TYPE_CHECKING:  # `NamedTuple` evaluates annotations, which would resolve a lazy import
    from steelyard.reweighting.raking import Raking


class Scorers(NamedTuple):
    main: Scorer
    alternatives: list[Scorer]
    required: list[Scorer]  # one for each requirement on a loss; these keep the objective's own weights
    raking: Raking | None
    target_notes: list[str]


def open_scorers(
    bound_objective: BoundObjective,
    alternatives: list[Objective],
    required: list[Objective],
    actual: Any,
    predictions: dict[str, Any],
    request: ColumnRequest,
    target: Target | None,
) -> Scorers:
    """`request` has the columns to read beyond those of the losses and of `target`."""
    others = [
        BoundObjective(bound_objective.table, other, bound_objective.options, allows_metric=True)
        for other in alternatives + required
    ]
    if target is not None:
        request |= target.request
    scorers = _build_scorers([bound_objective, *others], actual, predictions, request)
    raking, notes = None, list[str]()
    if target is not None:
        raking, notes = apply_target(scorers[0], target, request.exact)
        for alternative in scorers[1 : 1 + len(alternatives)]:
            apply_target(alternative, target, request.exact)
    main, *other_scorers = (scorer.select_tails() for scorer in scorers)
    return Scorers(main, other_scorers[: len(alternatives)], other_scorers[len(alternatives) :], raking, notes)


def _build_scorers(
    bound_objectives: list[BoundObjective], actual: Any, predictions: dict[str, Any], extra_columns: ColumnRequest
) -> list[Scorer]:
    """Build one scorer per objective. All read the same columns, so that they drop the same incomplete rows."""
    scorers = [Scorer(bound_objective, actual, predictions, extra_columns) for bound_objective in bound_objectives]
    if len(scorers) == 1 and predictions:
        return scorers
    request = merge_requests([scorer.records.request for scorer in scorers])
    if not predictions:  # all are excluded, so none has requested the outcome's columns
        outcome_request = build_request(scorers[0].actual)
        if any(bound_objectives[0].table.get_column_kind(name) == "text" for name in outcome_request.numbers):
            outcome_request = ColumnRequest(labels=outcome_request.numbers)
        request |= outcome_request
    request = request._replace(numbers=tuple(name for name in request.numbers if name != WEIGHTS_COLUMN))
    for scorer in scorers:
        scorer.open_records(request)
    return scorers


def build_other_losses(scorer: Scorer, main: CandidateLosses, is_negated: bool = False) -> CandidateLosses:
    """Return the losses under a secondary objective, which are exact only if its values are always rational."""
    objective = scorer.bound_objective.objective
    may_drop_other_rows = main.records.counts.dropped_count and objective.weights is not main.objective.weights
    may_drop_other_rows = may_drop_other_rows or objective.is_scaled or main.objective.is_scaled
    if may_drop_other_rows and scorer.records.counts.complete_count != main.records.counts.complete_count:
        raise InputError(
            _(
                'With missing="drop", the objectives would drop different rows. Remove the rows with missing values '
                "first."
            )
        )
    is_rational = objective.loss_function.is_rational and not objective.aggregator.takes_root
    return CandidateLosses.from_scorer(scorer, main.exact and is_rational, is_negated)

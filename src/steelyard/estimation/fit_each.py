"""Fit one model under several objectives, and score each fit under all of them."""

from collections.abc import Mapping, Sequence
from typing import Unpack, cast

from steelyard.errors import InputError
from steelyard.estimation.fit import FitOptions, fit
from steelyard.expressions.serialization import decode_tree
from steelyard.i18n import _
from steelyard.models.outcomes import get_scored_outcome
from steelyard.objective.bound_objective import BoundObjective, open_data
from steelyard.objective.objective import Objective, to_objective
from steelyard.options import Data, DataOptions
from steelyard.results.fit import Fit
from steelyard.results.fit_each import CrossScore, FitEach
from steelyard.results.result import public_api
from steelyard.scoring.prediction import build_prediction
from steelyard.scoring.score import score
from steelyard.tolerances import RELATIVE_GAP

_MAX_OBJECTIVES = 50


@public_api
def fit_each(
    data: Data,
    model: str,
    objectives: Sequence[Objective | str] | Mapping[str, Objective | str],
    *,
    by: None = None,
    shared_params: None = None,
    **options: Unpack[FitOptions],
) -> FitEach:
    """Fit a model under each of several objectives, and score every fit under every objective.

    Parameters
    ----------
    data : table, str or path-like
        A data frame, a mapping of names to columns, a file path or a glob pattern.
    model : str
        An equation or a formula, as in `fit`.
    objectives : sequence or mapping of Objective or str
        From 1 to 50 objectives or names of losses. The keys of a mapping name them in the result.
    by, shared_params : None
        Groups are not supported: any other value raises `InputError`.
    **options
        The other options of `fit`, such as `subject_to`, `cluster` and `missing`, applied to every fit.

    Returns
    -------
    FitEach

    Examples
    --------
    >>> import steelyard as sy
    >>> result = sy.fit_each({"x": [0, 1, 2], "y": [1, 2, 2]}, "y ~ x", ["squared", "absolute"])
    >>> [[score.rank for score in row] for row in result.scores]
    [[1, 2], [2, 1]]
    """
    objectives = _name_objectives(objectives)
    if by is not None or shared_params is not None:
        raise InputError(_("Groups are fitted under one objective at a time. Leave out by=, or give one loss."))
    data_options = cast(
        "DataOptions", {name: value for name, value in options.items() if name in DataOptions.__optional_keys__}
    )
    table = open_data(data, data_options)
    fits = {name: fit(table, model, objective, **options) for name, objective in objectives.items()}
    if len({result.dropped for result in fits.values()}) > 1:
        raise InputError(
            _("Rows with missing values would be dropped under one objective and not another. Remove them first.")
        )
    score_columns = []
    for scoring_name, objective in objectives.items():
        values = [
            _score_fit(result, name, fits[scoring_name], BoundObjective(table, objective, data_options), data_options)
            for name, result in fits.items()
        ]
        score_columns.append(_rank_scores(values))
    return FitEach(
        names=list(fits),
        fits=list(fits.values()),
        scores=[list(row) for row in zip(*score_columns, strict=True)],
        scope=_(
            "Each column is a different objective, so compare values only within a column. This does not say "
            "which objective is right, or how any fit will do on new data."
        ),
    )._add_input_paths(*table.paths)


def _name_objectives(objectives: Sequence[Objective | str] | Mapping[str, Objective | str]) -> dict[str, Objective]:
    """Validate `objectives`, and give each a unique name."""
    is_collection = isinstance(objectives, Sequence | Mapping) and not isinstance(objectives, str)
    if not is_collection or not 0 < len(objectives) <= _MAX_OBJECTIVES:
        raise InputError(
            _(
                'fit_each takes a list of 1 to {limit} objectives, such as ["squared", "absolute"].',
                limit=_MAX_OBJECTIVES,
            )
        )
    if isinstance(objectives, Mapping):
        parsed = [to_objective(objective) for objective in objectives.values()]
        names = [str(name) for name in objectives]
    else:
        parsed = [to_objective(objective) for objective in objectives]
        names = [objective.loss for objective in parsed]
    if len(set(names)) < len(names):
        names = [f"{position}: {name}" for position, name in enumerate(names, 1)]
    return dict(zip(names, parsed, strict=True))


def _score_fit(
    result: Fit, name: str, reference: Fit, bound_objective: BoundObjective, options: DataOptions
) -> float | str:
    """Return the value of `result` under the objective of `reference`, or a message that says why there is none."""
    if result is reference and result.answered and result._score is not None:
        return result._score
    outcome = decode_tree(reference.model.outcome)
    try:
        prediction = build_prediction(result, name, bound_objective, reference.model.outcome_unit, outcome)
        actual = get_scored_outcome(outcome, reference.model.positive)
        return score(bound_objective.table, actual, prediction, bound_objective.objective, **options).value
    except InputError as error:
        return _(
            "The fit under {name} has no score under {loss}: {problem}",
            name=name,
            loss=reference.objective.loss,
            problem=error.text,
        )


def _rank_scores(values: list[float | str]) -> list[CrossScore]:
    """Assign competition ranks. Values within the optimality tolerance of each other tie."""
    numeric_values = [value for value in values if not isinstance(value, str)]
    scores = []
    for value in values:
        if isinstance(value, str):
            scores.append(CrossScore(value=None, rank=None, note=value))
        else:
            better_count = sum(other + RELATIVE_GAP * abs(other) < value for other in numeric_values)
            scores.append(CrossScore(value=value, rank=1 + better_count))
    return scores

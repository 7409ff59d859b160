"""The public function `compare`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Unpack

from steelyard.comparison.build_result import ComparisonQuery, build_comparison
from steelyard.comparison.costs import parse_costs
from steelyard.comparison.requirements import parse_requirements
from steelyard.comparison.score_columns import (
    COLUMN_LOSS,
    PLACEHOLDER_OUTCOME,
    check_score_options,
    find_score_unit,
    resolve_candidates,
)
from steelyard.comparison.scorers import open_scorers
from steelyard.data.table import ColumnRequest
from steelyard.errors import InputError
from steelyard.i18n import _
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.objective import Objective, apply_series_arguments, to_objective
from steelyard.objective.series_options import SeriesColumns, TrainingData, TrainingTime
from steelyard.options import (
    Candidates,
    Data,
    DataOptions,
    Exact,
    GreaterIsBetter,
    KeyColumns,
    LongColumn,
    Option,
    TargetColumns,
    TargetPopulation,
    Vary,
)
from steelyard.results.comparison import Comparison, Exclusion
from steelyard.results.result import public_api
from steelyard.scoring.alignment import align_candidates, list_key_columns
from steelyard.scoring.candidates import list_candidate_paths
from steelyard.scoring.group_column import add_group_column, list_group_columns
from steelyard.scoring.grouping import MAX_BY_GROUPS, group_by_category, parse_vary
from steelyard.scoring.sample import check_exact_mode
from steelyard.scoring.scorer import merge_requests
lazy from steelyard.comparison.parameters import resolve_parameter_candidates
lazy from steelyard.reweighting.target import read_target


@public_api
def compare(
    data: Data,
    actual: Any,
    candidates: Candidates,
    objective: Objective | str | Sequence[Objective | str] | None = None,
    *,
    by: Annotated[
        str | Sequence[str] | None, Option(_("Split the values and the gaps by group."), "COLUMNS|EXPR", "repeated")
    ] = None,
    vary: Vary = None,
    costs: Annotated[
        Mapping[str, Mapping[str, Any]] | None,
        Option(_('Another cost, as in "wait: A=120 ms, B=40 ms".'), syntax="costs", flags=("--cost", "--costs")),
    ] = None,
    rates: Annotated[
        Mapping[str, Any] | None,
        Option(
            _('The worth of the loss or a cost, as in "wait=5 CNY/s".'), syntax="mapping", flags=("--rate", "--rates")
        ),
    ] = None,
    require: Annotated[
        str | Sequence[str],
        Option(_('Exclude candidates that break a bound, such as "max(absolute) <= 2".'), syntax="repeated"),
    ] = (),
    model: Annotated[str | None, Option(_("The model whose parameter values the candidates give."), "MODEL")] = None,
    subject_to: Annotated[
        str | Sequence[str], Option(_("Exclude parameter values that break it."), "CONSTRAINT", "repeated")
    ] = (),
    target: TargetPopulation = None,
    target_columns: TargetColumns = None,
    key: KeyColumns = None,
    long: LongColumn = None,
    series: SeriesColumns = None,
    time: TrainingTime = None,
    train: TrainingData = None,
    exact: Exact = False,
    greater_is_better: GreaterIsBetter = False,
    **options: Unpack[DataOptions],
) -> Comparison:
    """Rank candidates under an objective, and find which changes would give a different winner.

    Parameters
    ----------
    data : table or path-like
        A data frame, a mapping of names to columns, or a file.
    actual : str, array-like or None
        The outcome: a column name, an expression, or one value per row. With None, the candidates are columns that
        already hold losses or scores.
    candidates : list, mapping or table
        The predictions to rank: a list, a mapping of names to predictions, or a table with one column for each. A
        prediction is anything that `score` accepts, the path of a saved fit or score, a mapping of parameter values
        (with `model`), or a separate table (with `key`).
    objective : Objective, str or a list of them, optional
        The objective, or the name of a loss. The default is mean squared error. With a list, the first entry decides
        the ranking, and the others are reported in `alternatives`.
    by : str or sequence of str, optional
        A column, several columns or an expression by which to split the values and the gaps.
    vary : str, optional
        A condition or a categorical column. The weights of each such group are multiplied by t ≥ 0, and `flips` gives
        the values of t at which the winner changes.
    costs : mapping, optional
        Costs other than the loss, by cost name and then by candidate: ``{"wait": {"A": "120 ms", "B": "40 ms"}}``.
    rates : mapping, optional
        An exchange rate for ``"loss"`` and for each cost, such as ``"5 CNY/s"``. The total then decides the ranking.
        Without rates, the costs only determine the Pareto `frontier`.
    require : str or list of str, optional
        Inequalities on a cost, a loss or a rate, such as ``"max(absolute) <= 2"`` or ``"recall >= 0.8"``. A candidate
        that violates one is excluded.
    model : str, optional
        The model to which candidates given as parameter values belong.
    subject_to : str or list of str, optional
        Linear constraints on the parameters of `model`. A candidate that violates one is excluded.
    target : mapping, table or path, optional
        The population to reweight the records to, as in `risk`. Requirements keep the objective's own weights.
    target_columns : str or sequence of str, optional
        The columns of a `target` table to match. The default is every input column that it shares with `data`.
    key : str or list of str, optional
        The columns that identify a record, for joining predictions from separate tables or from a long table.
    long : str, optional
        In a long table, the column of candidate names. `candidates` then names the column of predictions.
    series : str or sequence of str, optional
        For ``mase`` and ``rmsse``, the columns that identify a series. The default is ``unique_id``, or one series.
    time : str, optional
        The time column of `train`, or "row" for its row order. The default is ``ds``.
    train : table or path-like, optional
        The past outcomes, from which ``mase`` and ``rmsse`` take the scale of each series.
    exact : bool, default False
        Also compute in rational arithmetic, so that only equal fractions tie.
    greater_is_better : bool, default False
        With `actual=None`: the columns hold scores, and the greatest value wins.
    **options
        The options for reading data, such as `missing`, `sheet` and `executor`, and `lang`.

    Returns
    -------
    Comparison
        The ranking, and its sensitivity to the weights, the records, the loss and the exchange rates.

    Raises
    ------
    InputError
        If the data or an argument is invalid.

    Examples
    --------
    >>> import steelyard as sy
    >>> data = {"x": [0, 1, 2], "y": [1, 2, 2]}
    >>> result = sy.compare(data, "y", {"C": "x/2 + 7/6", "D": "x/2 + 5/4"}, vary="x == 1", exact=True)
    >>> [(entry.name, str(entry.exact)) for entry in result.ranking]
    [('C', '1/18'), ('D', '1/16')]
    >>> flip = result.flips[0]
    >>> flip.below, str(flip.exact), flip.above
    ('C', '10/7', 'D')
    """
    objectives, holds_scores = _list_objectives(objective), actual is None
    for entry in objectives:
        check_score_options(entry, holds_scores, greater_is_better)
    if holds_scores:
        objectives, actual = [entry.replace(loss=COLUMN_LOSS) for entry in objectives], PLACEHOLDER_OUTCOME
    main_objective, *alternative_objectives = apply_series_arguments(objectives, series, time, train)
    check_exact_mode(main_objective.loss_function, exact)
    table, candidates = align_candidates(data, candidates, key, long, options)
    bound_objective = BoundObjective(table, main_objective, options, allows_metric=True)
    by = None if by is None else add_group_column(bound_objective, by)
    reserved_columns = [*list_group_columns(bound_objective.table, by), *list_key_columns(key, table)]
    predictions = resolve_candidates(candidates, holds_scores, bound_objective, reserved_columns)
    exact_costs = parse_costs(costs, predictions)
    requirements = parse_requirements(require, exact_costs, bound_objective)
    predictions, exclusions = _apply_model(predictions, model, subject_to, actual, bound_objective, exact)
    by_grouping = None if by is None else group_by_category(by, bound_objective, MAX_BY_GROUPS)
    vary_grouping = None if vary is None else parse_vary(vary, bound_objective)

    groupings = filter(None, [by_grouping, vary_grouping, *(entry.grouping for entry in requirements)])
    request = merge_requests([ColumnRequest(exact=exact), *(grouping.request for grouping in groupings)])
    required_objectives = [entry.objective for entry in requirements if entry.objective is not None]
    population = None
    if target is not None or target_columns is not None:
        population = read_target(
            target, target_columns, bound_objective, actual, [*predictions, *list_key_columns(key, table)]
        )
    scorers = open_scorers(
        bound_objective, alternative_objectives, required_objectives, actual, predictions, request, population
    )
    if holds_scores:
        for scorer in (scorers.main, *scorers.alternatives, *scorers.required):
            scorer.unit = find_score_unit(scorer)

    risk_keywords = {"key": key, "long": long, "target": target, "target_columns": target_columns, **options}
    if main_objective.is_scaled:
        risk_keywords |= {"series": series, "time": time, "train": train}
    query = ComparisonQuery(
        actual=None if holds_scores else actual,
        predictions=predictions,
        exclusions=exclusions,
        requirements=requirements,
        costs=exact_costs,
        rates=rates,
        by=by_grouping,
        vary=vary_grouping,
        exact=exact,
        greater_is_better=greater_is_better,
        risk_keywords=risk_keywords | {"greater_is_better": greater_is_better},
    )
    input_paths = (
        *table.paths,
        *list_candidate_paths(*predictions.values()),
        *(population.paths if population else ()),
    )
    return build_comparison(query, scorers)._attach_source(scorers.main, input_paths)


def _list_objectives(objective: Any) -> list[Objective]:
    if isinstance(objective, list | tuple):
        return [to_objective(entry) for entry in objective or [None]]
    return [to_objective(objective)]


def _apply_model(
    predictions: dict[str, Any],
    model: str | None,
    subject_to: Any,
    actual: Any,
    bound_objective: BoundObjective,
    exact: bool,
) -> tuple[dict[str, Any], list[Exclusion]]:
    """Resolve parameter values against `model`. Without a model, reject the arguments that need one."""
    if model is not None:
        return resolve_parameter_candidates(predictions, model, subject_to, actual, bound_objective, exact)
    if subject_to:
        raise InputError(_("subject_to requires model= (--model): it constrains the parameters of that model."))
    loss = bound_objective.loss
    for name, prediction in predictions.items():
        if isinstance(prediction, Mapping) and not (loss.is_classification or loss.is_distribution):
            raise InputError(
                _(
                    "Candidate {name} is a mapping of parameter values. Specify their model with model= (--model).",
                    name=name,
                )
            )
    return predictions, []

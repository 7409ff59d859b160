"""The `risk` function: confidence intervals for the expected loss."""

import os
from collections.abc import Sequence
from typing import Annotated, Any, Unpack

from steelyard.comparison.score_columns import COLUMN_LOSS, PLACEHOLDER_OUTCOME, check_score_options, resolve_candidates
from steelyard.data.table import ColumnRequest
from steelyard.errors import InputError
from steelyard.expressions.name_resolution import resolve_column
from steelyard.i18n import _
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.objective import Objective, apply_series_arguments, to_objective
from steelyard.objective.series_options import SeriesColumns, TrainingData
from steelyard.options import (
    Candidates,
    ConfidenceLevel,
    Data,
    DataOptions,
    FoldCount,
    GreaterIsBetter,
    KeyColumns,
    LongColumn,
    LossRange,
    LossVariance,
    Option,
    Seed,
    TargetColumns,
    TargetPopulation,
)
from steelyard.results.result import public_api
from steelyard.results.risk import Risk
from steelyard.reweighting.target import read_target
from steelyard.risk_estimation.estimator import RiskEstimator, convert_scores_to_losses, resolve_loss_range
from steelyard.risk_estimation.gate import parse_gate
from steelyard.risk_estimation.groups import estimate_group_risks
from steelyard.risk_estimation.held_out_losses import (
    HeldOutLosses,
    HoldOutPlan,
    build_held_out_losses,
    check_has_held_out,
)
from steelyard.risk_estimation.methods import METHODS
from steelyard.risk_estimation.metric_intervals import check_metric_options
from steelyard.risk_estimation.ratios import check_ratio_options, resolve_series_dependence, scale_series_losses
from steelyard.risk_estimation.repeated_ids import cluster_repeated_ids
from steelyard.risk_estimation.tail_means import check_tail_options
from steelyard.scoring.alignment import align_candidates
from steelyard.scoring.candidates import check_candidate_count, list_candidate_paths
from steelyard.scoring.coverage import diagnose_quantiles
from steelyard.scoring.group_column import add_group_column, list_group_columns
from steelyard.validation import check_choice, check_level, validate_folds, validate_positive, validate_seed

MAX_CANDIDATES = 1000


@public_api
def risk(
    data: Data,
    actual: Any,
    candidates: Candidates,
    objective: Objective | str | None = None,
    *,
    by: Annotated[
        str | Sequence[str] | None, Option(_("Also give the intervals for each group."), "COLUMNS|EXPR", "repeated")
    ] = None,
    level: ConfidenceLevel = 0.95,
    loss_range: LossRange = None,
    cluster: Annotated[
        str | None, Option(_("Records with the same value may be alike, as one patient's are."), "COLUMN")
    ] = None,
    time: Annotated[
        str | None, Option(_('Records near in time may be alike. "row" is the order of the rows.'), "COLUMN")
    ] = None,
    independent: Annotated[bool, Option(_("The records are independent, though their order suggests not."))] = False,
    target: TargetPopulation = None,
    target_columns: TargetColumns = None,
    method: Annotated[
        str | None, Option(_("Another method than the default, or all that apply."), choices=METHODS)
    ] = None,
    variance: LossVariance = None,
    id: Annotated[
        str | None,
        Option(_("Identifies records, to cluster repeats and leave out those that a fit has seen."), "COLUMN"),
    ] = None,
    fitted_on: Annotated[Any, Option(_("The data of the saved fits, to leave it out."), "FILE", "path")] = None,
    folds: FoldCount = None,
    seed: Seed = 0,
    key: KeyColumns = None,
    long: LongColumn = None,
    series: SeriesColumns = None,
    train: TrainingData = None,
    greater_is_better: GreaterIsBetter = False,
    baseline: Annotated[
        str | None, Option(_("Exit with status 1 unless every other candidate is non-inferior to this one."), "NAME")
    ] = None,
    margin: Annotated[
        float | str | None, Option(_("How much worse than the baseline is acceptable, as in 0.002 or 2%."), "AMOUNT")
    ] = None,
    **options: Unpack[DataOptions],
) -> Risk:
    """Estimate each candidate's expected loss with simultaneous confidence intervals, and find which may be best.

    Parameters
    ----------
    data : table or path
        The records.
    actual : str, array or None
        The outcome. With None, the candidates are columns that already hold losses.
    candidates : sequence, mapping or None
        Predictions, as in `compare`, or models such as "y ~ x". A model, or a fit to these same records, is
        cross-validated. With `actual=None`, None selects every numeric column that has no other role.
    objective : Objective or str, optional
        The objective, or the name of a loss. The default is mean squared error. The aggregate must be a mean or cvar.
    by : str or sequence of str, optional
        A column, several columns or an expression. Intervals are also estimated for each group.
    level : float, default 0.95
        The probability that all the intervals hold at once.
    loss_range : pair of float, optional
        The minimum and maximum possible loss of one record. A loss outside it is an error.
    cluster : str, optional
        A column whose equal values mark records that may be correlated.
    time : str, optional
        A column of numbers or dates along which losses may be autocorrelated, or "row" for the row order.
    independent : bool, default False
        Skip the test for correlation between adjacent rows, for rows that are only sorted.
    target : mapping, table or path, optional
        The population to reweight to: `{column: {category: share}}`, or a table of inputs sampled from it.
    target_columns : str or sequence of str, optional
        The columns of a `target` table to match. The default is every input column that it shares with `data`.
    method : str, optional
        "clopper_pearson", "gaffke", "hull", "empirical_bernstein", "hoeffding" or "chebyshev" for the intervals;
        "mcs" (or "model_confidence_set") or "mcs_max" for the best set; or "all". The default depends on the loss and
        the design.
    variance : float, optional
        The population variance of one record's loss, for `method="chebyshev"` or `"all"`.
    id : str, optional
        A column that identifies records. Rows that share an id are one cluster, and a fit is not evaluated on the ids
        that it was trained on.
    fitted_on : table or path, optional
        The training data of saved fits, from which their records are identified.
    folds : int, optional
        The number of cross-validation folds. The default is 10, or 4 by 4 with both `cluster` and `time`.
    seed : int, default 0
        The seed of the folds and of the bootstrap.
    key : str or sequence of str, optional
        The columns on which predictions from other tables are joined.
    long : str, optional
        In a long table, the column that names the candidates.
    series : str or sequence of str, optional
        For ``mase`` and ``rmsse``, the columns that identify a series. The default is ``unique_id``, or one series.
    train : table or path-like, optional
        The past outcomes, ordered by `time`, from which ``mase`` and ``rmsse`` take the scale of each series.
    greater_is_better : bool, default False
        With `actual=None`: the columns hold scores, and the greatest expected value is the best.
    baseline : str, optional
        The candidate against which `gate` tests each other one for non-inferiority, on all the records.
    margin : float or str, optional
        How much worse than `baseline` a candidate may be: on the scale of the value, or relative, as in "2%".
    **options
        How the data is read and processed, such as `missing`, `sheet` and `executor`; and `lang`.

    Returns
    -------
    Risk
        The intervals, the differences from the leader, the best set, and the assumptions behind them.

    Examples
    --------
    No errors in ten records still allows an error rate of 31%:

    >>> import steelyard as sy
    >>> result = sy.risk({"y": [0, 1] * 5, "p": [0, 1] * 5}, "y", ["p"], "zero_one")
    >>> result.candidates[0].estimate, round(result.candidates[0].upper, 3)
    (0.0, 0.308)
    """
    check_level(level)
    method = _validate_method(method, variance)
    variance = None if variance is None else validate_positive("variance", variance)
    folds, seed = validate_folds(folds), validate_seed(seed)
    objective = to_objective(objective)
    (objective,) = apply_series_arguments([objective], series, time if objective.is_scaled else None, train)
    _check_objective(objective, actual, method, loss_range, greater_is_better)
    if by is not None and (target is not None or variance is not None):
        raise InputError(
            _(
                "target= and variance= describe the whole population, so by= cannot use them. Select a group "
                "with where=."
            )
        )

    data, candidates = align_candidates(data, candidates, key, long, options)
    holds_losses = actual is None
    bound_objective = BoundObjective(
        data, objective.replace(loss=COLUMN_LOSS) if holds_losses else objective, options, allows_metric=True
    )
    dependence = resolve_series_dependence(bound_objective, cluster, time, independent)
    by = None if by is None else add_group_column(bound_objective, by)
    table = bound_objective.table
    id_column = None if id is None else resolve_column(id, table)
    if id_column is not None:
        dependence = cluster_repeated_ids(dependence, id_column, bound_objective)
    plan = HoldOutPlan(dependence, folds, seed, id_column, fitted_on)
    reserved_columns = [*plan.reserved_columns, *list_group_columns(table, by)]
    candidates = resolve_candidates(candidates, holds_losses, bound_objective, reserved_columns)
    check_candidate_count(len(candidates), MAX_CANDIDATES)
    gate = parse_gate(baseline, margin, candidates)
    population = read_target(target, target_columns, bound_objective, actual, [*plan.reserved_columns, *candidates])

    extra_columns = dependence.request if population is None else dependence.request | population.request
    if by is not None:
        extra_columns |= ColumnRequest(labels=(by,))

    def hold_out(bound_objective: BoundObjective) -> HeldOutLosses:
        outcome = PLACEHOLDER_OUTCOME if holds_losses else actual
        return scale_series_losses(
            build_held_out_losses(bound_objective, outcome, candidates, extra_columns, plan), dependence
        )

    held_out = hold_out(bound_objective)
    held_out.notes.extend(diagnose_quantiles(held_out.scorer).notes)
    raking = None
    if population is not None:
        check_has_held_out(held_out.stream.map_reduce(len))
        raking, target_notes = population.rake_stream(held_out.stream, table.row_count)
        held_out.notes.extend(target_notes)

    bounds, is_two_valued = resolve_loss_range(objective, holds_losses, held_out, loss_range)
    score_scale = None
    if greater_is_better:
        held_out, score_scale, bounds = convert_scores_to_losses(held_out, list(candidates), bounds)
    if objective.weight_kind == "frequency" and objective.loss_function.link == "logit":
        held_out.scorer.check_single_trials()
    estimator = RiskEstimator(
        objective=objective,
        holds_losses=holds_losses,
        candidates=candidates,
        method=method,
        seed=seed,
        dependence=dependence,
        tests_independence=not independent,
        loss_range=bounds,
        is_two_valued=is_two_valued,
        has_weights=bound_objective.weights is not None,
        stated_variance=variance,
        raking=raking,
        target_row_count=population.row_count if population else None,
        score_scale=score_scale,
        gate=gate,
    )
    result = estimator.estimate_risk(held_out, level)
    if by is not None:
        if objective.is_scaled:
            held_out = hold_out(bound_objective.split_series(by))
        groups = estimate_group_risks(held_out, by, level, estimator.estimate_group)
        result = result._replace(by=by, groups=groups)
    input_paths = (*table.paths, *list_candidate_paths(*candidates.values()), *(population.paths if population else ()))
    if isinstance(fitted_on, str | os.PathLike):
        input_paths += (os.fspath(fitted_on),)
    return result._attach_source(None, input_paths)


def _validate_method(method: str | None, variance: float | None) -> str | None:
    if method == "model_confidence_set":
        method = "mcs"
    if method is not None:
        check_choice("method", method, METHODS)
    if variance is not None and method not in ("chebyshev", "all"):
        raise InputError(_('variance= requires method="chebyshev" or "all". Set method, or omit variance.'))
    return method


def _check_objective(
    objective: Objective, actual: Any, method: str | None, loss_range: Any, greater_is_better: bool
) -> None:
    if objective.aggregator.is_tail:
        check_tail_options(objective, loss_range is not None)
    else:
        _check_aggregate(objective)
    check_ratio_options(objective, actual, loss_range)
    check_score_options(objective, actual is None, greater_is_better)
    check_metric_options(objective.loss_function, method, loss_range)


def _check_aggregate(objective: Objective) -> None:
    if objective.metric is not None and objective.metric.name == "sse":
        raise InputError(_("Risk is an expected loss per record, which sse is not. Use mse."))
    if not objective.aggregator.is_expectation:
        raise InputError(
            _(
                'Risk is an expected loss per record, which the aggregate {aggregate} is not. Use aggregate="mean".',
                aggregate=objective.aggregate,
            )
        )

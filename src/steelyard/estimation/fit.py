"""The public function `fit`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Literal, Unpack, overload

from steelyard.errors import InputError
from steelyard.estimation.build_result import build_fit
from steelyard.estimation.convex import solve_convex
from steelyard.estimation.family import is_convex
from steelyard.estimation.float_range import check_total_range
from steelyard.execution.dataset import Dataset
from steelyard.i18n import _
from steelyard.models.specification import FitSpecification, read_specification
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.objective import Objective, apply_series_arguments, to_objective
from steelyard.objective.series_options import SeriesColumns, TrainingData
from steelyard.options import (
    Data,
    DataOptions,
    Exact,
    FoldCount,
    IntervalLevel,
    KeyColumns,
    Option,
    Seed,
    TimeColumn,
    Vary,
)
from steelyard.results.fit import Fit
from steelyard.results.result import public_api
from steelyard.scoring.alignment import pivot_model_inputs
from steelyard.scoring.group_column import add_group_column, list_group_columns
lazy from steelyard.calibration.standards import add_read_back
lazy from steelyard.estimation.absorbed.solve import solve_with_absorbed
lazy from steelyard.estimation.by_group import fit_groups
lazy from steelyard.estimation.nonlinear.global_search import read_search_limits
lazy from steelyard.estimation.nonlinear.solve import solve_curve
lazy from steelyard.estimation.penalized.fit import solve_penalized
lazy from steelyard.estimation.penalized.path import fit_tuned
lazy from steelyard.estimation.tail.solve import check_tail_specification, solve_tail
lazy from steelyard.estimation.weight_sensitivity import fit_with_weight_sensitivity
lazy from steelyard.models.parameter_groups import SharedParameters
lazy from steelyard.results.grouped_fit import Fits

type SubjectTo = Annotated[
    str | Sequence[str], Option(_('A linear constraint, such as "a >= 0". May be repeated.'), "CONSTRAINT", "repeated")
]
type ParameterNames = Annotated[
    Sequence[str] | None, Option(_("The names that are parameters, as in a,b."), "NAMES", "list")
]
type StartValues = Annotated[
    Mapping[str, float] | None, Option(_("Where a parameter starts. May be repeated."), "NAME=VALUE", "numeric_mapping")
]
type StderrMethod = Annotated[Literal["classical", "robust"] | None, Option(_("The kind of standard errors."))]
type ClusterColumn = Annotated[str | None, Option(_("Records with the same value here are not independent."), "COLUMN")]
type DerivedExpressions = Annotated[
    Mapping[str, str] | None,
    Option(_("A function of the parameters to estimate too. May be repeated."), "NAME=EXPR", "mapping"),
]
type LongInputs = Annotated[
    str | None, Option(_("In a long table, the column whose labels the model uses."), "COLUMN[:VALUES]")
]
type Search = Annotated[
    Literal["local", "global"], Option(_("For a curve, global proves that no other parameters do better."))
]
type NodeLimit = Annotated[int | None, Option(_("The most boxes that a global search examines."), "COUNT")]
type TimeLimit = Annotated[float | None, Option(_("The longest time that a global search takes."), "SECONDS")]
type VaryAt = Annotated[
    Sequence[float | str] | None, Option(_("The multipliers for --vary, as in 0,1/2,2."), "NUMBERS", "list")
]
type SharedNames = Annotated[
    Sequence[str] | None,
    Option(_("With --by, make one fit in which the groups share these parameters."), "NAMES", "list", keeps_empty=True),
]
type InputSigma = Annotated[
    str | float | None, Option(_("The standard uncertainty of x, for a straight line with --sigma."), "EXPR")
]
type RecoveryTolerance = Annotated[
    float | None, Option(_("Read the standards back, and pass those within this."), "PERCENT")
]
# An alias is evaluated lazily, so the command line reads the signature without importing `Fits`.
type FitOrFits = Fit | Fits


class FitOptions(DataOptions, total=False):
    """The keyword parameters of `fit` other than `by` and `shared_params`, for its overloads and `fit_each`."""

    subject_to: SubjectTo
    params: ParameterNames
    start: StartValues
    search: Search
    node_limit: NodeLimit
    time_limit: TimeLimit
    exact: Exact
    stderr: StderrMethod
    cluster: ClusterColumn
    time: TimeColumn
    series: SeriesColumns
    train: TrainingData
    key: KeyColumns
    long: LongInputs
    level: IntervalLevel
    derived: DerivedExpressions
    folds: FoldCount
    seed: Seed
    vary: Vary
    vary_at: VaryAt
    tolerance: RecoveryTolerance
    sigma_x: InputSigma


@overload
def fit(
    data: Data, model: str, objective: Objective | str | None = None, *, by: None = None, **options: Unpack[FitOptions]
) -> Fit: ...
@overload
def fit(
    data: Data,
    model: str,
    objective: Objective | str | None = None,
    *,
    by: str | Sequence[str],
    **options: Unpack[FitOptions],
) -> Fits: ...
@overload
def fit(
    data: Data,
    model: str,
    objective: Objective | str | None = None,
    *,
    by: str | Sequence[str],
    shared_params: Sequence[str],
    **options: Unpack[FitOptions],
) -> Fit: ...
@public_api
def fit(
    data: Data,
    model: str,
    objective: Objective | str | None = None,
    *,
    subject_to: SubjectTo = (),
    params: ParameterNames = None,
    start: StartValues = None,
    search: Search = "local",
    node_limit: NodeLimit = None,
    time_limit: TimeLimit = None,
    exact: Exact = False,
    stderr: StderrMethod = None,
    cluster: ClusterColumn = None,
    time: TimeColumn = None,
    series: SeriesColumns = None,
    train: TrainingData = None,
    key: KeyColumns = None,
    long: LongInputs = None,
    level: IntervalLevel = 0.95,
    derived: DerivedExpressions = None,
    folds: FoldCount = None,
    seed: Seed = 0,
    vary: Vary = None,
    vary_at: VaryAt = None,
    tolerance: RecoveryTolerance = None,
    sigma_x: InputSigma = None,
    by: Annotated[
        str | Sequence[str] | None,
        Option(_("Fit each group, such as a plate or a batch, by itself."), "COLUMNS|EXPR", "repeated"),
    ] = None,
    shared_params: SharedNames = None,
    **options: Unpack[DataOptions],
) -> FitOrFits:
    """Find the parameters that minimise an objective, with a certificate of optimality if the problem is convex.

    Parameters
    ----------
    data : table, str or path-like
        A data frame, a mapping of names to columns, a file path or a glob pattern.
    model : str
        An equation such as ``"y = a*x + b"``, or a formula such as ``"y ~ x"``. In an equation,
        ``a[g]`` has one value for each level of the column ``g``.
    objective : Objective or str, optional
        The objective, or the name of a loss. The default is the mean squared error.
    subject_to : str or sequence of str, optional
        Linear constraints on the parameters, such as ``"a >= 0"``.
    params : sequence of str, optional
        The names in an equation that are parameters. The default is every name that is not a column.
    start : mapping of str to float, optional
        Initial values for a nonlinear fit.
    search : {"local", "global"}, default "local"
        For a curve under squared loss, `"global"` searches every feasible point and proves a lower bound. The status
        can be `optimal` if `subject_to` bounds the nonlinear parameters.
    node_limit, time_limit : number, optional
        The most boxes and seconds for a global search. The defaults are 2,000,000 and 60.
    exact : bool, default False
        Solve in rational arithmetic, with the numbers as they were typed.
    stderr : {"classical", "robust"}, optional
        The estimator of the standard errors. "robust" is the sandwich estimator.
    cluster : str, optional
        A column that identifies clusters of dependent records, for cluster-robust standard errors.
    time : str, optional
        A column that orders the records in time, or "row" for the row order, for standard errors that allow for
        autocorrelation.
    series : str or sequence of str, optional
        For ``mase`` and ``rmsse``, the columns that identify a series. The default is ``unique_id``, or one series.
    train : table or path-like, optional
        The past outcomes, ordered by `time`, from which ``mase`` and ``rmsse`` take the scale of each series.
    key : str or sequence of str, optional
        In a long table, the columns that identify a record.
    long : str, optional
        The column whose labels become the model's columns. Their values are those of the one column that differs
        within a record, or of the column after a colon, as in ``"model:forecast"``.
    level : float, default 0.95
        The confidence level of the intervals.
    derived : mapping of str to str, optional
        Functions of the parameters to estimate with intervals, such as ``{"half_life": "log(2)/k"}``.
    folds, seed : int, optional
        The number of folds (default 10) and their seed, for a penalty such as ``lasso(cv)``. The folds keep each
        `cluster` whole, and never train on a later `time`.
    vary : str, optional
        A condition or a categorical column. The model is refitted with the weights of those records multiplied by
        each of `vary_at`. It cannot be combined with `by` or `tolerance`.
    vary_at : sequence of float or str, optional
        The multipliers for `vary`, such as ``[0, "1/2", 2]``.
    tolerance : float, optional
        Back-calculate the standards of a calibration, and pass those within this percentage of their nominal value.
    sigma_x : str or float, optional
        The standard uncertainty of the input of a straight line whose objective has `sigma`, for York's regression.
    by : str or sequence of str, optional
        A column, several columns or an expression. Each group is fitted separately.
    shared_params : sequence of str, optional
        With one column in `by`, make one fit in which the groups share these parameters and no others.
    **options
        The options of every function that reads data, such as `missing`, `sheet`, `executor` and `lang`.

    Returns
    -------
    Fit or Fits
        `Fits` if `by` is given without `shared_params`.

    Examples
    --------
    >>> import steelyard as sy
    >>> data = {"x": [0, 1, 2], "y": [1, 2, 2]}
    >>> result = sy.fit(data, "y = a*x + b", exact=True)
    >>> result.status, result.exact.params
    ('optimal', {'a': Fraction(1, 2), 'b': Fraction(7, 6)})
    >>> sy.fit(data, "y = a*x + b", "absolute", subject_to="a >= 1", exact=True).exact.params
    {'a': Fraction(1, 1), 'b': Fraction(1, 1)}
    """
    objective = to_objective(objective)
    (objective,) = apply_series_arguments([objective], series, time if objective.is_scaled else None, train)
    bound_objective = BoundObjective(pivot_model_inputs(data, key, long, options), objective, options)
    by = None if by is None else add_group_column(bound_objective, by)
    shared = None
    if shared_params is not None:
        if by is None or by in bound_objective.table.derived_names:
            raise InputError(_("shared_params needs by= with one column of the data, which identifies the groups."))
        shared, by = SharedParameters(by, shared_params), None
    if by is not None:  # a missing value fails only its own group, so the search for categories skips it
        bound_objective.options = {**options, "missing": "drop"}
    specification = read_specification(
        bound_objective,
        model,
        subject_to=subject_to,
        start=start,
        params=params,
        exact=exact,
        stderr=stderr,
        cluster=cluster,
        time=time,
        level=level,
        derived=derived,
        folds=folds,
        seed=seed,
        shared=shared,
        sigma_x=sigma_x,
        reserved_columns=list_group_columns(bound_objective.table, by),
    )
    bound_objective.options = options
    if objective.aggregator.is_tail:
        check_tail_specification(specification)
    if (search, node_limit, time_limit) != ("local", None, None):
        limits = read_search_limits(search, node_limit, time_limit, is_single_fit=by is None and vary is None)
        specification = replace(specification, global_search=limits)
    if vary is not None or vary_at is not None:
        if by is not None or tolerance is not None:
            raise InputError(_("vary cannot be combined with by or tolerance. Leave one out."))
        return fit_with_weight_sensitivity(specification, vary, vary_at, fit_records)
    fit_subset: Callable[[FitSpecification, Dataset], Fit] = fit_records
    if tolerance is not None:
        fit_subset = add_read_back(specification, fit_records, tolerance)
    if by is None:
        return fit_subset(specification, specification.open_dataset())
    allow_batching = tolerance is None and search == "local" and specification.groups is None
    return fit_groups(specification, by, fit_subset, allow_batching=allow_batching)


def fit_records(specification: FitSpecification, dataset: Dataset) -> Fit:
    """Fit `specification` to its own records, or to any subset of them."""
    solve = solve_convex if is_convex(specification) else solve_curve
    if specification.bound_objective.objective.aggregator.is_tail:
        solve = solve_tail
    if (penalty := specification.bound_objective.objective.active_penalty) is not None:
        if penalty.needs_strength and not penalty.is_tuned:
            raise InputError(_("The penalty needs a strength, as in lasso(0.1) or lasso(cv). For many, use fit_path."))
        solve = solve_penalized
    if specification.model.absorbed:
        solve = solve_with_absorbed
    try:
        if specification.is_tuned:
            return fit_tuned(specification, dataset)
        solution = solve(specification, dataset)
        if solution.exact is None:
            check_total_range(specification, dataset, solution.total)
        return build_fit(specification, dataset, solution)
    except OverflowError as error:  # raised by conversions between floats and rationals
        raise InputError(
            _("The fit needs numbers beyond the range of floating point. Rescale the columns or the constraints.")
        ) from error

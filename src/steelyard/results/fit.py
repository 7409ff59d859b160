"""The result of `fit`."""

from dataclasses import field
from fractions import Fraction
from functools import reduce
from typing import Any, ClassVar, Literal, Unpack, cast

lazy import polars as pl

from steelyard.data.table import Array
from steelyard.options import DataOptions
from steelyard.results.absorbed import AbsorbedEffects
from steelyard.results.calibration import Calibration, DetectionLimits, Inversion, Standards
from steelyard.results.contribution import Contribution
from steelyard.results.fit_path import FitPath
from steelyard.results.record import Record
from steelyard.results.result import LedgerResult, public_api
from steelyard.square_root import ExactValue

FitStatus = Literal["optimal", "local", "not_attained", "infeasible", "unproved"]
CovarianceMethod = Literal["classical", "robust", "clustered", "hac", "two_way"]


def is_answer(status: str, params: object) -> bool:
    """Where only absorbed effects diverge, the parameters have a proved limit."""
    return status in ("optimal", "local") or (status == "not_attained" and params is not None)


class ModelDescription(Record):
    """The parsed model, with everything that `predict` needs except the parameters' values."""

    text: str
    parameters: list[str]
    columns: dict[str, str]  # each name as typed, and the column that it matched
    link: str | None
    linear: bool
    formula: bool
    classes: list[str]
    positive: str | None
    levels: dict[str, list[str]]
    date_levels: dict[str, list[str]] = field(default_factory=dict)  # by date part, such as weekday(d)
    knots: dict[str, list[float]] = field(default_factory=dict)  # by spline
    outcome_unit: str | None
    outcome: Any  # encoded trees: see expressions/serialization.py
    predictors: list[Any]
    blocks: dict[str, list[int]] = field(
        default_factory=dict
    )  # the range of `parameters` that each of these stands for
    open_categories: list[str] = field(default_factory=list)  # penalised ones, whose unseen levels have no effect
    absorbed: list[str] = field(default_factory=list)  # the categories after the bar of a formula
    group_columns: dict[str, str | None] = field(default_factory=dict)  # by parameter as written; None if it is shared
    sigma_x: str | None = None
    variance_inflation: Any = None  # with `sigma_x`, the encoded tree of a residual's variance over that of `sigma`


class ConstraintResult(Record):
    """A constraint at the optimum."""

    text: str
    active: bool | None
    price: float | None  # the shadow price: the decrease in `value` per unit of relaxation


class PreciseCertificate(Record):
    """The certificate's vectors with all their digits, for a fit that was proved in higher precision."""

    point: list[Fraction] | None = None
    tilt: list[Fraction] | None = None
    witness: list[Fraction] | None = None
    direction: list[Fraction] | None = None
    multipliers: list[Fraction] | None = None  # only where the optimality conditions hold exactly
    origin: list[Fraction] | None = None  # of the residuals in the last refinement


class CenteredForm(Record):
    """The same predictor, expanded about an origin near the data."""

    origin: dict[str, float]
    params: dict[str, float]  # by term, such as "(t - 1700000000)^2"


class Reweighting(Record):
    """The dual solution under `cvar` or `worst_group`. The rest of the certificate is for the reweighted records."""

    threshold: float | None  # cvar: a record with a larger loss has the fraction 1, unless it is in `fractions`
    fractions: dict[str, float]  # of the largest possible weight, by the hash of a record or of a group's labels
    params: list[Fraction]  # the optimum of the reweighted records
    total: float
    lower_bound: float


class Certificate(Record):
    """What the proof needs in addition to the parameters. Each family and status uses some of the fields."""

    multipliers: list[float] = field(default_factory=list)  # Lagrange multipliers, one per constraint row
    tilt: list[float] | None = None  # piecewise linear: the perturbation that gives each zero residual a sign
    tie: float | None = None  # piecewise linear: the largest residual that counts as zero
    directions: list[list[float]] | None = None  # not_attained: recession directions
    point: list[float] | None = None  # the perturbed vertex, or the optimum of the records that no direction changes
    path: list[list[float]] | None = None  # not_attained and non-convex: points along which the value decreases
    witness: list[float] | None = None  # smooth: the optimum with all right-hand sides 0, which proves attainment
    witness_multipliers: list[float] | None = None
    farkas: list[Fraction] | None = None  # infeasible: multipliers that combine the constraint rows into 0 ≤ −1
    precise: PreciseCertificate | None = None
    partition: str | None = None  # a global search: its tree of bisections
    reweighting: Reweighting | None = None


class CertifiedRegion(Record):
    """The box of nonlinear parameters inside which a global search proved the lower bound."""

    bounds: dict[str, list[float]]


class LocalOptimum(Record):
    """A local optimum that a multistart search found."""

    params: dict[str, float]
    value: float


class ExactFit(Record):
    """The optimum and its certificate in rational arithmetic."""

    params: dict[str, Fraction]
    value: ExactValue
    multipliers: list[Fraction]
    square: str | None = None  # with one free parameter, the sum of squares as a completed square
    corner: list[Fraction] | None = None  # piecewise linear: the optimal vertex, which `tilt` perturbs
    tilt: list[Fraction] | None = None


class Uncertainty(Record):
    """The covariance of the parameters, or a note on why it is unavailable."""

    method: CovarianceMethod | None  # None where no method is valid
    note: str | None = None
    dof: float | None = None  # None where the normal distribution is used
    residual_sd: float | None = None  # of an observation of weight 1, if the weights determine its variance
    factor: list[list[float]] | None = None  # F, one row per parameter; the covariance is F·Fᵀ
    invalid: list[str] = field(default_factory=list)  # parameters whose standard error is undefined
    precise_factor: dict[str, list[Fraction]] | None = None  # the rows of F whose terms cancel in a prediction
    # If set, F is compressed: after this many columns, each group has its own copy of the remaining ones.
    shared_column_count: int | None = None
    noise: list[float] | None = None  # the coefficients of inference.noise.NoiseScale, with one slope per parameter
    precise_noise: dict[str, list[Fraction]] | None = None  # the slopes of `noise` whose terms cancel
    min_residual_sd: float | None = None  # the pooled one, where the evidence for `noise` is inconclusive
    param_limits: list[list[float]] | None = None  # each parameter's lower and upper limit, from a score test
    # The rest may be lazy, so their defaults must not be class attributes.
    param_dof: list[float] | None = field(default_factory=lambda: None)  # by parameter; these replace `dof`
    factor_dof: list[float] | None = field(default_factory=lambda: None)  # by column of F
    interval_method: str | None = field(default_factory=lambda: "wald")  # how `intervals` were computed
    adjusted: Uncertainty | None = field(default_factory=lambda: None)  # what intervals follow instead, if anything
    limit_points: list[list[float]] | None = field(default_factory=lambda: None)  # they span a score test's region


class DerivedQuantity(Record):
    """A function of the parameters, with its confidence interval. A value that is undefined is None."""

    expression: str
    unit: str | None
    estimate: float | None
    stderr: float | None
    lower: float | None
    upper: float | None


class ChiSquare(Record):
    """The test of the residuals against known standard uncertainties."""

    statistic: float
    dof: int
    p_value: float | None  # None with no degrees of freedom


class ReweightedOptimum(Record):
    """The optimum with one group's weights multiplied by `t`."""

    t: float
    status: FitStatus
    params: dict[str, float] | None
    value: float | None
    unique: bool | None
    exact: ExactFit | None


class FitWeightSensitivity(Record):
    """The optimum as a function of the multiplier t of one group's weights."""

    group: str  # the condition, or the category
    n: int
    optima: list[ReweightedOptimum]
    formulas: dict[str, str] | None  # each parameter in terms of t, for exact least squares
    value_formula: str | None


class Fit(LedgerResult):
    """The parameters that minimise an objective, with a certificate of what is proved about them.

    Attributes
    ----------
    status : {"optimal", "local", "not_attained", "infeasible", "unproved"}
        What is proved. `scope` states it in a sentence.
    model : record
        The parsed model: its `text`, `parameters`, `columns`, `link`, `classes` and category `levels`.
    params : dict of str to float, or None
        The estimates. None if no point was found, or if they diverge.
    precise_params : dict of str to Fraction, or None
        The estimates with all their digits, if rounding them to floats would change the predictions or violate a
        constraint. `predict` and `verify` use them.
    centered : record or None
        If the estimates cancel in their leading digits, the same predictor expanded about an `origin` near the data,
        with its coefficients in `params`.
    absorbed : record or None
        With categories after a bar, their `rank` (degrees of freedom), `component_count` and `separated_count`.
    param_units : dict of str to str
        The unit of each parameter, where known.
    value, lower_bound, gap : float or None
        The objective at `params`, a proved lower bound on its minimum, and their difference.
    loss_value, penalty_value : float or None
        The two parts of `value`.
    strength, path : float and FitPath, or None
        With a penalty such as ``lasso(cv)``, the chosen strength, and the fits and held-out losses at all strengths.
    certificate : record
        The vectors that `verify` needs in addition to `params`.
    unique : bool or None
        Whether the optimum is unique. None if that is unknown.
    ranges : dict of str to list of float, or None
        If the optimum is not unique, `[low, high]` of each parameter over all optima.
    estimability_tolerances : list of float, or None
        For each direction in `undetermined`, the relative change along it above which a new row is refused. None
        for the default.
    undetermined : list of list of float
        Directions of the parameters that change no prediction.
    dependent, runaway, conflict : list of str
        The parameters whose columns are linearly dependent, the parameters or absorbed levels that diverge if the
        optimum is not attained, and the constraints that are jointly infeasible.
    constraints : list of record
        Each constraint's `text`, whether it is `active`, and its shadow `price`.
    stderr, intervals : dict or None
        Each parameter's standard error, and its confidence interval as `[low, high]`. None where undefined.
    derived : dict of str to record
        For each quantity in `derived=`: its `expression`, `unit`, `estimate`, `stderr`, `lower` and `upper`.
    level : float
        The confidence level of `intervals`.
    cluster, time : str or None
        The columns of the clusters and of the time order that the standard errors allow for.
    uncertainty : record
        The standard errors' `method` and `dof`, the `residual_sd`, and the `factor` F of the covariance F·Fᵀ. Its
        `interval_method` gave the intervals.
    chi_square : record or None
        With `sigma` in the objective, the goodness-of-fit test: its `statistic`, `dof` and `p_value`.
    exact : record or None
        With `exact=True`, the `params` and `value` as fractions.
    largest : list of record
        The three records with the largest weighted losses.
    vary, varied : str and list of record, or None
        With `vary=`, that argument and the optimum as a function of each group's weight.
    notes : list of str
        Remarks on the search and the result.
    calibration : record or None
        If the model reads one numeric column: that `column`, its range, and the `lack_of_fit` test.
    standards : Standards or None
        With `tolerance=`, the result of `read_back`.
    optima : list of record
        The distinct local optima that a search found, best first.
    certified_region : record or None
        After a global search with an unbounded parameter, the `bounds` inside which nothing beats `lower_bound`.

    Examples
    --------
    >>> import steelyard as sy
    >>> fit = sy.fit({"x": [0, 1, 2], "y": [1, 2, 2]}, "y ~ x")
    >>> fit.status, round(fit.params["x"], 6), round(fit.stderr["x"], 3)
    ('optimal', 0.5, 0.289)
    """

    kind = "fit"
    _operations: ClassVar = {
        "describe": "steelyard.reporting.fit.text:describe_fit",
        "figures": "steelyard.reporting.fit.figures:build_fit_figures",
        "is_consistent": "steelyard.results.fit_consistency:is_consistent",
        "attach_data": "steelyard.models.prediction:attach_fit_data",
        "as_prediction": "steelyard.models.prediction:build_fit_prediction",
        "scorer": "steelyard.models.prediction:build_fit_scorer",
        "effects": "steelyard.models.absorbed_prediction:build_effects_table",
        "predict": "steelyard.models.prediction:predict_array",
        "prediction_frames": "steelyard.inference.prediction_intervals:iter_prediction_frames",
        "invert": "steelyard.calibration.inversion:invert_readings",
        "read_back": "steelyard.calibration.standards:read_back",
        "limits": "steelyard.calibration.standards:compute_detection_limits",
    }

    status: FitStatus
    model: ModelDescription
    params: dict[str, float] | None
    precise_params: dict[str, Fraction] | None = None
    centered: CenteredForm | None = None
    absorbed: AbsorbedEffects | None = field(default_factory=lambda: None)  # lazy, so not a class attribute
    param_units: dict[str, str]
    value: float | None
    lower_bound: float | None
    gap: float | None
    loss_value: float | None = None
    penalty_value: float | None = None
    strength: float | None = None
    path: FitPath | None = None
    certificate: Certificate
    unique: bool | None
    ranges: dict[str, list[float]] | None
    undetermined: list[list[float]]
    estimability_tolerances: list[float] | None = None
    dependent: list[str]
    runaway: list[str]
    conflict: list[str]
    constraints: list[ConstraintResult]
    stderr: dict[str, float | None] | None
    intervals: dict[str, list[float] | None] | None
    derived: dict[str, DerivedQuantity] = field(default_factory=dict)
    level: float
    cluster: str | None
    time: str | None = None
    uncertainty: Uncertainty
    chi_square: ChiSquare | None = None
    exact: ExactFit | None
    largest: list[Contribution]
    vary: str | None = None
    varied: list[FitWeightSensitivity] | None = None
    notes: list[str]
    calibration: Calibration | None
    standards: Standards | None = None
    optima: list[LocalOptimum] = field(default_factory=list)
    certified_region: CertifiedRegion | None = None

    @property
    def answered(self) -> bool:
        return is_answer(self.status, self.params)

    @property
    def _score(self) -> float | None:
        """The value without any penalty, which is comparable with a score."""
        return self.value if self.loss_value is None else self.loss_value

    @property
    def checks_passed(self) -> bool | None:
        return None if self.standards is None else self.standards.passed

    @property
    def effects(self) -> pl.DataFrame | None:
        """The `category`, `level`, `effect` and connected `component` of each absorbed level, or None."""
        return cast("pl.DataFrame | None", self._dispatch("effects"))

    def _is_consistent(self) -> bool:
        return cast("bool", self._dispatch("is_consistent"))

    @public_api
    def predict(self, data: Any, **options: Unpack[DataOptions]) -> Array:
        """Predict the outcome for each row of a table.

        Parameters
        ----------
        data : table, str or path-like
            A table with the columns that the model reads. The outcome is not needed.
        **options
            The options of every function that reads data, such as `missing`, `sheet`, `executor` and `lang`.

        Returns
        -------
        numpy.ndarray
            The predictions, on the scale of the outcome's column. With more than two classes, one column of
            probabilities for each class.

        Examples
        --------
        >>> import steelyard as sy
        >>> fit = sy.fit({"x": [1, 2, 3, 4], "y": [2.1, 3.9, 5.9, 8.1]}, "y ~ x")
        >>> fit.predict({"x": [5, 6]}).round(6).tolist()
        [10.0, 12.0]
        """
        return cast("Array", self._dispatch("predict", data, options))

    @public_api
    def predict_intervals(
        self, data: Any, *, level: float | None = None, weight: Any = None, **options: Unpack[DataOptions]
    ) -> pl.DataFrame:
        """Predict the outcome, with intervals for its mean and for a new observation.

        Parameters
        ----------
        data : table, str or path-like
            A table with the columns that the model reads. The outcome is not needed.
        level : float, optional
            The confidence level. The default is the fit's.
        weight : float, str or array, optional
            The precision weight of a new observation. The default is the fit's weight expression, or 1.
        **options
            The options of every function that reads data, such as `missing`, `sheet`, `executor` and `lang`.

        Returns
        -------
        polars.DataFrame
            The input columns and `predicted`; `lower` and `upper` for the mean, if the fit has standard errors; and
            `new_lower` and `new_upper` for a new observation, if its variance is known.

        Examples
        --------
        >>> import steelyard as sy
        >>> fit = sy.fit({"x": [1, 2, 3, 4], "y": [2.1, 3.9, 5.9, 8.1]}, "y ~ x")
        >>> fit.predict_intervals({"x": [5]}).columns
        ['row', 'x', 'predicted', 'lower', 'upper', 'new_lower', 'new_upper']
        """
        frames = self._dispatch("prediction_frames", data, options, level, weight)
        # Unlike `concat`, `vstack` needs no thread pool, so reports can draw their bands in a forked process.
        return cast("pl.DataFrame", reduce(pl.DataFrame.vstack, frames))

    @public_api
    def invert(self, readings: Any, weight: Any = None, level: float = 0.95, *, dilution: float | str = 1) -> Inversion:
        """Estimate the input of one sample from its readings, by inverting the calibration curve.

        Parameters
        ----------
        readings : float or array-like
            One or more replicate readings of the sample.
        weight : float or str, optional
            The precision weight of one reading.
        level : float, default 0.95
            The confidence level.
        dilution : float, default 1
            The dilution factor, which multiplies the estimate and its interval.

        Returns
        -------
        Inversion

        Examples
        --------
        >>> import steelyard as sy
        >>> fit = sy.fit({"x": [1, 2, 3, 4], "y": [2.1, 3.9, 5.9, 8.1]}, "y ~ x")
        >>> round(fit.invert([4.9, 5.1], dilution=10).estimate, 6)
        25.0
        """
        return cast("Inversion", self._dispatch("invert", readings, weight, level, dilution))

    @public_api
    def read_back(self, tolerance: float | None = None) -> Standards:
        """Back-calculate each calibration standard from its reading, and compute its recovery.

        Parameters
        ----------
        tolerance : float, optional
            The largest deviation of a recovery from 100 that passes, in percent.

        Returns
        -------
        Standards

        Examples
        --------
        >>> import steelyard as sy
        >>> fit = sy.fit({"x": [1, 2, 3, 4], "y": [2.1, 3.9, 5.9, 8.1]}, "y ~ x")
        >>> fit.read_back(tolerance=10).passed
        True
        """
        return cast("Standards", self._dispatch("read_back", tolerance))

    @public_api
    def limits(
        self, alpha: float = 0.01, beta: float | None = None, *, replicates: int = 1, weight: Any = None
    ) -> DetectionLimits:
        """Compute the decision, detection and quantification limits of a calibration.

        Parameters
        ----------
        alpha : float, default 0.01
            The probability of a false positive.
        beta : float, optional
            The probability of a false negative. The default is `alpha`.
        replicates : int, default 1
            The number of readings that are averaged for a sample.
        weight : float or str, optional
            The precision weight of one reading.

        Returns
        -------
        DetectionLimits

        Examples
        --------
        >>> import steelyard as sy
        >>> fit = sy.fit({"x": [1, 2, 3, 4], "y": [2.1, 3.9, 5.9, 8.1]}, "y ~ x")
        >>> limits = fit.limits(alpha=0.05)
        >>> 0 < limits.decision_limit < limits.detection_limit
        True
        """
        return cast("DetectionLimits", self._dispatch("limits", alpha, beta, replicates, weight))

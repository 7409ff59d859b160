"""The `simulate` function: Monte Carlo samples from a finite population whose expected loss is known exactly."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Unpack

import numpy as np

from steelyard.data.table import Array, Block, ColumnRequest
from steelyard.errors import InputError
from steelyard.execution.dataset import build_request
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.models.absorbed_terms import restore_categories
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.objective import Objective, to_objective
from steelyard.options import ConfidenceLevel, Data, DataOptions, Option, Predicted, Seed
from steelyard.results.result import public_api
from steelyard.results.risk import RunningMean, SamplingDistribution, Simulation, TrainingOptimism
from steelyard.results.score import describe_infinite_loss
from steelyard.results.statement import build_common_fields
from steelyard.risk_estimation.intervals import compute_chebyshev_half_width
from steelyard.scoring.candidates import list_candidate_paths
from steelyard.scoring.prediction import is_model
from steelyard.scoring.score import score
from steelyard.scoring.scorer import Scorer
from steelyard.square_root import ExactValue
from steelyard.validation import check_level, validate_integer, validate_positive, validate_seed
lazy from steelyard.risk_estimation.refitting import fit_subset, parse_specification

MAX_POPULATION_SIZE = 10_000
MAX_SAMPLE_SIZE = 10**9
MAX_SIZE_COUNT = 30
MAX_REPEATS = 10**6
MAX_FITS = 10_000
MAX_DRAWS = 10**9  # rows × repeats × sizes
_DEFAULT_SIZES = (5, 20, 100, 1000, 10_000)
_MAX_BATCH_CELLS = 1 << 20
_PATH_POINT_COUNT = 120
_ROW_INDEX_COLUMN = "(position)"


@public_api
def simulate(
    data: Data,
    actual: Any,
    predicted: Predicted,
    objective: Objective | str | None = None,
    *,
    probability: Annotated[Any, Option(_("The chance of each row (default: all alike)."), "EXPR")] = None,
    model: Annotated[
        str | None, Option(_("A model to fit to each sample, to see how it flatters itself."), "MODEL")
    ] = None,
    sizes: Annotated[Iterable[int], Option(_("The sizes of the samples."), "N,N,…", "integers")] = _DEFAULT_SIZES,
    tolerance: Annotated[float | None, Option(_("Chebyshev's ε (default: about half a standard deviation)."))] = None,
    level: ConfidenceLevel = 0.95,
    repeats: Annotated[int, Option(_("The samples of each size (default: 2000)."), "N")] = 2000,
    fits: Annotated[int, Option(_("The samples of each size that are fitted (default: 100)."), "N")] = 100,
    seed: Seed = 0,
    **options: Unpack[DataOptions],
) -> Simulation:
    """Draw samples from a known population, and compare their mean losses with its exact expected loss.

    Parameters
    ----------
    data : table or path
        The population, with one case in each row.
    actual : str or array
        The outcome.
    predicted : str, array or Fit
        The prediction. A model, such as "y ~ x", stands for its best fit to the population.
    objective : Objective or str, optional
        An unweighted mean loss, or the name of a loss. The default is squared error.
    probability : str or array, optional
        The probability of each row, summing to 1. The default is uniform.
    model : str, optional
        A model to fit to samples of each size, to compare its training loss with its expected loss. The default is
        `predicted`, if that is a model.
    sizes : iterable of int, default (5, 20, 100, 1000, 10000)
        The sample sizes.
    tolerance : float, optional
        The ε of Chebyshev's inequality. The default is about half the standard deviation of the loss.
    level : float, default 0.95
        The coverage of the central interval of the sample means, and of Chebyshev's interval.
    repeats : int, default 2000
        The number of samples of each size.
    fits : int, default 100
        The number of samples of each size that `model` is fitted to.
    seed : int, default 0
        The seed of all the samples.
    **options
        How the data is read and processed, such as `missing`, `sheet` and `executor`; and `lang`.

    Returns
    -------
    Simulation
        The exact expected loss and variance, and the distribution of the sample mean at each size.

    Examples
    --------
    >>> import steelyard as sy
    >>> population = {"x": [0, 1, 2], "y": [1, 2, 2], "p": [0.25, 0.5, 0.25]}
    >>> result = sy.simulate(population, "y", "x/2 + 1", probability="p", sizes=[10, 100])
    >>> result.exact, result.variance
    (Fraction(1, 8), 0.015625)
    """
    check_level(level)
    objective = to_objective(objective)
    _check_objective(objective)
    sizes = _validate_sizes(sizes)
    repeats = validate_integer("repeats", repeats, 2, MAX_REPEATS)
    fits = validate_integer("fits", fits, 1, MAX_FITS)
    seed = validate_seed(seed)
    bound_objective = BoundObjective(data, objective.replace(weights=probability), options)
    table = bound_objective.table
    _check_workload(table.row_count, repeats * len(sizes))

    if is_model(predicted, table):
        model = model or predicted
        predicted = _fit_model(predicted, bound_objective)
    best_fit = None if model is None else _fit_model(model, bound_objective)
    restore_categories(bound_objective, () if best_fit is None else best_fit.model.absorbed)
    model_columns = ColumnRequest() if best_fit is None else best_fit.data._build_request(bound_objective.table)
    row_index = bound_objective.attach_column(_ROW_INDEX_COLUMN, np.arange(table.row_count, dtype=np.float64))
    scorer = Scorer(bound_objective, actual, {"predicted": predicted}, model_columns | ColumnRequest((row_index.name,)))
    population = _read_population(scorer, has_probabilities=probability is not None)
    distribution = population.compute_loss_distribution()
    if tolerance is None:
        tolerance = float(f"{math.sqrt(distribution.variance) / 2:.1g}") or 1.0  # 1 for a constant loss
    tolerance = validate_positive("tolerance", tolerance)

    sample_rng, path_rng, fit_rng = np.random.default_rng(seed).spawn(3)
    return Simulation(
        **build_common_fields(scorer.records, bound_objective.objective),
        unit=scorer.unit,
        scope=_(
            "The risk is exact, because the whole population is known. The samples are seeded draws from it. With "
            "real data only one sample is seen, and the risk is not."
        ),
        risk=distribution.mean,
        exact=_compute_exact_risk(actual, predicted, bound_objective),
        variance=distribution.variance,
        tolerance=tolerance,
        level=level,
        repeats=repeats,
        seed=seed,
        sizes=[distribution.sample_means(n, repeats, tolerance, level, sample_rng) for n in sizes],
        path=distribution.sample_running_mean(sizes[-1], level, path_rng),
        model=model,
        best_risk=None if best_fit is None else float(population.compute_losses(best_fit) @ population.probabilities),
        fitted=None if model is None else [population.measure_optimism(model, n, fits, fit_rng) for n in sizes],
    )._attach_source(None, (*table.paths, *list_candidate_paths(predicted)))


def _check_objective(objective: Objective) -> None:
    aggregator = objective.aggregator
    if (
        objective.weights is not None
        or not aggregator.divides_by_weight
        or aggregator.takes_root
        or aggregator.is_ratio
    ):
        raise InputError(
            _("simulate needs an unweighted mean loss. Omit weights and aggregate, and use probability= instead.")
        )


def _validate_sizes(sizes: Iterable[int] | int) -> list[int]:
    if not isinstance(sizes, Iterable):
        sizes = [sizes]
    distinct_sizes = sorted({validate_integer("sizes", n, 1, MAX_SAMPLE_SIZE) for n in sizes})
    validate_integer("len(sizes)", len(distinct_sizes), 1, MAX_SIZE_COUNT)
    return distinct_sizes


def _check_workload(row_count: int, sample_count: int) -> None:
    if row_count > MAX_POPULATION_SIZE or row_count * sample_count > MAX_DRAWS:
        raise InputError(
            _(
                "A population may have up to {rows} rows, and rows × repeats × sizes may be up to {draws}. Use fewer.",
                rows=f"{MAX_POPULATION_SIZE:,}",
                draws=f"{MAX_DRAWS:,}",
            )
        )


def _fit_model(model: str, bound_objective: BoundObjective, reserved_columns: Sequence[str] = ()) -> Any:
    return fit_subset(parse_specification(model, bound_objective, reserved_columns), ColumnRequest())


def _compute_exact_risk(actual: Any, predicted: Any, bound_objective: BoundObjective) -> ExactValue | None:
    if getattr(predicted, "exact", True) is None:  # a floating-point fit
        return None
    table, objective = bound_objective.table, bound_objective.objective
    try:
        exact = score(table, actual, predicted, objective, exact=True, **bound_objective.options).exact
    except InputError:  # the loss is irrational, or the value has too many digits
        return None
    return None if exact is None else exact.value


class _LossDistribution(FrozenDataclass):
    """The discrete distribution of one record's loss."""

    losses: Array
    probabilities: Array
    mean: float
    variance: float

    def compute_half_width(self, n: int, level: float) -> float:
        return float(compute_chebyshev_half_width(math.sqrt(self.variance), n, 1 - level))

    def sample_means(
        self, n: int, repeats: int, tolerance: float, level: float, rng: np.random.Generator
    ) -> SamplingDistribution:
        batch_size = max(1, _MAX_BATCH_CELLS // len(self.losses))
        batch_errors = []
        for start in range(0, repeats, batch_size):
            counts = rng.multinomial(n, self.probabilities, min(batch_size, repeats - start))
            batch_errors.append(counts @ (self.losses - self.mean) / n)
        errors = np.concatenate(batch_errors)
        lower, upper = self.mean + np.quantile(errors, [(1 - level) / 2, (1 + level) / 2])
        return SamplingDistribution(
            n=n,
            mean=self.mean + float(errors.mean()),
            variance=float(errors.var(ddof=1)),
            expected_variance=self.variance / n,
            lower=max(float(lower), float(self.losses.min())),
            upper=float(upper),
            reach=self.compute_half_width(n, level),
            missed=float(np.mean(np.abs(errors) >= tolerance * (1 - 1e-12))),
            bound=min(1.0, self.variance / n / tolerance / tolerance),
        )

    def sample_running_mean(self, max_size: int, level: float, rng: np.random.Generator) -> list[RunningMean]:
        sizes = np.unique(np.rint(np.geomspace(1, max_size, _PATH_POINT_COUNT)).astype(np.int64))
        totals = np.cumsum(rng.multinomial(np.diff(sizes, prepend=0), self.probabilities) @ self.losses)
        return [
            RunningMean(n=n, average=total / n, reach=self.compute_half_width(n, level))
            for n, total in zip(sizes.tolist(), totals.tolist(), strict=True)
        ]


class _Population(FrozenDataclass):
    scorer: Scorer
    row_indices: Array  # of the rows with positive probability
    probabilities: Array

    def compute_losses(self, predicted: Any) -> Array:
        pair = Scorer(self.scorer.bound_objective, self.scorer.actual, {"predicted": predicted}).pairs[0]
        return np.concatenate(list(self.scorer.records.map_blocks(pair.compute_losses)))

    def compute_loss_distribution(self) -> _LossDistribution:
        losses = self.compute_losses(self.scorer.pairs[0].prediction)
        if np.isinf(losses).any():
            row_numbers = np.concatenate(list(self.scorer.records.map_blocks(Block.get_row_numbers)))
            raise InputError(
                describe_infinite_loss(
                    int(row_numbers[np.isinf(losses).argmax()]), self.scorer.bound_objective.objective.loss
                )
            )
        mean = float(np.clip(math.fsum(self.probabilities * losses), losses.min(), losses.max()))
        variance = math.fsum(self.probabilities * (losses - mean) ** 2)
        return _LossDistribution(losses, self.probabilities, mean, variance)

    def measure_optimism(self, model: str, n: int, fit_count: int, rng: np.random.Generator) -> TrainingOptimism:
        """Fit `model` to samples of size `n`, and average its training loss and its expected loss."""
        bound_objective = self.scorer.bound_objective
        table, probability_columns = bound_objective.table, build_request(bound_objective.weights).numbers
        outcomes = []
        for counts in rng.multinomial(n, self.probabilities, fit_count):
            weights = np.bincount(self.row_indices, counts, table.row_count)
            objective = bound_objective.objective.replace(weights=weights, weight_kind="frequency")
            try:
                fit = _fit_model(model, BoundObjective(table, objective, bound_objective.options), probability_columns)
                losses = self.compute_losses(fit)
            except InputError:  # the sample does not identify the prediction for every row
                continue
            is_drawn = counts > 0
            outcomes.append((losses[is_drawn] @ counts[is_drawn] / n, losses @ self.probabilities))
        training_loss, risk = np.mean(outcomes, axis=0).tolist() if outcomes else (None, None)
        return TrainingOptimism(n=n, training=training_loss, risk=risk, fits=len(outcomes))


def _read_population(scorer: Scorer, has_probabilities: bool) -> _Population:
    def read_block(block: Block) -> Array:
        weights = block.get_weights()
        return np.array([block.numbers[_ROW_INDEX_COLUMN], weights])

    row_indices, weights = np.hstack(list(scorer.records.map_blocks(read_block)))
    if has_probabilities and abs(weights.sum() - 1) > 1e-4:
        raise InputError(
            _(
                "The probabilities sum to {total}, not 1. Correct them, or divide them by their sum, as in p/{total}.",
                total=f"{weights.sum():.10g}",
            )
        )
    return _Population(scorer, row_indices.astype(np.intp), weights / weights.sum())

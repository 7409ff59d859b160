"""Pairwise testing: every pair of settings runs through each command, then text, HTML, JSON, `load` and `verify`."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.special import expit, xlogy

import steelyard as sy

# Loss name -> (outcome column, reference implementation in the actual value y and the prediction p).
LOSSES = {
    "squared": ("y", lambda y, p: (y - p) ** 2),
    "absolute": ("y", lambda y, p: abs(y - p)),
    "quantile(0.8)": ("y", lambda y, p: np.maximum(0.8 * (y - p), -0.2 * (y - p))),
    "expectile(0.3)": ("y", lambda y, p: np.where(y >= p, 0.3, 0.7) * (y - p) ** 2),
    "huber(0.5)": ("y", lambda y, p: np.where(abs(y - p) <= 0.5, (y - p) ** 2 / 2, (abs(y - p) - 0.25) / 2)),
    "absolute_percentage": ("y", lambda y, p: abs(1 - p / y)),
    "poisson": ("count", lambda y, p: 2 * (xlogy(y, y / p) - y + p)),
    "gamma": ("y", lambda y, p: 2 * (y / p - np.log(y / p) - 1)),
    "log": ("event", lambda y, p: -np.log2(np.where(y, p, 1 - p))),
    'log(positive="yes")': ("label", lambda y, p: -np.log2(np.where(y, p, 1 - p))),
    "brier": ("event", lambda y, p: (y - p) ** 2),
    "zero_one(threshold=0.5)": ("event", lambda y, p: 1.0 * (y != (p > 0.5))),
    "cost(fp=1, fn=5, threshold=0.3)": ("event", lambda y, p: np.where(y, 5 * (p <= 0.3), p > 0.3)),
    "(actual - predicted)**4": ("y", lambda y, p: (y - p) ** 4),
}
FACTORS = {
    "command": ["fit", "fit_by_group", "fit_each", "score", "compare", "risk"],
    "loss": list(LOSSES),
    "aggregate": ["mean", "sum", "mean_per_record", "root_mean", "max"],
    "weights": [None, "unspecified", "array", "precision", "frequency", "preference", "sampling"],
    # With units, a slope is comparable with the intercept only when multiplied by a value of its column.
    "constraint": [None, "x <= 0.1", "x == 1/5", "0 <= 1*x <= Intercept + 9"],
    "units": [False, True],
    "exact": [False, True],
    "table_format": ["dict", "pandas", "polars", "arrow", "csv", "parquet", "jsonl"],
    "executor": [False, True],
    "html": [False, False, False, True],  # Sampled less often, because rendering dominates the run time.
}
SCORING_ONLY_LOSSES = ("brier", "zero_one", "cost")
LOSSES_WITH_LINK = ("log", "poisson", "gamma")
INVERSE_LINKS = {"log": np.exp, "logit": expit, None: np.asarray}
TABLE_CONSTRUCTORS = {"dict": dict, "pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}
TABLE_WRITERS = {
    "csv": pl.DataFrame.write_csv,
    "parquet": pl.DataFrame.write_parquet,
    "jsonl": pl.DataFrame.write_ndjson,
}
ALL_ROWS = slice(None)


def expects_local_optimum(case):
    is_custom_loss = case.loss.startswith("(")
    return is_custom_loss or (case.aggregate == "max" and case.loss.startswith((*LOSSES_WITH_LINK, "huber")))


def get_expected_error(case):
    """Return a substring of the documented error for an unsupported combination, or None if it is supported."""
    is_fit = case.command.startswith("fit")
    if case.aggregate == "max" and case.weights == "frequency":
        return "frequency"
    if case.command == "risk":
        return "per record" if case.aggregate in ("sum", "max") else None
    if is_fit and case.loss.startswith(SCORING_ONLY_LOSSES):
        return "score but not fit"
    if not case.exact:
        return None
    if case.loss.startswith(LOSSES_WITH_LINK):
        return "exact"
    if is_fit and expects_local_optimum(case):
        return "exact"
    # A minimax fit of a quadratic loss takes the square roots of the weights.
    is_weighted = case.weights is not None or case.command == "fit_each"
    needs_square_roots = case.loss.startswith("expectile") or (case.loss == "squared" and is_weighted)
    if is_fit and case.aggregate == "max" and needs_square_roots:
        return "irrational"
    return None


def generate_pairwise_cases(seed):
    """Build a greedy covering array of the supported pairs of settings, plus one case per error and command."""
    rng = random.Random(seed)
    supported = []
    unsupported = {}
    for _ in range(4000):
        settings = {factor: rng.choice(levels) for factor, levels in FACTORS.items()}
        case = SimpleNamespace(**settings)
        if expected_error := get_expected_error(case):
            unsupported.setdefault((expected_error, case.command), case)
        else:
            supported.append((case, set(combinations(settings.items(), 2))))

    selected = list(unsupported.values())
    covered_pairs = set()
    for min_new_pairs in (40, 30, 20, 14, 9, 6, 4, 3, 2, 1):
        for case, pairs in supported:
            if len(pairs - covered_pairs) >= min_new_pairs:
                selected.append(case)
                covered_pairs |= pairs
    return selected


def make_columns(seed, row_count=48):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 2, row_count).round(2)
    event = rng.random(row_count) < 0.2 + 0.3 * x
    return {
        "x": x,
        "y": (2 + x + rng.uniform(-1, 1, row_count)).round(2),
        "count": rng.poisson(1 + x),
        "event": event,
        "label": np.where(event, "yes", "no").tolist(),
        "w": rng.integers(0, 4, row_count),
        "g": ["north", "south"] * (row_count // 2),
        "prediction_cm": (2.1 + x).round(2),
        "prediction_mm": (31 + rng.uniform(-3, 3, row_count)).round(1),
        "true_probability": (0.2 + 0.3 * x).round(3),
        "random_probability": rng.uniform(0.1, 0.9, row_count).round(2),
    }


def make_table(columns, table_format, output_directory):
    """Return `columns` as an in-memory table, or as the path of a file written in `output_directory`."""
    if table_format in TABLE_CONSTRUCTORS:
        return TABLE_CONSTRUCTORS[table_format](columns)
    path = output_directory / f"data.{table_format}"
    TABLE_WRITERS[table_format](pl.DataFrame(columns), path)
    return path


class CombinationChecker:
    """Runs one combination of settings. Each command has a `check_<command>` method."""

    def __init__(self, case, columns, output_directory, executor):
        self.case = case
        self.columns = columns
        self.output_directory = output_directory
        self.data = make_table(columns, case.table_format, output_directory)
        self.outcome, self.reference_loss = LOSSES[case.loss]
        self.model = f"{self.outcome} ~ x"
        self.weight_array = columns["w"] if case.weights == "array" else None
        self.objective = self.build_objective()
        self.predictions = self.select_predictions()
        self.executor_options = {"executor": executor} if case.executor else {}
        self.fit_options = {"subject_to": case.constraint or (), "exact": case.exact, **self.executor_options}

    def build_objective(self):
        match self.case.weights:
            case None:
                weight_options = {}
            case "array":
                weight_options = {"weights": self.weight_array}
            case "unspecified":
                weight_options = {"weights": "w"}
            case weight_kind:
                weight_options = {"weights": "w", "weight_kind": weight_kind}
        units = {"y": "cm", "x": "s", "prediction_cm": "cm", "prediction_mm": "mm"} if self.case.units else None
        return sy.Objective(self.case.loss, aggregate=self.case.aggregate, units=units, **weight_options)

    def select_predictions(self):
        """Map two candidate columns to their values in the unit of the outcome."""
        # Counts are dimensionless, so columns with a length unit cannot predict them.
        if self.outcome in ("event", "label") or (self.outcome == "count" and self.case.units):
            return {name: self.columns[name] for name in ("true_probability", "random_probability")}
        divisor = 10 if self.case.units else 1
        return {
            "prediction_cm": self.columns["prediction_cm"],
            "prediction_mm": self.columns["prediction_mm"] / divisor,
        }

    def compute_reference_value(self, predicted, rows=ALL_ROWS):
        actual = self.columns["event" if self.outcome == "label" else self.outcome][rows].astype(float)
        weights = self.columns["w"][rows] if self.case.weights else np.ones(len(actual))
        weighted_losses = weights * self.reference_loss(actual, predicted[rows])
        mean = weighted_losses.sum() / weights.sum()
        value_by_aggregate = {
            "mean": mean,
            "sum": weighted_losses.sum(),
            "mean_per_record": weighted_losses.mean(),
            "root_mean": mean**0.5,
            "max": weighted_losses.max(),
        }
        return value_by_aggregate[self.case.aggregate]

    def assert_value(self, value, predicted, rows=ALL_ROWS):
        assert value == pytest.approx(self.compute_reference_value(predicted, rows), rel=1e-8)

    def assert_optimal(self, fit, rows=ALL_ROWS):
        assert fit.status == ("local" if expects_local_optimum(self.case) else "optimal")
        self.assert_value(fit.value, fit.predict(self.columns), rows)
        if self.case.exact:
            assert float(fit.exact.value) == pytest.approx(fit.value)

        slope = fit.params["x"]
        if self.case.constraint == "x <= 0.1":
            assert slope <= 0.1 + 1e-12
        elif self.case.constraint == "x == 1/5":
            assert slope == pytest.approx(0.2)

        linear_predictor = fit.params["Intercept"] + slope * self.columns["x"]
        inverse_link = INVERSE_LINKS[fit.model.link]
        for intercept_step in (-1e-3, 1e-3):
            perturbed_value = self.compute_reference_value(inverse_link(linear_predictor + intercept_step), rows)
            assert perturbed_value >= fit.value * (1 - 1e-9)

    def assert_round_trip(self, result, *data):
        """Check that `result` renders and is unchanged by a round trip through strict JSON. Return the loaded copy."""
        if self.case.html:
            assert "<html" in result.to_html()
        path = self.output_directory / "result.json"
        result.save(path)
        assert json.loads(path.read_text(encoding="utf-8"), parse_constant=pytest.fail)["format"] == 1
        loaded = sy.load(path, *data, weights=self.weight_array)
        assert loaded.to_dict() == result.to_dict()
        assert loaded.to_text() == result.to_text()
        return loaded

    def compute_score(self, predicted, **options):
        return sy.score(self.data, self.outcome, predicted, self.objective, **options, **self.executor_options)

    def check_fit(self):
        fit = sy.fit(self.data, self.model, self.objective, **self.fit_options)
        self.assert_optimal(fit)
        loaded = self.assert_round_trip(fit, self.data)
        assert self.compute_score(loaded).value == pytest.approx(fit.value)
        assert sy.verify(loaded, self.data, weights=self.weight_array, **self.executor_options).ok
        assert loaded.ledger.equals(fit.ledger)

    def check_fit_by_group(self):
        fits = sy.fit(self.data, self.model, self.objective, by="g", **self.fit_options)
        for first_row, group in enumerate(["north", "south"]):
            self.assert_optimal(fits.fit_of(group), slice(first_row, None, 2))
        self.assert_round_trip(fits)

    def check_fit_each(self):
        objectives = [self.objective, self.objective.replace(weights="1 + x", weight_kind=None)]
        result = sy.fit_each(self.data, self.model, objectives, **self.fit_options)
        self.assert_optimal(result.fits[0])
        assert result.scores[0][0].rank == result.scores[1][1].rank == 1
        self.assert_value(result.scores[1][0].value, result.fits[1].predict(self.columns))
        self.assert_round_trip(result)

    def check_score(self):
        name, predicted = list(self.predictions.items())[1]
        score = self.compute_score(name, by="g", exact=self.case.exact)
        self.assert_value(score.value, predicted)
        if self.case.exact:
            self.assert_value(float(score.exact.value), predicted)
        self.assert_value(score.groups[1].value, predicted, slice(1, None, 2))
        assert self.assert_round_trip(score, self.data).ledger.equals(score.ledger)

    def check_compare(self):
        options = {"vary": 'g == "north"', "exact": self.case.exact, **self.executor_options}
        comparison = sy.compare(self.data, self.outcome, list(self.predictions), self.objective, **options)
        for candidate in comparison.ranking:
            self.assert_value(candidate.value, self.predictions[candidate.name])
            assert candidate.value == pytest.approx(self.compute_score(candidate.name).value)
        assert (comparison.flips is None) == (self.case.aggregate == "max")
        self.assert_round_trip(comparison, self.data)

    def check_risk(self):
        candidates = [*self.predictions, self.model]
        options = {"independent": True, "folds": 2, **self.executor_options}
        risk = sy.risk(self.data, self.outcome, candidates, self.objective, **options)
        for candidate in risk.candidates[:2]:
            self.assert_value(candidate.estimate, self.predictions[candidate.name])
        for candidate in risk.candidates:
            assert candidate.lower <= candidate.estimate <= candidate.upper
        self.assert_round_trip(risk)


def run_case(case, output_directory):
    with ThreadPoolExecutor(2) as executor:
        checker = CombinationChecker(case, make_columns(seed=0), output_directory, executor)
        getattr(checker, f"check_{case.command}")()


def format_case_id(case):
    return ", ".join(map(str, vars(case).values()))


@pytest.mark.parametrize("case", generate_pairwise_cases(seed=0), ids=format_case_id)
@pytest.mark.usefixtures("wide_charts_only")
def test_combination_succeeds_or_raises_documented_error(case, tmp_path):
    expected_error = get_expected_error(case)
    if expected_error is None:
        run_case(case, tmp_path)
    else:
        with pytest.raises(sy.InputError, match=expected_error):
            run_case(case, tmp_path)

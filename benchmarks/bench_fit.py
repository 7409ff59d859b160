"""Linear fits under each convex loss, against the fastest accurate peer for each."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import Benchmark
from workloads import (
    generate_classes,
    generate_counts,
    generate_forecast_blend,
    generate_heavy_tailed,
    generate_weighted_regression,
)


def setup_steelyard(generate_data, loss="squared", model="y ~ X", read_stderr=False, **options):
    import steelyard as sy

    data = generate_data()
    objective = sy.Objective(loss, "w", "precision") if "w" in data else sy.Objective(loss)

    def run_fit():
        fit = sy.fit(data, model, objective, **options)
        assert fit.status == "optimal"
        if read_stderr:
            assert fit.stderr["Intercept"]
        return fit.value

    return run_fit


def setup_polars_ds(generate_data, **options):
    import polars as pl
    import polars_ds as pds

    data = generate_data()
    names = [f"x{index}" for index in range(data["X"].shape[1])]
    other_columns = {name: column for name, column in data.items() if name != "X"}
    frame = pl.DataFrame(np.asfortranarray(data["X"]), schema=names).with_columns(**other_columns)

    def compute_value(coefficients):
        slopes, intercept = coefficients[: len(names)], coefficients[len(names) :].sum()
        return np.average((data["y"] - data["X"] @ slopes - intercept) ** 2, weights=data.get("w"))

    def run_fit():
        coefficients = np.array(frame.select(pds.lin_reg(*names, target="y", **options)).item())
        return partial(compute_value, coefficients)

    return run_fit


def setup_quantreg(generate_data, level):
    """Start an R process that holds the data, and fits once for each line on its standard input."""
    data = generate_data()
    row_count, column_count = data["X"].shape
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "data")
        np.vstack([np.ones(row_count), data["X"].T, data["y"]]).tofile(path)
        script = f"""suppressMessages(library(quantreg)); set.seed(1)
            m <- matrix(readBin("{path.as_posix()}", "double", {row_count * (column_count + 2)}), {row_count})
            x <- m[, 1:{column_count + 1}]; y <- m[, {column_count + 2}]; input <- file("stdin", "r"); cat("ready\\n")
            while (length(readLines(input, 1)))
                cat(sprintf("%.17g", suppressWarnings(rq.fit.pfn(x, y, {level}))$coefficients), "\\n")"""
        process = subprocess.Popen(["Rscript", "-e", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        process.stdout.readline()

    def compute_value(coefficients):
        residuals = data["y"] - coefficients[0] - data["X"] @ coefficients[1:]
        return np.mean(residuals * (level - (residuals < 0)))

    def run_fit():
        print(file=process.stdin, flush=True)
        return partial(compute_value, np.array(process.stdout.readline().split(), dtype=float))

    return run_fit


def setup_lbfgs_huber(generate_data, delta):
    from scipy.optimize import minimize

    data = generate_data()

    def run_fit():
        x = (data["X"] - data["X"].mean(axis=0)) / data["X"].std(axis=0)
        y = data["y"]

        def compute_value_and_gradient(coefficients):
            residuals = y - coefficients[0] - x @ coefficients[1:]
            scores = np.clip(residuals, -delta, delta)
            return scores @ (residuals - scores / 2) / len(y), -np.append(scores.sum(), scores @ x) / len(y)

        start = np.zeros(x.shape[1] + 1)
        return minimize(compute_value_and_gradient, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-11}).fun

    return run_fit


def setup_sklearn_logistic(generate_data):
    from sklearn import linear_model, metrics

    data = generate_data()
    x, y = data["X"], data["y"]

    def run_fit():
        model = linear_model.LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-6).fit(x, y)
        return lambda: metrics.log_loss(y, model.predict_proba(x)) / np.log(2)

    return run_fit


def setup_sklearn_poisson(generate_data):
    from sklearn import linear_model, metrics

    data = generate_data()
    x, y = data["X"], data["y"]

    def run_fit():
        model = linear_model.PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-6).fit(x, y)
        return lambda: metrics.mean_poisson_deviance(y, model.predict(x))

    return run_fit


def setup_statsmodels(generate_data):
    import pandas as pd
    from statsmodels.formula.api import wls

    data = generate_data()
    frame = pd.DataFrame(data["X"], columns=["a", "b", "c"]).assign(y=data["y"], w=data["w"])

    def run_fit():
        fit = wls("y ~ a + b + c", frame, weights=frame["w"]).fit()
        assert fit.bse["Intercept"]
        return fit.ssr / data["w"].sum()

    return run_fit


def generate_clustered_regression(row_count, column_count, cluster_count):
    """Return rows in random order, with an error term that each cluster shares."""
    data = generate_weighted_regression(row_count, column_count)
    rng = np.random.default_rng(1)
    cluster_ids = rng.permutation(row_count) % cluster_count
    return {"X": data["X"], "y": data["y"] + rng.standard_normal(cluster_count)[cluster_ids], "id": cluster_ids}


def generate_varying_noise(row_count, column_count):
    """Return rows whose noise grows with one column, so that a quantile's slopes are not those of the mean."""
    data = generate_heavy_tailed(row_count, column_count)
    column = data["X"][:, 0]
    noise = np.random.default_rng(1).standard_normal(row_count)
    return {"X": data["X"], "y": data["y"] + 3 * np.exp((column - column.mean()) / column.std() / 2) * noise}


def setup_statsmodels_clustered(generate_data):
    from statsmodels.api import OLS, add_constant

    data = generate_data()
    x = add_constant(data["X"])

    def run_fit():
        fit = OLS(data["y"], x).fit(cov_type="cluster", cov_kwds={"groups": data["id"]})
        assert fit.bse[0]
        return fit.ssr / fit.nobs

    return run_fit


def define_benchmark(name, generate_data, peer_name, target_speedup, setup_peer, tolerance=1e-9, **fit_options):
    return Benchmark(
        name,
        peer_name,
        target_speedup,
        partial(setup_steelyard, generate_data, **fit_options),
        partial(setup_peer, generate_data),
        tolerance,
    )


setup_polars_ds_weighted = partial(setup_polars_ds, weights="w", add_bias=True)
setup_polars_ds_nonnegative = partial(setup_polars_ds, positive=True, tol=1e-9, max_iter=100_000)

BENCHMARKS = [
    define_benchmark(
        "Weighted least squares, 2,000,000 × 20",
        partial(generate_weighted_regression, 2_000_000, 20),
        "polars-ds",
        5,
        setup_polars_ds_weighted,
    ),
    define_benchmark(
        "Weighted least squares, 200,000 × 200",
        partial(generate_weighted_regression, 200_000, 200),
        "polars-ds",
        3.5,
        setup_polars_ds_weighted,
    ),
    define_benchmark(
        "Blend with shares ≥ 0, 500,000 × 50",
        partial(generate_forecast_blend, 500_000, 50),
        "polars-ds",
        5,
        setup_polars_ds_nonnegative,
        model="y ~ X - 1",
        subject_to=["X >= 0"],
    ),
    # No fast peer supports the equality, so the peer solves the previous problem, and the values differ.
    define_benchmark(
        "Blend with shares summing to 1",
        partial(generate_forecast_blend, 500_000, 50),
        "polars-ds, without the sum",
        5,
        setup_polars_ds_nonnegative,
        tolerance=1,
        model="y ~ X - 1",
        subject_to=["X >= 0", "sum(X) == 1"],
    ),
    define_benchmark(
        "Quantile 0.9, 1,000,000 × 20",
        partial(generate_heavy_tailed, 1_000_000, 20),
        "R quantreg pfn",
        12,
        partial(setup_quantreg, level=0.9),
        loss="quantile(0.9)",
    ),
    define_benchmark(
        "Quantile 0.9, 100,000 × 10",
        partial(generate_heavy_tailed, 100_000, 10),
        "R quantreg pfn",
        6,
        partial(setup_quantreg, level=0.9),
        loss="quantile(0.9)",
    ),
    define_benchmark(
        "Quantile 0.9, 100,000 × 10, slopes unlike the mean's",
        partial(generate_varying_noise, 100_000, 10),
        "R quantreg pfn",
        2,
        partial(setup_quantreg, level=0.9),
        loss="quantile(0.9)",
    ),
    define_benchmark(
        "Huber, 1,000,000 × 20",
        partial(generate_heavy_tailed, 1_000_000, 20),
        "SciPy L-BFGS-B",
        12,
        partial(setup_lbfgs_huber, delta=1.5),
        loss="huber(1.5)",
    ),
    define_benchmark(
        "Log loss, 1,000,000 × 20",
        partial(generate_classes, 1_000_000, 20),
        "scikit-learn",
        8,
        setup_sklearn_logistic,
        loss="log",
    ),
    define_benchmark(
        "Log loss, 30,000 × 301",
        partial(generate_classes, 30_000, 301),
        "scikit-learn",
        2,
        setup_sklearn_logistic,
        loss="log",
    ),
    define_benchmark(
        "Poisson, 1,000,000 × 20",
        partial(generate_counts, 1_000_000, 20),
        "scikit-learn",
        8,
        setup_sklearn_poisson,
        loss="poisson",
    ),
    define_benchmark(
        "Log loss, 5 classes, 200,000 × 20",
        partial(generate_classes, 200_000, 20, 5),
        "scikit-learn",
        10,
        setup_sklearn_logistic,
        loss="log",
    ),
    define_benchmark(
        "Standard errors in 100,000 clusters, 1,000,000 × 20",
        partial(generate_clustered_regression, 1_000_000, 20, 100_000),
        "statsmodels",
        3,
        setup_statsmodels_clustered,
        read_stderr=True,
        cluster="id",
    ),
    define_benchmark(
        "Small fit with standard errors, 100 × 3",
        partial(generate_weighted_regression, 100, 3),
        "statsmodels formula",
        10,
        setup_statsmodels,
        read_stderr=True,
    ),
]

"""Seeded random regression problems, a reference linear program, and helpers shared by the estimation tests."""

import numpy as np
from scipy.optimize import linprog

import steelyard as sy


def make_regression_data(seed, row_count=None):
    """Return predictors `X`, outcome `y` and weights `w`.

    Odd seeds give small integers, which produce ties, duplicate rows and collinear columns.
    Even seeds give continuous values. Seeds divisible by 3 give unit weights.
    """
    rng = np.random.default_rng(seed)
    if row_count is None:
        row_count = int(rng.integers(3, 30))
    column_count = int(rng.integers(1, 4))
    if seed % 2:
        x = rng.integers(0, 3, (row_count, column_count)).astype(float)
        y = rng.integers(1, 5, row_count).astype(float)
    else:
        x = rng.normal(size=(row_count, column_count)).round(3)
        # The offset keeps y nonzero, as the percentage loss requires.
        y = (x.sum(axis=1) + rng.standard_t(3, row_count)).round(3) + 0.0005
    weights = rng.integers(1, 4, row_count).astype(float) if seed % 3 else np.ones(row_count)
    return {"X": x, "y": y, "w": weights}


def make_constraints(seed, column_count):
    """Return up to 3 feasible constraints as strings, and as `matrix @ [intercept, *slopes] <= upper_bounds`."""
    rng = np.random.default_rng(seed + 1000)
    matrix = rng.integers(-2, 3, (int(rng.integers(0, 4)), column_count + 1))
    matrix = matrix[matrix.any(axis=1)]
    feasible_point = rng.integers(-1, 2, column_count + 1)
    upper_bounds = matrix @ feasible_point + rng.integers(0, 2, len(matrix))

    param_names = ["Intercept", *(f"X[{index}]" for index in range(column_count))]
    constraints = []
    for row, upper_bound in zip(matrix, upper_bounds, strict=True):
        terms = [f"{coefficient}*{name}" for coefficient, name in zip(row, param_names, strict=True)]
        constraints.append(f"{' + '.join(terms)} <= {upper_bound}")
    return constraints, matrix.astype(float), upper_bounds.astype(float)


def build_design_matrix(data):
    return np.column_stack([np.ones(len(data["y"])), data["X"]])


class ReferenceLinearProgram:
    """The epigraph form of a piecewise-linear fit, solved with HiGHS.

    The loss of a residual r is w * max(slope * r for slope in `slopes`). The variables are the parameters,
    followed by one epigraph variable per row, or by a single one if `aggregate` is "max".
    """

    def __init__(self, data, slopes, aggregate, constraint_matrix=(), upper_bounds=()):
        design = build_design_matrix(data)
        row_count, param_count = design.shape
        epigraph = np.ones((row_count, 1)) if aggregate == "max" else np.eye(row_count)
        epigraph_count = epigraph.shape[1]

        matrix_blocks = []
        bound_blocks = []
        for slope in slopes:
            weighted_slope = data["w"] * slope
            matrix_blocks.append(np.hstack([-weighted_slope[:, None] * design, -epigraph]))
            bound_blocks.append(-weighted_slope * data["y"])
        for row in constraint_matrix:
            matrix_blocks.append(np.append(row, np.zeros(epigraph_count)))

        self.matrix = np.vstack(matrix_blocks)
        self.upper_bounds = np.concatenate([*bound_blocks, upper_bounds])
        self.cost = np.append(np.zeros(param_count), np.ones(epigraph_count))
        self.optimal_value = linprog(self.cost, self.matrix, self.upper_bounds, bounds=(None, None)).fun

    def compute_param_range(self, index):
        """Return the minimum and maximum of parameter `index` over the optimal set."""
        matrix = np.vstack([self.matrix, self.cost])
        upper_bounds = np.append(self.upper_bounds, self.optimal_value + 1e-11)

        def minimize_param(sign):
            cost = np.zeros_like(self.cost)
            cost[index] = sign
            solution = linprog(cost, matrix, upper_bounds, bounds=(None, None))
            return solution.fun if solution.success else -np.inf

        return [minimize_param(1), -minimize_param(-1)]


def fit_and_verify(data, model, objective=None, **options):
    """Return a fit, after asserting that it has a certificate and that `verify` accepts it."""
    fit = sy.fit(data, model, objective, **options)
    assert fit.status != "unproved"
    verification = sy.verify(fit, data)
    assert verification.ok, verification.failures
    return fit


def get_param_vector(fit):
    return np.array(list(fit.params.values()))

"""Fits with a wide category, in sparse coordinates, agree with the same fits in dense coordinates."""

import numpy as np
import pytest

import steelyard as sy
from steelyard.design import terms
from steelyard.design.levels import LevelDesign, invert_arrow

LOSSES = ["absolute", "quantile(0.8)", "huber(0.2)", "huber(2)", "expectile(0.3)", "poisson", "tweedie(1.5)"]


def generate_case(seed, level_count=70):
    """Return a table, a formula and an objective, with random ties, weights, units and origins."""
    rng = np.random.default_rng(seed)
    loss, row_count = LOSSES[seed % len(LOSSES)], level_count * int(rng.integers(2, 7))
    g = np.append(np.arange(level_count), rng.integers(0, level_count, row_count - level_count))
    x, z = rng.normal(size=row_count), rng.integers(0, 3, row_count)
    has_ties = rng.random() < 0.4 or loss in ("poisson", "tweedie(1.5)")
    y = rng.poisson(2 + g % 5) if has_ties else g % 5 + x + rng.standard_t(2, row_count)
    data = {"g": g, "x": (x + rng.choice([0, 1e3])) * 10.0 ** rng.integers(-6, 7), "z": z, "y": y}
    data["w"] = rng.integers(1, 4, row_count)
    formula = "y ~ " + rng.choice(["C(g)", "C(g) + x", "x + C(g) + C(z)"])
    return data, formula, sy.Objective(loss, weights="w" if rng.random() < 0.4 else None)


@pytest.mark.parametrize("seed", [*range(14), 28])
def test_sparse_coordinates_match_dense_coordinates(seed, monkeypatch):
    data, formula, objective = generate_case(seed)
    fit = sy.fit(data, formula, objective)
    assert sy.verify(fit, data).ok
    with monkeypatch.context() as patch:
        patch.setattr(terms, "MIN_SPARSE_LEVELS", np.inf)
        expected = sy.fit(data, formula, objective)
    assert (fit.status, fit.value) == (expected.status, pytest.approx(expected.value, rel=1e-9))
    assert sy.verify(expected, data).ok  # as for a fit that an earlier release saved
    assert fit.unique == expected.unique
    if fit.status == "optimal":
        assert fit.predict(data) == pytest.approx(expected.predict(data), abs=1e-6)
        for name, limits in (expected.ranges or {}).items():
            assert fit.ranges[name] == pytest.approx(limits, abs=1e-6)


@pytest.mark.parametrize("level_count", [20, 70])
@pytest.mark.parametrize("loss", ["squared", "poisson"])
@pytest.mark.parametrize("columns", [[], ["x", "z"]])
def test_robust_errors_with_a_coded_category_match_hc3(level_count, loss, columns):
    rng = np.random.default_rng(level_count)
    g, (x, z) = rng.integers(0, level_count, 3000), rng.normal([[5], [0]], 1, (2, 3000))
    data = {"g": g, "x": x, "z": z + x, "y": rng.poisson(rng.gamma(2, 2 + g % 5))}
    fit = sy.fit(data, "y ~ " + " + ".join([*columns, "C(g)"]), loss, stderr="robust")
    rows = np.column_stack([np.ones(3000), *map(data.get, columns), np.eye(level_count)[g, 1:]])
    means = fit.predict(data)
    curvatures = means if loss == "poisson" else np.ones(3000)
    influences = rows @ np.linalg.inv(rows.T * curvatures @ rows)
    residuals = (data["y"] - means) / (1 - curvatures * np.vecdot(influences, rows))
    expected = np.linalg.norm(influences * residuals[:, None], axis=0)
    assert sorted(fit.stderr.values()) == pytest.approx(sorted(expected), rel=1e-8)


def test_many_levels_get_their_medians():
    rng = np.random.default_rng(0)
    outcomes = rng.normal(size=(450, 4))
    data = {"g": np.arange(450).repeat(4), "y": outcomes.ravel()}
    fit = sy.fit(data, "y ~ C(g)", "absolute")
    assert (fit.status, fit.unique) == ("optimal", False)
    assert fit.predict({"g": np.arange(450)}) == pytest.approx(np.median(outcomes, axis=1))


def test_arrow_inverse_matches_pseudoinverse():
    rng = np.random.default_rng(0)
    design = LevelDesign(rng.integers(1, 6, 40), rng.uniform(1, 2, 6), rng.normal(size=(40, 3)))
    weights, vector, rows = rng.uniform(size=40), rng.normal(size=9), design.to_dense()
    gram = design.gram(weights)
    assert gram == pytest.approx(rows.T * weights @ rows)
    assert design.compute_row_norms() == pytest.approx(np.linalg.norm(rows, axis=1))
    inverse = invert_arrow(gram, 6)
    assert np.flatnonzero(inverse.is_flat).tolist() == [0]
    assert inverse.multiply(vector) == pytest.approx(np.linalg.pinv(gram) @ vector)
    assert inverse.norm >= np.linalg.norm(np.linalg.pinv(gram), 2)

"""`cvar` and `worst_group`, against their definitions and against SciPy's solvers."""

import json
import math
from fractions import Fraction

import numpy as np
import polars as pl
import pytest
from exact_oracle import compute_slopes, get_constraint_rows, minimize_linear
from flint import fmpq
from ill_scaled import generate_case, to_rationals
from scipy import optimize

import steelyard as sy
from steelyard.certificates.bound import Bound
from steelyard.certificates.tail import close_gap

approx = pytest.approx

AGGREGATES = ["cvar(0.75)", "worst_group(g)"]
MODEL = "y ~ a + b"


def generate_data(seed, row_count=40):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, row_count))
    data = {"a": a, "b": b, "y": a - b + rng.standard_t(3, row_count)}
    if seed % 2:  # ties and duplicates
        data = {name: values.round() for name, values in data.items()}
    return data | {"g": np.arange(row_count) % 3, "s": np.arange(row_count) % 2, "w": rng.integers(1, 5, row_count)}


def compute_expected(aggregate, losses, weights, groups):
    """Integer weights are repeated records, and each of those is four, so that the worst quarter is whole."""
    if aggregate == "worst_group(g)":
        return max(np.average(losses[groups == group], weights=weights[groups == group]) for group in set(groups))
    return np.sort(np.repeat(losses, 4 * weights))[-weights.sum() :].mean()


def solve_reference(aggregate, data, level=0.5, min_slope=None):
    """Minimise the quantile loss as a linear program in (parameters, t, one bound for each record)."""
    y, weights, count = data["y"], data["w"], len(data["y"])
    design, is_cvar = np.column_stack([np.ones(count), data["a"], data["b"]]), aggregate.startswith("cvar")
    slopes = (level, level - 1)
    rows = [np.hstack([-slope * design, np.full((count, 1), -is_cvar), -np.eye(count)]) for slope in slopes]
    limits = [-slope * y for slope in slopes]
    for mask in [] if is_cvar else [data["g"] == group for group in range(3)]:
        rows.append([[0, 0, 0, -1, *(weights * mask / weights[mask].sum())]])
        limits.append([0])
    cost = [0, 0, 0, 1, *(4 * is_cvar * weights / weights.sum())]
    bounds = [(None, None), (min_slope, None), (None, None), (None, None), *[(0, None)] * count]
    return optimize.linprog(cost, np.vstack(rows), np.concatenate(limits), bounds=bounds).fun


@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize("seed", range(4))
def test_values_match_the_definition(aggregate, seed):
    data, objective = generate_data(seed), sy.Objective("absolute", "w", aggregate=aggregate)
    losses = np.abs(data["y"] - data["a"])
    expected = compute_expected(aggregate, losses, data["w"], data["g"])
    score = sy.score(data, "y", "a", objective, by="s", exact=True)
    assert (score.value, float(score.exact.value), score.ledger["contribution"].sum()) == approx([expected] * 3)
    assert score.ledger["loss"].to_numpy() == approx(losses)
    comparison = sy.compare(data, "y", ["a", "b"], [objective, "squared"], by="s", exact=True)
    assert next(entry.exact for entry in comparison.ranking if entry.name == "a") == score.exact.value
    for index, (scored, compared) in enumerate(zip(score.groups, comparison.groups, strict=True)):
        mask = data["s"] == index
        expected = compute_expected(aggregate, losses[mask], data["w"][mask], data["g"][mask])
        assert (scored.value, compared.values["a"]) == approx([expected] * 2)


@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize("vary", ["s == 1", "g == 0", "g"])
@pytest.mark.parametrize("seed", range(4))
def test_flips_agree_with_reweighted_comparisons(aggregate, vary, seed):
    data, objective = generate_data(seed, 24), sy.Objective("absolute", "w", aggregate=aggregate)
    candidates = {"A": "a", "B": "-b", "C": "(a - b)/4", "same as A": "a + 0"}
    for group in sy.compare(data, "y", candidates, objective, vary=vary).varied:
        condition = f"g == {group.group}" if vary == "g" else vary
        near_flips = [flip.at * factor for flip in group.flips if flip.at for factor in (1 - 1e-6, 1 + 1e-6)]
        for t in [*near_flips, *np.geomspace(1.1e-3, 1e3, 9).tolist()]:
            reweighted = objective.replace(weights=f"w*where({condition}, {t!r}, 1)")
            (lead,) = (lead for lead in group.leads if lead.low < t <= lead.high)
            assert set(lead.winners) == set(sy.compare(data, "y", candidates, reweighted).winners)


def test_flip_positions():
    """The worse half of the losses (4, 0) under the weights (t, 1) has the mean 8t/(1 + t), which is 2 at t = 1/3."""
    data = {"y": [0, 0], "A": [4, 0], "B": [2, 2], "g": [0, 1]}
    objective = sy.Objective("absolute", aggregate="cvar(0.5)")
    (flip,) = sy.compare(data, "y", ["A", "B"], objective, vary="g == 0").flips
    assert (flip.at, flip.below, flip.above) == (approx(1 / 3), "A", "B")
    (flip,) = sy.compare(data, "y", ["A", "B"], objective.replace(aggregate="worst_group(g)"), vary="g == 0").flips
    assert (flip.at, flip.below, flip.above) == (0, "A", "B")
    costs = {"costs": {"time": {"A": 0, "B": 1}}, "rates": {"loss": 1, "time": 1}}
    assert sy.compare(data, "y", ["A", "B"], objective, vary="g == 0", **costs).flips[0].at == approx(3 / 5)


def test_group_column_is_not_a_column_of_losses():
    result = sy.compare({"g": [0, 1], "a": [2, 3]}, None, None, sy.Objective(aggregate="worst_group(g)"))
    assert [(entry.name, entry.value) for entry in result.ranking] == [("a", 3)]


def test_fractional_tail_units_and_infinite_losses():
    objective = sy.Objective("absolute", aggregate="cvar(1/2)", units={"y": "cm", "p": "m"})
    score = sy.score({"y": [1, 2, 6], "p": [0, 0, 0]}, "y", "p", objective, exact=True)
    assert (score.exact.value, score.unit, score.objective.aggregate) == (Fraction(14, 3), "cm", "cvar(0.5)")
    data = {"y": [1, 1, 1], "p": [0, 0, 0.5], "g": [1, 2, 3]}
    for aggregate in AGGREGATES:
        assert sy.score(data, "y", "p", sy.Objective("log", aggregate=aggregate)).value == math.inf


@pytest.mark.parametrize("aggregate", AGGREGATES)
def test_file_of_several_blocks_saves_and_reports(aggregate, tmp_path):
    data, path = generate_data(1, 40_000), tmp_path / "data.parquet"
    pl.DataFrame(data).write_parquet(path)
    objective = sy.Objective("absolute", "w", aggregate=aggregate)
    expected = compute_expected(aggregate, np.abs(data["y"] - data["a"]), data["w"], data["g"])
    sy.score(path, "y", "a", objective).save(tmp_path / "score.json")
    loaded = sy.load(tmp_path / "score.json", path)
    assert (loaded.value, loaded.ledger["contribution"].sum()) == approx([expected] * 2)


@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize("seed", range(6))
def test_quantile_fit_matches_linear_program(aggregate, seed, tmp_path):
    data, min_slope = generate_data(seed), 2 if seed % 3 else None
    objective = sy.Objective("quantile(0.7)", "w", aggregate=aggregate)
    fit = sy.fit(data, MODEL, objective, subject_to="a >= 2" if min_slope else ())
    expected = solve_reference(aggregate, data, 0.7, min_slope)
    assert (fit.status, fit.value) == ("optimal", approx(expected, rel=1e-9))
    assert fit.lower_bound <= expected * (1 + 1e-14)
    fit.save(tmp_path / "fit.json")
    assert sy.verify(tmp_path / "fit.json", {name: values[::-1] for name, values in data.items()}).ok


@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize("loss", ["squared", "huber(1)", "expectile(0.2)", "poisson", "log"])
def test_no_search_improves_a_smooth_fit(aggregate, loss):
    data = generate_data(2)
    y = data["y"] = {"poisson": np.abs(data["y"]).round(), "log": (data["y"] > 1) * 1.0}.get(loss, data["y"])
    fit = sy.fit(data, MODEL, objective := sy.Objective(loss, "w", aggregate=aggregate))

    def compute_value(params):
        eta = params[0] + params[1] * data["a"] + params[2] * data["b"]
        predicted = {"poisson": np.exp(eta), "log": 1 / (1 + np.exp(-eta))}.get(loss, eta)
        return compute_expected(aggregate, objective.loss_function.evaluate(y, predicted), data["w"], data["g"])

    params = list(fit.params.values())
    assert (fit.status, fit.value) == ("optimal", approx(compute_value(params), rel=1e-12))
    assert optimize.minimize(compute_value, params, method="Nelder-Mead").fun >= fit.lower_bound
    assert sy.verify(fit, data).ok


@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize("loss", ["squared", "absolute"])
def test_fit_is_invariant_to_units_and_origin(aggregate, loss):
    data, objective = generate_data(3), sy.Objective(loss, "w", aggregate=aggregate)
    rescaled = data | {"y": data["y"] * 1e-9, "a": data["a"] + 1.7e12, "b": data["b"] * 1e15, "w": data["w"] * 1e20}
    fit, scale = sy.fit(rescaled, MODEL, objective), 1e-9**objective.loss_function.unit_power
    assert (fit.status, fit.value / scale) == ("optimal", approx(sy.fit(data, MODEL, objective).value, rel=2e-9))
    assert sy.verify(fit, rescaled).ok


@pytest.mark.parametrize("aggregate", ["cvar(0.95)", "worst_group(g)"])
def test_huber_fit_with_linear_tails_is_proved(aggregate):
    for seed in range(0, 20, 2):
        data = generate_data(seed)
        data["w"] = np.exp(3 * np.random.default_rng(seed + 1).normal(size=40))
        fit = sy.fit(data, MODEL, sy.Objective("huber(0.05)", "w", aggregate=aggregate))
        assert sy.verify(fit, {name: values[::-1] for name, values in data.items()}).ok


def test_screened_fit_is_proved_on_all_records():
    data = generate_data(0, 20_000)
    fit = sy.fit(data, MODEL, sy.Objective("squared", "w", aggregate="cvar(0.5)"))
    assert fit.status == "optimal"
    assert sy.score(data, "y", fit, sy.Objective("squared", "w", aggregate="cvar(0.5)")).value == approx(fit.value)


def test_screening_ends_when_every_loss_ties():
    """With no usable signal the best prediction is 1/2, at which every record costs one bit."""
    rng = np.random.default_rng(1)
    x = rng.integers(0, 4, 20_000)
    data = {"x": x, "c": rng.integers(0, 6, 20_000), "y": rng.uniform(size=20_000) < 0.3 + x / 20}
    fit = sy.fit(data, "y ~ x + C(c)", sy.Objective("log", aggregate="cvar(0.5)"))
    assert (fit.status, fit.value) == ("optimal", approx(1))


@pytest.mark.parametrize("aggregate", AGGREGATES)
def test_degenerate_fits(aggregate):
    data, objective = generate_data(1), sy.Objective(aggregate=aggregate)
    perfect = sy.fit(data | {"y": 0.1 * data["a"] + 0.3}, MODEL, objective)
    assert (perfect.status, perfect.value) == ("optimal", approx(0, abs=1e-30))
    dependent = sy.fit(data | {"b": 2 * data["a"]}, MODEL, objective)
    assert (dependent.status, dependent.unique) == ("optimal", False)
    assert dependent.value == approx(sy.fit(data, "y ~ a", objective).value)
    assert sy.fit(data, MODEL, objective, subject_to=["a >= 1", "a <= 0"]).status == "infeasible"
    separated = sy.fit(data | {"y": data["a"] > 0}, MODEL, objective.replace(loss="log"))
    assert (separated.status, separated.params) == ("not_attained", None)
    assert separated.value == 0


def test_worst_group_fit_and_its_shadow_price():
    data, objective = {"g": list("aaab"), "y": [0, 0, 0, 4]}, sy.Objective(aggregate="worst_group(g)")
    assert sy.fit(data, "y = m", objective).params["m"] == approx(2)
    fit = sy.fit(data, "y = m", objective, subject_to="m >= 3")
    assert (fit.value, fit.constraints[0].price, fit.stderr) == (approx(9), approx(6), {"m": None})


@pytest.mark.parametrize("aggregate", AGGREGATES)
def test_verify_rejects_false_claims(aggregate, tmp_path):
    data, path = generate_data(0), tmp_path / "fit.json"
    objective = sy.Objective(aggregate=aggregate)
    fit, mean_fit = sy.fit(data, MODEL, objective), sy.fit(data, MODEL)
    value = sy.score(data, "y", mean_fit, objective).value
    claim = fit._replace(params=mean_fit.params, value=value, lower_bound=value, gap=0.0)
    assert not sy.verify(claim, data).ok
    reweighting = fit.certificate.reweighting
    for changes in (
        {"lower_bound": value * 40, "total": value * 40},
        {"fractions": dict.fromkeys(reweighting.fractions, 5.0)},
        {"fractions": dict.fromkeys(reweighting.fractions, -1.0), "threshold": 0.0},
        {"fractions": {"not hexadecimal": 1.0}},
    ):
        certificate = fit.certificate._replace(reweighting=reweighting._replace(**changes))
        assert not sy.verify(claim._replace(certificate=certificate), data).ok
    fit.save(path)
    path.write_text(json.dumps(json.loads(path.read_text())).replace(aggregate, "cvar(0.1)"))
    assert not sy.verify(path, data).ok


@pytest.mark.parametrize(("aggregate", "lang"), [*zip(AGGREGATES, ["en", "zh"], strict=True)])
@pytest.mark.usefixtures("wide_charts_only")
def test_results_print_and_report(aggregate, lang, tmp_path):
    data, objective = generate_data(0), sy.Objective(aggregate=aggregate)
    fit = sy.fit(data, "y ~ a", objective, lang=lang)
    comparison = sy.compare(data, "y", {"fit": fit, "mean": sy.fit(data, "y ~ a")}, objective, by="s", vary="s")
    assert ([family.name for family in comparison.families], comparison.robustness) == (["fit"], None)
    comparison.save(tmp_path / "comparison.json")
    assert sy.load(tmp_path / "comparison.json").varied == comparison.varied
    for result in (fit, comparison, sy.score(data, "y", fit, objective), sy.fit(data, "y ~ a", objective, by="s")):
        assert result.to_text()
        result.to_html(tmp_path / "report.html")


@pytest.mark.parametrize("aggregate", ["cvar(1)", "cvar(-0.1)", "cvar", "cvar(x)", "worst_group()", "worst_group(1)"])
def test_invalid_aggregate_is_refused(aggregate):
    with pytest.raises(sy.InputError):
        sy.Objective(aggregate=aggregate)


def test_unsupported_options_are_refused():
    data, objective = generate_data(0), sy.Objective(aggregate="cvar(0.9)")
    with pytest.raises(sy.InputError, match="linear in its parameters"):
        sy.fit(data, "y = exp(k*a)", objective)
    with pytest.raises(sy.InputError, match="no exact mode"):
        sy.fit(data, MODEL, objective, exact=True)
    with pytest.raises(sy.InputError, match="records in the tail"):
        sy.risk(data, "y", ["a"], objective)
    with pytest.raises(sy.InputError, match="by="):
        sy.risk(data, "y", ["a"], objective.replace(aggregate="worst_group(g)"))


def test_risk_covers_the_cvar_of_an_exponential():
    """The exponential has no memory, so its CVaR is its quantile plus its mean."""
    data = {"y": np.random.default_rng(0).exponential(size=4000), "p": np.zeros(4000)}
    objective = sy.Objective("absolute", aggregate="cvar(0.9)")
    (candidate,) = sy.risk(data, "y", ["p"], objective).candidates
    assert candidate.estimate == approx(sy.score(data, "y", "p", objective).value)
    assert candidate.lower < math.log(10) + 1 < candidate.upper < candidate.lower + 0.5


def test_closing_the_gap_never_raises_a_bound_of_zero():
    totals, error_shares = np.random.default_rng(0).random((2, 200))
    uppers = map(Bound, totals, np.full(200, np.inf), totals * error_shares, strict=True)
    assert not any(close_gap(upper, 0.0).lower for upper in uppers)


@pytest.mark.parametrize("seed", [196, 198, 441])
def test_degenerate_reweighting_verifies_in_any_row_order(seed):
    """The tail has fewer records than parameters, or its losses are mere rounding."""
    case = generate_case(seed)
    case.aggregate = "cvar(0.5)"
    fit, rng = case.fit(), np.random.default_rng(seed)
    for order in (rng.permutation(len(case.design)) for _order in range(3)):
        assert sy.verify(fit, {name: np.array(values)[order] for name, values in case.data.items()}).ok


@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize("bound", [1e15, 1e21])
@pytest.mark.parametrize("seed", range(4))
def test_distant_bounds_do_not_change_the_minimum(aggregate, bound, seed):
    data, objective = generate_data(seed, 9), sy.Objective("quantile(0.5)", "w", aggregate=aggregate)
    fit = sy.fit(data, MODEL, objective, subject_to=f"{-bound} <= a <= {bound}")
    assert (fit.status, fit.value) == ("optimal", approx(solve_reference(aggregate, data)))


def generate_tail_case(seed):
    case = generate_case(seed)
    case.aggregate = ["cvar(0.5)", "cvar(0.8)", "worst_group(g)"][seed % 3]
    case.data["g"] = np.resize(["a", "b", "c"], len(case.design))
    return case


def solve_tail_exactly(case):
    """As `solve_reference`, in rationals."""
    y, weights, (count, size) = to_rationals(case.data["y"]), to_rationals(case.data["w"]), case.design.shape
    is_cvar, bounds = int(case.aggregate.startswith("cvar")), np.eye(count, dtype=int)
    rows = [np.insert(row, size, [0] * (count + 1)) for row in get_constraint_rows(case)]
    for slopes in compute_slopes(case, y):
        rows += [*np.column_stack([-slopes[:, None] * case.design, [-is_cvar] * count, -bounds, -slopes * y])]
    rows += [[0] * (size + 1) + [*-bound, 0] for bound in bounds]
    for mask in [] if is_cvar else [1 * (case.data["g"] == group) for group in "abc"]:
        rows.append([0] * size + [-1, *(weights * mask / (weights @ mask)), 0])
    factor = {"cvar(0.5)": 2, "cvar(0.8)": 5}.get(case.aggregate, 0)
    costs = np.array([0] * size + [1, *(factor * weights / weights.sum())], object)
    return float(minimize_linear(costs + fmpq(0), np.array(rows, object) + fmpq(0)))


@pytest.mark.parametrize("seed", [2, 36, 308, 478, 589])
def test_nearly_parallel_or_amplifying_constraints_give_the_exact_minimum(seed):
    case = generate_tail_case(seed)
    fit = case.fit()
    assert (fit.status, fit.value) == ("optimal", approx(solve_tail_exactly(case), rel=1e-9))
    assert sy.verify(fit, {name: column[::-1] for name, column in case.data.items()}).failures == []


@pytest.mark.parametrize("seed", [359, 910])
def test_linear_tails_and_null_columns_do_not_stall_the_solver(seed):
    case = generate_tail_case(seed)
    assert sy.verify(case.fit(), case.data).failures == []


@pytest.mark.parametrize("aggregate", AGGREGATES)
def test_only_an_infimum_of_zero_carries_over_from_the_mean(aggregate):
    objective, data = sy.Objective("log", aggregate=aggregate), {"x": [0, 1, 2, 3], "y": [0, 0, 1, 1], "g": [0, 1] * 2}
    separated = sy.fit(data, "y ~ x", objective)
    assert separated.status == "not_attained"
    assert sy.verify(separated, data)
    data["x"] = [0, 1, 1, 3]
    mean = sy.fit(data, "y ~ x", "log")
    assert (mean.status, sy.fit(data, "y ~ x", objective).status) == ("not_attained", "unproved")
    assert not sy.verify(mean._replace(objective=separated.objective), data)

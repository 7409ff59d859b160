"""NumPy values, masked arrays, repeated options and full-width characters as arguments."""

from fractions import Fraction

import numpy as np
import pytest

import steelyard as sy
from steelyard.api.commands import COMMANDS

DATA = {"x": [0, 1, 2, 3, 4, 5], "y": [1, 2, 2, 5, 5, 7], "p": [1, 2, 3, 4, 5, 6], "g": list("ababab")}
CSV = "x,y\n0,1\n1,2\n2,2\n"
READING_VALUES = {"header_row": 1, "last_row": 7, "skip_rows": [3]}
# For each command: its positional arguments after the data, and a value for each numeric or list option.
CALLS = {
    "fit": (
        ["y = a*x + b"],
        {"level": 0.9, "tolerance": 15.0, "params": ["a", "b"], "subject_to": ["a >= 0", "b >= 0"], "exact": True}
        | {"start": {"a": 1}},
    ),
    "fit, tuned": (["y ~ x", sy.Objective(penalty="lasso(cv)")], {"folds": 2, "seed": 1}),
    "fit, global": (["y = a*exp(k*x)"], {"search": "global", "node_limit": 9, "time_limit": 600.0}),
    "score": (["y", 2], {"exact": True}),
    "compare": (["y", ["x", "p"]], {"costs": {"time": {"x": 1, "p": 2}}, "rates": {"loss": 1, "time": 0.1}}),
    "risk": (
        ["y", ["x", "p"]],
        {"level": 0.9, "loss_range": [0, 50], "variance": 4.0, "seed": 1, "folds": 2, "method": "all"},
    ),
    "simulate": (["y", "p"], {"sizes": [5, 10], "tolerance": 0.1, "level": 0.9, "repeats": 20, "fits": 5, "seed": 1}),
}


def convert_to_numpy(value, as_scalar):
    if isinstance(value, dict):
        return {key: convert_to_numpy(item, as_scalar) for key, item in value.items()}
    array = np.array(value, dtype=np.float32 if isinstance(value, float) else None)
    return array[()] if as_scalar else array


@pytest.mark.parametrize("as_scalar", [True, False], ids=["scalars", "0-d arrays"])
@pytest.mark.parametrize("name", CALLS)
def test_declared_options_accept_numpy_values(tmp_path, name, as_scalar):
    path = tmp_path / "data.csv"
    path.write_text("\n".join(",".join(map(str, row)) for row in [DATA, *zip(*DATA.values(), strict=True)]))
    args, options = CALLS[name]
    options = options | READING_VALUES
    command = name.partition(",")[0]
    numeric_options = {key for key, item in COMMANDS[command].parameters.items() if item.value_type in (int, float)}
    assert numeric_options <= set(READING_VALUES).union(*(CALLS[key][1] for key in CALLS if key.startswith(command)))

    function = getattr(sy, command)
    numpy_args = [convert_to_numpy(value, as_scalar) for value in args]
    actual = function(path, *numpy_args, **convert_to_numpy(options, as_scalar))
    assert actual.to_json() == function(path, *args, **options).to_json()


def test_methods_accept_numpy_values():
    fit = sy.fit(DATA, "y ~ x")
    assert fit.invert(np.array(3), np.int8(1), np.float32(0.9), dilution=np.int64(10)) == fit.invert(
        3, 1, 0.9, dilution=10
    )
    assert fit.limits(np.float32(0.05), replicates=np.array(2)) == fit.limits(0.05, replicates=2)
    assert sy.records_needed(np.float32(0.1), variance=np.array(1)) == sy.records_needed(0.1, variance=1)
    assert sy.Objective(weights=np.int64(2)) == sy.Objective(weights=2)


@pytest.mark.parametrize("role", ["actual", "predicted", "weights"])
def test_masked_value_is_missing(role):
    arrays = {"actual": [1, 2, 3], "predicted": [2, 5, 3], "weights": [1, 1, 1]}
    arrays[role] = np.ma.masked_equal([*arrays[role][:2], 999], 999)
    args = {"x": [0, 0, 0]}, arrays["actual"], arrays["predicted"], sy.Objective(weights=arrays["weights"])
    assert sy.score(*args, missing="drop").value == 5
    with pytest.raises(sy.InputError, match="missing"):
        sy.score(*args)


def test_masked_reading_is_rejected():
    with pytest.raises(sy.InputError, match="readings"):
        sy.fit(DATA, "y ~ x").invert(np.ma.masked_equal([1.9, 2.1, -999], -999))


@pytest.mark.parametrize("weights", ["0.1,0.2,0.1", "０．１，０．２， ０．１"])
def test_weight_list(weights):
    objective = sy.Objective(weights=weights, aggregate="sum")
    result = sy.score({"x": [0, 1, 2], "y": [1, 2, 2]}, "y", "x", objective, exact=True)
    assert result.exact.value == Fraction(3, 10)


def test_full_width_options(cli, tmp_path):
    (tmp_path / "data.csv").write_text(CSV)
    full_width = [
        "ｙ＝ａ×ｘ＋ｂ",
        "--subject-to",
        "０≤ａ",
        "--level",
        "０．９",
        "--aggregate",
        "ｓｕｍ",
        "--weights",
        "１，２，１",
    ]
    plain = ["y=a*x+b", "--subject-to", "0<=a", "--level", "0.9", "--aggregate", "sum", "--weights", "1,2,1"]
    for index, args in enumerate((full_width, plain)):
        assert cli("fit", "data.csv", *args, "--save", f"{index}.json").returncode == 0
    first, second = (sy.load(tmp_path / f"{index}.json") for index in range(2))
    assert (first.value, first.level) == (second.value, second.level) == (pytest.approx(0.25), 0.9)


def test_full_width_loss():
    assert sy.Objective("ｑｕａｎｔｉｌｅ（０．９）") == sy.Objective("quantile(0.9)")
    assert sy.Objective("cost（fp＝1，fn＝2×3）") == sy.Objective("cost(fp=1, fn=6)")


@pytest.mark.parametrize("args", [("--weights", "x", "--weights=y"), ("--save", "a.json", "--save", "b.json")])
def test_repeated_option_is_rejected(cli, tmp_path, args):
    (tmp_path / "data.csv").write_text(CSV)
    process = cli("fit", "data.csv", "y ~ x", *args)
    assert process.returncode == 2
    assert f"{args[0]} is given 2 times" in process.stderr


def test_penalty_that_is_a_number_is_refused_with_an_example():
    with pytest.raises(sy.InputError, match=r"lasso\(0.1\)"):
        sy.Objective(penalty=0.1)


def test_fit_given_as_a_quantile_is_refused_with_a_remedy():
    data = {"x": [0, 1, 2], "y": [1, 2, 2]}
    with pytest.raises(sy.InputError, match="Pass its predictions"):
        sy.score(data, "y", {0.1: sy.fit(data, "y ~ x"), 0.9: "x"}, "pinball")

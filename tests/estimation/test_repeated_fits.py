"""A fit must not depend on earlier fits of the same model text, or keep its data alive."""

import gc
import weakref

import numpy as np
import pytest

import steelyard as sy

Y = [1.0, 2.0, 4.0, 8.0, 9.0, 3.0]
X = [0, 1, 2, 0, 1, 2]
Z = [1, 5, 2, 2, 7, 3]
MATRIX = np.column_stack([X, Z])


@pytest.mark.parametrize(
    ("model", "cases"),
    [
        (
            "y ~ x",
            [
                ({"x": X}, {}, ["x"]),
                ({"x": list("abcabc")}, {}, ["x[b]", "x[c]"]),
                ({"x": list("abdabd")}, {}, ["x[b]", "x[d]"]),
                ({"X": X}, {}, ["X"]),
                ({"x": MATRIX}, {}, ["x[0]", "x[1]"]),
                ({"x": MATRIX[:, :1], "x[1]": Z}, {}, ["x[0]"]),
            ],
        ),
        (
            "y ~ .",
            [
                ({"x": X, "z": Z}, {}, ["x", "z"]),
                ({"x": X, "z": Z}, {"objective": sy.Objective(weights="z")}, ["x"]),
                ({"x": X, "z": Z}, {"cluster": "x"}, ["z"]),
            ],
        ),
        (
            "y ~ . - C(z)",
            [({"x": X, "z": list("ababab")}, {}, ["x"]), ({"x": X, "z": Z}, {}, ["x", "z"])],
        ),
    ],
)
def test_parameters_follow_each_table_and_objective(model, cases):
    for columns, options, expected_names in cases * 2:
        assert list(sy.fit({"y": Y, **columns}, model, **options).params) == ["Intercept", *expected_names]


def test_link_and_units_follow_each_objective():
    data = {"y": Y, "x": X}
    assert [sy.fit(data, "y ~ x", loss).model.link for loss in ("squared", "poisson", "squared")] == [None, "log", None]
    assert sy.fit(data, "y ~ x", sy.Objective(units={"y": "m"})).param_units["Intercept"] == "m"


def test_knots_follow_each_table():
    first, second = (sy.fit({"y": Y, "z": np.multiply(Z, scale)}, "y ~ spline(z, 2)") for scale in (1, 2))
    assert second.model.knots == {name: [2 * knot for knot in knots] for name, knots in first.model.knots.items()}


def test_label_is_validated_in_each_table():
    model = "y = a + b*(g == 'a')"
    sy.fit({"y": Y, "g": list("ababab")}, model)
    with pytest.raises(sy.InputError, match='No row has the label "a"'):
        sy.fit({"y": Y, "g": list("cbcbcb")}, model)


def test_fit_releases_its_data_without_garbage_collection():
    data = {"y": np.array(Y), "x": np.array(X)}
    reference = weakref.ref(data["y"])
    gc.disable()
    try:
        assert sy.fit(data, "y ~ x").stderr["x"] > 0
        del data
        assert reference() is None
    finally:
        gc.enable()

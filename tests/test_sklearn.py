"""The estimators follow scikit-learn's conventions, and match the optima of its solvers."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context, linear_model, metrics
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import steelyard as sy
from steelyard.sklearn import Classifier, Regressor, scorer

pytestmark = pytest.mark.slow

rng = np.random.default_rng(3)
X = rng.normal(size=(200, 3))
SIGNAL = X @ [1.0, -0.5, 0.25]
Y, WEIGHTS = 2 + SIGNAL + rng.normal(size=200), rng.uniform(0.5, 2, 200)
COUNTS = rng.poisson(np.exp(SIGNAL / 2))
BINARY_LABELS = np.where(SIGNAL + rng.logistic(size=200) > 0, "spam", "ham")
MULTICLASS_LABELS = np.array(["c", "a", "b"])[(X + rng.gumbel(size=(200, 3))).argmax(axis=1)]
FRAME = pd.DataFrame(X, columns=["age", "Dose (mg)", "z"], index=np.arange(200)[::-1])


def get_expected_failures(estimator):
    reason = "its classes are separated, so no optimum exists for both fits to agree on"
    checks = [f"check_sample_weight_equivalence_on_{storage}_data" for storage in ("dense", "sparse")]
    return dict.fromkeys(checks, reason) if isinstance(estimator, Classifier) and estimator.penalty is None else {}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    [
        Regressor(),
        Regressor("poisson"),
        Classifier(),
        Regressor(penalty="lasso(0.01)"),
        Classifier(penalty="ridge(0.01)"),
    ],
    expected_failed_checks=get_expected_failures,
)
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("estimator", "reference_model", "y"),
    [
        (Regressor(), linear_model.LinearRegression(), Y),
        (Regressor(fit_intercept=False), linear_model.LinearRegression(fit_intercept=False), Y),
        (Regressor(subject_to="X >= 0"), linear_model.LinearRegression(positive=True), Y),
        (Regressor("quantile(0.8)"), linear_model.QuantileRegressor(quantile=0.8, alpha=0), Y),
        (Regressor("poisson"), linear_model.PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12), COUNTS),
    ],
)
def test_regressor_matches_sklearn(estimator, reference_model, y):
    estimator.fit(X, y, WEIGHTS)
    reference_model.fit(X, y, WEIGHTS)
    assert estimator.status_ == "optimal"
    np.testing.assert_allclose(estimator.coef_, reference_model.coef_, atol=1e-6)
    np.testing.assert_allclose(estimator.predict(X), reference_model.predict(X), atol=1e-6)


@pytest.mark.parametrize("y", [BINARY_LABELS, MULTICLASS_LABELS], ids=["two", "three"])
def test_classifier_matches_sklearn(y):
    estimator = Classifier().fit(X, y, WEIGHTS)
    reference_model = linear_model.LogisticRegression(alpha=0, solver="newton-cg", tol=1e-12).fit(X, y, WEIGHTS)
    assert (estimator.status_, list(estimator.classes_), estimator.coef_.shape) == (
        "optimal",
        sorted(set(y)),
        reference_model.coef_.shape,
    )
    np.testing.assert_allclose(estimator.predict_proba(X), reference_model.predict_proba(X), atol=1e-6)


def test_constraints_accept_feature_names_indices_and_classes():
    model = Regressor(subject_to=["`Dose (mg)` >= 0", "age + X[2] == 1", "Intercept == 3"]).fit(FRAME, Y)
    assert [model.coef_[1], model.coef_[0] + model.coef_[2], model.intercept_] == pytest.approx([0, 1, 3])
    assert Classifier(subject_to="2:age == 0.5").fit(FRAME, MULTICLASS_LABELS).coef_[2, 0] == pytest.approx(0.5)


def test_scorer_matches_fitted_objective_value():
    objective = sy.Objective("absolute", weights="1 + age**2")
    model = Regressor(objective).fit(FRAME, Y)
    expected = np.average(np.abs(Y - model.predict(FRAME)), weights=1 + X[:, 0] ** 2)
    assert model.result_.value == pytest.approx(expected)
    assert scorer(objective)(model, FRAME, pd.Series(Y)) == pytest.approx(-expected)


@pytest.mark.parametrize(
    ("x", "y", "probabilities"),
    [
        ([0, 1, 2, 3], [0, 0, 1, 1], [0, 0, 1, 1]),
        ([0, 1, 1, 1, 2], [0, 0, 1, 1, 1], [0, 2 / 3, 2 / 3, 2 / 3, 1]),
        ([0, 1, 2, 3, 4, 5], [0, 0, 1, 1, 2, 2], [0, 0, 1, 1, 0, 0]),
        ([0, 1, 1, 1, 1], [0, 1, 2, 2, 2], [0, 1 / 4, 1 / 4, 1 / 4, 1 / 4]),
    ],
)
@pytest.mark.parametrize("scale", [1, 1e-9])
def test_separated_classes_warn_and_predict_limiting_probabilities(x, y, probabilities, scale):
    features = np.array(x)[:, None] * scale
    with pytest.warns(ConvergenceWarning, match="No coefficients are best"):
        model = Classifier().fit(features, y)
    assert model.status_ == "not_attained"
    np.testing.assert_allclose(model.predict_proba(features)[:, 1], probabilities, atol=1e-6)


def test_all_zero_counts_warn_and_predict_limiting_mean():
    with pytest.warns(ConvergenceWarning):
        model = Regressor("poisson").fit([[0], [0], [1], [1]], [1, 3, 0, 0])
    np.testing.assert_allclose(model.predict([[0], [1]]), [2, 0], atol=1e-6)


def test_underdetermined_data_warns_and_predicts():
    with pytest.warns(ConvergenceWarning, match="one optimum among many"):
        model = Regressor().fit(X[:2], Y[:2])
    assert (model.status_, model.unique_) == ("optimal", False)
    np.testing.assert_allclose(model.predict(X)[:2], Y[:2])


def test_zero_weight_class_is_dropped():
    with warnings.catch_warnings(action="error"):
        model = Classifier().fit(X, MULTICLASS_LABELS, MULTICLASS_LABELS != "b")
    np.testing.assert_allclose(
        model.coef_,
        Classifier().fit(X[MULTICLASS_LABELS != "b"], MULTICLASS_LABELS[MULTICLASS_LABELS != "b"]).coef_,
        rtol=1e-6,
    )


@pytest.mark.parametrize(
    ("model", "y", "weights", "message"),
    [
        (Regressor(subject_to=["X[0] >= 1", "X[0] <= 0"]), Y, None, "cannot hold together"),
        (Regressor(subject_to="agee >= 0"), Y, None, "not a parameter"),
        (Regressor("log"), Y, None, "Use Classifier"),
        (Regressor(sy.Objective(weights="1 + y**2")), Y, WEIGHTS, "Keep one"),
        (Regressor(sy.Objective(weights=WEIGHTS)), Y, None, "into folds"),
        (Regressor(), Y, -WEIGHTS, "negative"),
        (Classifier("brier"), BINARY_LABELS, None, "scorer"),
    ],
)
def test_invalid_input_raises(model, y, weights, message):
    with pytest.raises(sy.InputError, match=message):
        model.fit(FRAME, y, weights)


def test_model_pickles_after_training_data_changes():
    features = np.random.default_rng(0).normal(size=(60_000, 4))
    model = Regressor().fit(features, features.sum(axis=1) + features[::-1, 0])
    assert pickle.loads(pickle.dumps(Regressor().fit(X, Y))).result_.stderr["X[0]"] > 0
    features[0] += 1
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).coef_, model.coef_)


def test_grid_search_selects_the_scored_loss():
    search = GridSearchCV(
        make_pipeline(StandardScaler(), Regressor()),
        {"regressor__loss": ["squared", "quantile(0.1)", "quantile(0.9)"]},
        scoring=pickle.loads(pickle.dumps(scorer("quantile(0.9)"))),
        error_score="raise",
    )
    assert search.fit(FRAME, Y).best_params_ == {"regressor__loss": "quantile(0.9)"}


def compute_negative_cost(y, predicted, positive):
    return -np.mean((predicted == positive) & (y != positive)) - 5 * np.mean((predicted != positive) & (y == positive))


@pytest.mark.parametrize(
    ("loss", "y", "sklearn_scoring", "offset"),
    [
        ("log(base=e)", BINARY_LABELS, "neg_log_loss", 0),
        ("log(base=e)", BINARY_LABELS == "ham", "neg_log_loss", 0),
        ("log(base=e)", MULTICLASS_LABELS, "neg_log_loss", 0),
        ("brier", BINARY_LABELS == "spam", "neg_brier_score", 0),
        ("zero_one", BINARY_LABELS, "accuracy", 1),
        ("zero_one(threshold=0.5)", BINARY_LABELS, "accuracy", 1),
        ("zero_one", MULTICLASS_LABELS, "accuracy", 1),
        ("accuracy", MULTICLASS_LABELS, "accuracy", 0),
        ("auc", BINARY_LABELS, "roc_auc", 0),
        ("auc(positive='ham')", BINARY_LABELS, "roc_auc", 0),
        ("average_precision", BINARY_LABELS == "ham", "average_precision", 0),
        ("f1", BINARY_LABELS == "ham", "f1", 0),
        ("cost(fp=1, fn=5)", BINARY_LABELS, metrics.make_scorer(compute_negative_cost, positive="spam"), 0),
        (
            "cost(fp=1, fn=5, positive='ham')",
            BINARY_LABELS,
            metrics.make_scorer(compute_negative_cost, positive="ham"),
            0,
        ),
    ],
)
def test_scorer_matches_sklearn(loss, y, sklearn_scoring, offset):
    model = linear_model.LogisticRegression()
    scores = cross_val_score(model, X, y, scoring=scorer(loss), cv=2, error_score="raise")
    np.testing.assert_allclose(scores + offset, cross_val_score(model, X, y, scoring=sklearn_scoring, cv=2))


def test_regression_metrics_are_largest_for_best_model():
    model = linear_model.Ridge().fit(X, Y)
    assert scorer("r2")(model, X, Y, WEIGHTS) == pytest.approx(model.score(X, Y, WEIGHTS))
    assert [scorer("bias")(model, X, Y + shift) for shift in (-2, 2)] == pytest.approx([-2, -2])


def test_scorer_tunes_threshold_under_f1():
    X, y, _weights = create_weighted_data()
    actual, expected = (
        TunedThresholdClassifierCV(Classifier(), scoring=scoring, thresholds=10).fit(X, y > 0).best_score_
        for scoring in (scorer("f1"), "f1")
    )
    assert actual == pytest.approx(expected)


def test_scorer_accepts_sample_weight():
    model = linear_model.Ridge().fit(X, Y)
    expected = metrics.root_mean_squared_error(Y, model.predict(X), sample_weight=WEIGHTS)
    assert scorer(sy.Objective(aggregate="root_mean"))(model, X, Y, WEIGHTS) == pytest.approx(-expected)


def create_weighted_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 2))
    return X, X[:, 0] + rng.normal(size=80), rng.exponential(size=80) ** 2


def test_scorer_in_multimetric_search():
    X, y, weights = create_weighted_data()
    scoring = {"actual": scorer("squared"), "expected": "neg_mean_squared_error"}
    results = GridSearchCV(Regressor(), {}, scoring=scoring, refit=False).fit(X, y, sample_weight=weights).cv_results_
    assert results["mean_test_actual"] == pytest.approx(results["mean_test_expected"])


def test_routed_weights_reach_the_scorer():
    X, y, weights = create_weighted_data()
    expected = GridSearchCV(Regressor(), {}, scoring="neg_mean_squared_error").fit(X, y, sample_weight=weights)
    with config_context(enable_metadata_routing=True):
        scoring = pickle.loads(pickle.dumps(scorer("squared").set_score_request(sample_weight=True)))
        search = GridSearchCV(Regressor().set_fit_request(sample_weight=True), {}, scoring=scoring)
        assert search.fit(X, y, sample_weight=weights).best_score_ == pytest.approx(expected.best_score_)


@pytest.mark.parametrize("loss", ["cost(fp=1, fn=5)", 'cost(fp=5, fn=1, positive="no")'])
def test_scorer_tunes_threshold(loss):
    X, y, _weights = create_weighted_data()
    labels = np.where(y > 0, "yes", "no")

    def compute_gain(y_true, y_pred):
        return -np.mean((y_true != y_pred) * np.where(y_true == "yes", 5, 1))

    actual, expected = (
        TunedThresholdClassifierCV(Classifier(), scoring=scoring, thresholds=20).fit(X, labels)
        for scoring in (scorer(loss), metrics.make_scorer(compute_gain))
    )
    assert (actual.best_threshold_, actual.best_score_) == pytest.approx(
        (expected.best_threshold_, expected.best_score_)
    )


def test_masked_outcome_is_rejected():
    X, y, _weights = create_weighted_data()
    with pytest.raises(ValueError, match="NaN"):
        Regressor().fit(X, np.ma.masked_greater(y, 1))


@pytest.mark.parametrize(
    ("estimator", "outcome", "method"),
    [
        (Regressor(), Y, "predict"),
        (Regressor("poisson"), COUNTS, "predict"),
        (Classifier(), BINARY_LABELS, "predict_proba"),
        (Classifier(), MULTICLASS_LABELS, "predict_proba"),
    ],
)
def test_predictions_do_not_depend_on_feature_origin(estimator, outcome, method):
    features = np.round(100 * X)
    expected = getattr(estimator.fit(features, outcome), method)(features)
    timestamps = features + np.array([1.7e15, 0, 0])
    restored = pickle.loads(pickle.dumps(estimator.fit(timestamps, outcome)))
    assert getattr(restored, method)(timestamps) == pytest.approx(expected, rel=1e-6)

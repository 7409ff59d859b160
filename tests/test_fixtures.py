"""Backward compatibility with files saved in format 1, which tests/fixtures/make.py generated."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from result_classes import RESULT_CLASSES

import steelyard as sy
from steelyard.i18n import load_catalogue

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "format-1"
DATA_PATH = FIXTURE_DIRECTORY / "records.csv"
SAVED = {path.stem: json.loads(path.read_text("utf-8")) for path in sorted(FIXTURE_DIRECTORY.glob("*.json"))}
X, IS_SOUTH = np.array([0.5, 7.0]), np.array([0, 1])
PREDICTIONS = {
    "y = a*x + b": lambda a, b: a * X + b,
    "y ~ x": lambda intercept, slope: intercept + slope * X,
    "y = a*x**b": lambda north, south, b: np.where(IS_SOUTH, south, north) * X**b,
    "y = b": lambda b: np.full(2, b),
    "y ~ x + site": lambda intercept, slope, south: intercept + slope * X + south * IS_SOUTH,
    "y ~ x | site": lambda slope: np.array([12.84, 13.15]) / 6 + slope * (X - 2.5),  # through each site's means
    "y ~ spline(x, 1)": lambda intercept, rise: np.exp(intercept + rise * X / 5),  # x runs from 0 to 5
    "hit ~ x": lambda intercept, slope: 1 / (1 + np.exp(-intercept - slope * X)),
    "y = michaelis_menten(x)": lambda vmax, km: vmax * X / (km + X),
}
FIT_NAMES = [name for name, saved in SAVED.items() if saved["kind"] == "fit"]
TEMPLATE_PATTERN = re.compile(r'"template": ("(?:[^"\\]|\\.)*")')


def load_fixture(name, *data):
    return sy.load(FIXTURE_DIRECTORY / f"{name}.json", *data)


def drop_added_keys(old, new):
    """Return `new` without the keys that `old` lacks, which a later version added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: drop_added_keys(old[key], item) for key, item in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(drop_added_keys, old, new, strict=True))
    return new


def test_every_kind_has_fixture():
    assert {saved["kind"] for saved in SAVED.values()} == set(RESULT_CLASSES)


@pytest.mark.parametrize("name", SAVED)
def test_round_trip_preserves_saved_fields(name):
    result = load_fixture(name)
    assert drop_added_keys(SAVED[name], result.to_dict()) == SAVED[name]
    assert result.to_text("en") != result.to_text("zh")


@pytest.mark.parametrize("name", FIT_NAMES)
def test_saved_fit_verifies(name):
    assert sy.verify(load_fixture(name), DATA_PATH).failures == []


@pytest.mark.parametrize("name", [name for name in FIT_NAMES if SAVED[name]["params"]])
def test_saved_fit_predicts(name):
    expected = PREDICTIONS[SAVED[name]["model"]["text"]](*SAVED[name]["params"].values())
    assert load_fixture(name).predict({"x": X, "site": ["north", "south"]}) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("name", ["fit", "score"])
def test_loaded_result_accepts_its_data(name):
    assert load_fixture(name, DATA_PATH).ledger["contribution"].sum() == pytest.approx(SAVED[name]["value"])


def test_saved_task_reproduces_saved_fit(tmp_path):
    task_directory = shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "copy")
    result = sy.run(task_directory / "task.toml")
    saved = load_fixture("fit-exact")
    assert (result.fingerprint, result.objective, result.exact) == (saved.fingerprint, saved.objective, saved.exact)
    assert (task_directory / "answer.json").exists()


def test_saved_sentences_keep_their_translations():
    """A sentence that the source drops or rewords moves to retired.po."""
    templates = {json.loads(text) for saved in SAVED.values() for text in TEMPLATE_PATTERN.findall(json.dumps(saved))}
    sentences = {template for template in templates if re.search(r"[a-z]{3}", re.sub(r"\{\w+\}", "", template))}
    assert sentences - load_catalogue("zh").keys() == set()

"""Fuzzing: a mutated saved result either loads and is usable, or raises InputError.

FUZZ_ROUNDS=100 runs a hundred times as many cases.
"""

import copy
import json
import os
import random
from contextlib import suppress

import pytest

import steelyard as sy

pytestmark = pytest.mark.slow

SEEDS = range(int(os.environ.get("FUZZ_ROUNDS", "1")))
DATA = {"x": [1, 2, 3, 4, 5, 6], "y": [1, 2, 2, 5, 4, 7], "g": list("ababab"), "hit": [0, 1, 0, 0, 1, 1]}
OBJECTIVE = sy.Objective(weights="x", weight_kind="precision", units={"y": "cm"})
RESULT_FACTORIES = {
    "formula": lambda: sy.fit(DATA, "y ~ x + g", OBJECTIVE, subject_to=["x <= 1/2"]),
    "exact": lambda: sy.fit(DATA, "y = a*x + b", subject_to=["a == 1"], exact=True),
    "many optima": lambda: sy.fit(DATA, "y ~ x + I(2*x)"),
    "infeasible": lambda: sy.fit(DATA, "y ~ x", subject_to=["x >= 1", "x <= 0"]),
    "median": lambda: sy.fit(DATA, "y ~ x", "absolute"),
    "log-odds": lambda: sy.fit(DATA, "hit ~ x", "log"),
    "separated": lambda: sy.fit(DATA, "hit ~ y + x + g", "log"),
    "curve": lambda: sy.fit(DATA, "y = a*exp(b*x)"),
    "score": lambda: sy.score(DATA, "y", "x", OBJECTIVE, by="g", exact=True),
    "comparison": lambda: sy.compare(DATA, "y", {"A": "x", "B": "x/2 + 2"}, vary="x > 3", by="g"),
    "risk": lambda: sy.risk(DATA, "y", ["x", "x/2 + 2"], independent=True),
    "each": lambda: sy.fit_each(DATA, "y ~ x", ["squared", "absolute"]),
    "groups": lambda: sy.fit(DATA, "y ~ x", by="g"),
    "inversion": lambda: sy.fit(DATA, "y ~ x").invert([3, 4]),
    "samples": lambda: sy.invert(sy.fit(DATA, "y ~ x"), DATA),
    "inspection": lambda: sy.inspect(DATA),
    "verification": lambda: sy.verify(sy.fit(DATA, "y ~ x"), DATA),
    "diff": lambda: sy.diff(sy.fit(DATA, "y ~ x"), sy.score(DATA, "y", "x", "absolute")),
}
REPLACEMENT_VALUES = [
    None,
    True,
    0,
    -1,
    2,
    0.5,
    1e308,
    10**400,
    "",
    "x",
    "inf",
    "nan",
    "1/0",
    "{0}",
    "\ud800",
    [],
    {},
    [[]],
    [0],
]
REPLACEMENT_VALUES += [["column", "z"], ["parameter", "z"], ["+"], {"x": 1}]


def iter_locations(value):
    """Yield every (container, key) in a JSON value, without descending into `wording`."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            if key != "wording":
                yield from iter_locations(value[key])


def mutate_json(rng, text):
    """Delete, duplicate, rename or replace one random item. Return the new JSON and the location of the change."""
    content = json.loads(text)
    locations = list(iter_locations(content))
    targets = locations
    if rng.random() >= 0.9:
        targets = list(iter_locations(content["wording"])) or locations
    container, key = rng.choice(targets)
    draw = rng.random()
    other_container, other_key = rng.choice(locations)
    if draw < 0.2:
        del container[key]
    elif draw < 0.3 and isinstance(container, list):
        container.append(container[key])
    elif draw < 0.3:
        container["z"] = container.pop(key)
    elif draw < 0.85:
        container[key] = rng.choice(REPLACEMENT_VALUES)
    else:
        container[key] = copy.deepcopy(other_container[other_key])
    return json.dumps(content), f"{key} in {str(container)[:200]}"


def iter_operations(result, path):
    """Yield a callable for each use of a loaded result."""
    yield result.to_json
    yield lambda: result.to_text().encode()
    yield lambda: result.to_text("zh")
    yield result._build_figures
    yield lambda: sy.diff(result, result).to_text()
    yield lambda: getattr(sy.load(path, DATA), "ledger", None)
    if result.kind == "fit":
        yield lambda: result.predict_intervals(DATA, weight=1)
        yield lambda: sy.verify(result, DATA).to_text()
        yield lambda: sy.score(DATA, "y", result)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", RESULT_FACTORIES)
def test_mutated_field_loads_or_raises_input_error(name, seed, tmp_path):
    rng = random.Random(seed)
    text = RESULT_FACTORIES[name]().to_json()
    path = tmp_path / "saved.json"
    for _ in range(25):
        content, location = mutate_json(rng, text)
        path.write_text(content)
        try:
            with suppress(sy.InputError):
                for operation in iter_operations(sy.load(path), path):
                    with suppress(sy.InputError):
                        operation()
        except Exception as error:
            error.add_note(f"Changed: {location!a}")
            raise


@pytest.mark.parametrize("seed", SEEDS)
def test_mutated_bytes_load_or_raise_input_error(seed, tmp_path):
    rng = random.Random(seed)
    original = RESULT_FACTORIES["score"]().to_json().encode()
    path = tmp_path / "saved.json"
    for _ in range(100):
        offset = rng.randrange(len(original))
        inserted = rng.randbytes(rng.randrange(3))
        deleted_count = rng.choice([1, 9, 10**6])
        path.write_bytes(original[:offset] + inserted + original[offset + deleted_count :])
        with suppress(sy.InputError):
            sy.load(path).to_text()


@pytest.mark.parametrize("text", ["", "[]", "null", "[" * 100_000, '{"format": 1, "kind": []}', "9" * 5000], ids=len)
def test_other_json_is_rejected(text, tmp_path):
    (tmp_path / "saved.json").write_text(text)
    with pytest.raises(sy.InputError, match="not a saved result"):
        sy.load(tmp_path / "saved.json")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("formula", {"outcome": ["column", "g"]}),
        ("log-odds", {"classes": ["a", "b"]}),
    ],
)
def test_outcome_that_does_not_match_saved_columns_is_rejected(name, changes, tmp_path):
    content = json.loads(RESULT_FACTORIES[name]().to_json())
    content["model"] |= changes
    (tmp_path / "saved.json").write_text(json.dumps(content))
    with pytest.raises(sy.InputError):
        sy.load(tmp_path / "saved.json")

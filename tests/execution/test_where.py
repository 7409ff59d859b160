"""`where=` gives the result of a table that holds only the selected rows, whatever the other rows hold."""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest

import steelyard as sy
from steelyard.data.readers.text import delimited

WHERE = "type == 'Standard'"
PLATE = {
    "type": ["Standard", "Sample", "Standard", "Sample", "Standard", "", "Standard", "Sample", "Sample", "Sample"],
    "conc": [0, "unknown", 1, "unknown", 2, "unknown", 3, "unknown", "unknown", "unknown"],
    "od": [1.5, 0.5, 2.5, "OVRFLW", 2.5, 0.5, 4.5, None, 0.5, "#DIV/0!"],
}
STANDARDS = {"conc": [0, 1, 2, 3], "od": [1.5, 2.5, 2.5, 4.5]}
EXPECTED_PARAMS = [1.4, 0.9]  # the slope is Sxy/Sxx = 4.5/5, through the means (1.5, 2.75)


def write_plate(directory, suffix):
    path = directory / f"plate.{suffix}"
    rows = list(zip(*PLATE.values(), strict=True))
    frame = pl.DataFrame({name: [None if cell is None else str(cell) for cell in PLATE[name]] for name in PLATE})
    if suffix == "xlsx":
        workbook = openpyxl.Workbook()
        for row in [tuple(PLATE), *rows]:
            workbook.active.append(row)
        workbook.save(path)
    elif suffix == "jsonl":
        path.write_text("".join(json.dumps(dict(zip(PLATE, row, strict=True))) + "\n" for row in rows))
    else:
        getattr(frame, f"write_{suffix}")(path)
    return path


def list_selected_rows(data, where):
    return sy.score({**data, "y": np.zeros(4)}, "y", "1", where=where).ledger["row"].to_list()


@pytest.mark.parametrize(
    ("suffix", "first_row"), [(None, 1), ("csv", 2), ("xlsx", 2), ("parquet", 1), ("jsonl", 1)], ids=str
)
def test_other_rows_may_hold_anything(tmp_path, suffix, first_row):
    data = PLATE if suffix is None else write_plate(tmp_path, suffix)
    fit = sy.fit(data, "od ~ conc", where=WHERE, exact=True)
    assert list(fit.params.values()) == pytest.approx(EXPECTED_PARAMS)
    assert (fit.n, fit.dropped, fit.data.where, fit.data.filtered_out) == (4, 0, WHERE, 6)
    assert fit.data.digest == sy.fit(STANDARDS, "od ~ conc").data.digest
    assert fit.ledger["row"].to_list() == [first_row + offset for offset in (0, 2, 4, 6)]
    with pytest.raises(sy.InputError, match=f"'OVRFLW' in row {first_row + 3}"):
        sy.score(data, "od", "1", where="type == 'Sample'", missing="drop")


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("x > 1", [3, 4]),
        ("not x > 1", [1]),
        ("x != 3", [1, 2, 4]),
        ("x > 3 or flag == 'bad'", [2, 4]),
        ("flag != 'bad'", [1, 3, 4]),
        ("flag != 'bad' and mixed < 4", [1, 3]),
        ("is_kept", [1, 4]),
        ("day >= '2026-01-03'", [3, 4]),
    ],
)
def test_condition_with_missing_values(where, expected):
    data = {
        "x": [1, None, 3, 4],
        "flag": ["ok", "bad", None, "ok"],
        "mixed": [1, "text", 3, 4],
        "is_kept": [True, False, False, True],
        "day": np.arange("2026-01-01", "2026-01-05", dtype="datetime64[D]"),
    }
    assert list_selected_rows(data, where) == expected


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("type == 'Standrd'", "Did you mean"),
        ("typ == 'Standard'", "no column typ"),
        ("type = 'Standard'", "write =="),
        ("od > 1", "'OVRFLW' in row 4"),
        ("type == 'Standard' and od > 99", "No row satisfies"),
        ("od", "must be true or false"),
        ("", "where takes a condition"),
        ([True] * 10, "where takes a condition"),
    ],
)
def test_invalid_condition_is_rejected(where, message):
    with pytest.raises(sy.InputError, match=message):
        sy.fit(PLATE, "od ~ conc", where=where)


def test_unit_conversion_is_rejected():
    data, objective = {"a": [1, 2000], "b": [1, 1], "y": [0, 0]}, sy.Objective(units={"a": "mm", "b": "m"})
    assert sy.score(data, "y", "1", objective, where="a > 5 and b > 0").n == 1
    with pytest.raises(sy.InputError, match="different units"):
        sy.score(data, "y", "1", objective, where="a > b")


def test_postcodes_stay_categorical():
    data = {"code": ["10115", "20095", "10115", "80331"], "y": [1, 2, 3, 9]}
    assert list(sy.fit(data, "y ~ code", where="y < 9").model.levels) == ["code"]


def test_arrays_stay_aligned():
    weights = [1, -1, 2, None, 3, np.inf, 4, 0, 0, 0]
    result = sy.score(PLATE, "od", np.arange(10.0), sy.Objective("absolute", weights), where=WHERE)
    assert result.value == pytest.approx((1 * 1.5 + 2 * 0.5 + 3 * 1.5 + 4 * 1.5) / 10)
    assert sy.score(PLATE, "od", np.array(STANDARDS["od"]), where=WHERE).value == 0
    with pytest.raises(sy.InputError, match="indexes"):
        sy.score(pd.DataFrame(PLATE), "od", pd.Series(range(10))[::-1], where=WHERE)


def test_saved_result_remembers_condition(tmp_path):
    data, path = write_plate(tmp_path, "csv"), tmp_path / "result.json"
    sy.fit(data, "od ~ conc", where=WHERE).save(path)
    assert sy.verify(path, data).ok
    assert sy.verify(path, STANDARDS, where=None).ok
    assert not sy.verify(path, data, where=f"{WHERE} and conc > 0").ok
    for result in (
        sy.load(path),
        sy.score(data, "od", "conc", where=WHERE),
        sy.compare(data, "od", ["conc", "conc + 1"], where=WHERE),
    ):
        result.save(tmp_path / "copy.json")
        assert set(sy.load(tmp_path / "copy.json", data).ledger["row"]) == {2, 4, 6, 8}


def test_every_call_states_condition(tmp_path):
    fit = sy.fit(STANDARDS, "od ~ conc")
    results = [
        sy.fit(PLATE, "od ~ conc", where=WHERE),
        sy.fit(PLATE, "od ~ conc", by="type", where=WHERE),
        sy.fit_each(PLATE, "od ~ conc", ["squared", "absolute"], where=WHERE),
        sy.score(PLATE, "od", fit, where=WHERE),
        sy.compare(PLATE, "od", ["conc", "conc + 1"], where=WHERE),
        sy.risk(PLATE, "od", ["conc", "od ~ 1"], folds=2, where=WHERE),
        sy.simulate(PLATE, "od", "od ~ 1", sizes=[3], repeats=10, fits=2, where=WHERE),
        sy.invert(fit, PLATE, where=WHERE),
        sy.inspect(PLATE, where=WHERE),
    ]
    for result in results:
        assert f"{WHERE} were used: 4 of 10, leaving out 6" in result.to_text(width=200), result.kind
        assert "10 行中的 4 行" in result.to_text(lang="zh", width=200), result.kind


def test_predict_keeps_rows_aligned_and_ignores_condition_of_fit():
    fit = sy.fit(PLATE, "od ~ conc", where=WHERE)
    assert fit.predict({"conc": [10]}) == pytest.approx([10.4])
    predictions = fit.predict(PLATE, where=WHERE)
    assert np.flatnonzero(np.isfinite(predictions)).tolist() == [0, 2, 4, 6]
    assert fit.predict_intervals(PLATE, where=WHERE)["row"].to_list() == [1, 3, 5, 7]


def test_unseen_category_in_other_rows_is_ignored():
    data = {"g": ["a", "b", "a", "b", "c"], "y": [1, 2, 3, 4, 5]}
    assert sy.score(data, "y", sy.fit(data, "y ~ g", where="g != 'c'"), where="g != 'c'").value == pytest.approx(1)


def test_key_join_ignores_other_records():
    data = {"id": ["a", "b", "c"], "y": [1, 2, 3]}
    candidates = {"A": {"id": ["c", "b", "a"], "p": [4, None, 1]}, "B": {"id": ["a", "c"], "p": [3, 3]}}
    result = sy.compare(data, "y", candidates, key="id", where="y != 2")
    assert [(entry.name, entry.value) for entry in result.ranking] == [("A", 0.5), ("B", 2)]


def test_long_table_is_filtered_before_pivoting(tmp_path):
    data = {"id": [1, 1, 1, 2, 2], "source": list("ABCAB"), "y": [1, 1, 1, 2, 2], "p": [1, 2, "text", 2, 4]}
    result = sy.compare(data, "y", "p", key="id", long="source", where="source != 'C'")
    assert [entry.value for entry in result.ranking] == [0, 2.5]
    assert result.data.filtered_out == 1
    result.save(tmp_path / "result.json")
    assert sy.load(tmp_path / "result.json", data).ledger.height == 4


def test_task_file_accepts_where_and_by(tmp_path):
    write_plate(tmp_path, "csv")
    task = f'command = "score"\ndata = "plate.csv"\nactual = "od"\npredicted = "conc"\nwhere = "{WHERE}"\n'
    (tmp_path / "task.toml").write_text(task + 'by = ["type", "conc > 1"]')
    groups = sy.run(tmp_path / "task.toml").groups
    assert [(group.name, group.value) for group in groups] == [("Standard, false", 2.25), ("Standard, true", 1.25)]


@pytest.mark.slow
def test_streamed_files_on_executor(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_IN_MEMORY_BYTES", 1 << 16)
    index = np.arange(80_000)
    is_selected = index % 7 != 3
    cells = np.where(is_selected, index.astype(str), "failed")
    frame = pl.DataFrame({"status": np.where(is_selected, "ok", "bad"), "x": index % 2, "y": cells})
    frame[:40_000].write_csv(tmp_path / "a.csv")
    frame[40_000:].write_csv(tmp_path / "b.csv")
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        result = sy.score(tmp_path / "*.csv", "y", index + 2.0, by="x > 0", where="status == 'ok'", executor=executor)
    assert (result.n, result.value) == (is_selected.sum(), 4)
    assert [group.n for group in result.groups] == np.bincount(index[is_selected] % 2).tolist()


def test_risk_applies_saved_condition_to_training_data(tmp_path):
    data = {"id": np.arange(40), "y": np.random.default_rng(0).normal(size=40)}
    sy.fit(data, "y ~ 1", where="id < 25").save(tmp_path / "fit.json")
    assert sy.risk(data, "y", [tmp_path / "fit.json"], id="id", fitted_on=data).n_judged == 15


def test_every_prediction_method_checks_the_labels_in_where():
    data = {"x": [1, 2, 3, 4, 5, 6], "y": [1, 2.2, 4, 5.1, 5, 6.3], "g": list("uuuvvv")}
    fit, fits = sy.fit(data, "y = a*x + b*(g == 'v')"), sy.fit(data, "y ~ x", by="g")
    new_rows = {"x": [1, 2], "g": ["u", "u"]}  # The model's own label may be absent.
    for predict in (fit.predict, fit.predict_intervals, fits.predict):
        assert len(predict(new_rows, where="g != 'v'", absent_labels="allow")) == len(predict(new_rows)) == 2
        with pytest.raises(sy.InputError, match='No row has the label "U"'):
            predict(new_rows, where="g != 'U'")

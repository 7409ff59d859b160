"""The middle of a long worksheet is read by columns, which must give the same result as reading it by rows."""

import datetime
import random

import pytest
import xlsxwriter
from data.reading import read_columns

import steelyard as sy
from steelyard.data.readers.workbook import sheet

COLUMN_NAMES = ["g", "x", "y", "day", "code", "elapsed"]


def generate_record(rng):
    day = datetime.date(2020, 1, 1) + datetime.timedelta(rng.randrange(999))
    elapsed = datetime.timedelta(seconds=rng.randrange(-9999, 200_000))
    return [rng.choice("abc"), rng.random(), rng.randrange(-3, 9), day, rng.randrange(3), elapsed]


def insert_rows(*new_rows):
    def apply_edit(rows, row_index):
        rows[row_index:row_index] = new_rows

    return apply_edit


def insert_row(*cells):
    return insert_rows(list(cells))


def replace_cell(column_name, value):
    def apply_edit(rows, row_index):
        rows[row_index][COLUMN_NAMES.index(column_name)] = value

    return apply_edit


def append_unlabelled_total(rows, _row_index):
    totals = [sum(row[column] for row in rows[1:]) for column in (1, 2)]
    rows.append(["", *totals])


def append_distant_footnote(rows, _row_index):
    blank_rows = [[" "]] * 200
    rows.extend([*blank_rows, ["Source: own data."], *blank_rows])


EDITS = {
    "none": lambda rows, row_index: None,
    "blank row": insert_row(),
    "more blank rows than a batch": insert_rows(*[[]] * 130),
    "more comments than a batch": insert_rows(*[["# recalibrated"]] * 130),
    "comment": insert_row("# recalibrated"),
    "comment with numbers": insert_row("# spare", 1, 2, "", 0),
    "repeated header": insert_row(*COLUMN_NAMES),
    "subtotal": insert_row("小计", 1, 2, "", 0),
    "ambiguous total": insert_row("Total", 1, 2, "", 0),
    "unlabelled total": append_unlabelled_total,
    "footnote after blank rows": append_distant_footnote,
    "empty cell": replace_cell("x", ""),
    "label among codes": replace_cell("code", "x"),
    "NA": replace_cell("x", "NA"),
    "number as text": replace_cell("x", "1,5"),
    "censored value": replace_cell("x", "<0.5"),
    "boolean": replace_cell("y", True),
    "date as text": replace_cell("day", "31/12/2021"),
    "number among dates": replace_cell("day", 44_000),
    "empty duration": replace_cell("elapsed", ""),
    "word among durations": replace_cell("elapsed", "late"),
    "error among labels": replace_cell("g", "#N/A"),
    "near-duplicate label": replace_cell("g", "A"),
}


def read_columns_or_error(path, **options):
    try:
        columns = read_columns(path, ("x", "y", "day", "elapsed"), ("g", "code"), **options)
    except sy.InputError as error:
        return str(error)
    return columns | {"notes": sorted(columns["notes"].split())}


@pytest.mark.parametrize("edit_name", EDITS)
def test_reading_by_columns_matches_reading_by_rows(edit_name, tmp_path, monkeypatch):
    rng = random.Random(edit_name)
    rows = [COLUMN_NAMES, *(generate_record(rng) for _ in range(900))]
    EDITS[edit_name](rows, rng.randrange(370, 460))
    path = tmp_path / "long.xlsx"
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as workbook:
        worksheet = workbook.add_worksheet()
        time_format = workbook.add_format({"num_format": "h:mm:ss"})
        for row_index, cells in enumerate(rows):
            worksheet.write_row(row_index, 0, cells[:-1])
            for value in cells[-1:]:
                worksheet.write(
                    row_index, len(cells) - 1, value, time_format if isinstance(value, datetime.timedelta) else None
                )
    for options in ({"exact": True, "totals": "skip"}, {"skip_rows": [450], "last_row": 850}, {}):
        monkeypatch.setattr(sheet, "BATCH_ROWS", 10_000)
        by_rows = read_columns_or_error(path, **options)
        monkeypatch.setattr(sheet, "BATCH_ROWS", 60)
        by_columns = read_columns_or_error(path, **options)
        assert by_columns == by_rows
    if edit_name == "none":
        assert by_columns["x"] == pytest.approx([row[1] for row in rows[1:]], rel=1e-15)


@pytest.mark.parametrize("blank_index", [*range(358, 362), *range(418, 422), *range(496, 500)])
def test_a_second_table_is_found_at_the_boundary_of_a_section(blank_index, tmp_path, monkeypatch):
    monkeypatch.setattr(sheet, "BATCH_ROWS", 60)
    rows = [["x", "y"], *([index, index % 7] for index in range(797))]
    insert_rows([], ["x", "y"])(rows, blank_index)
    path = tmp_path / "long.xlsx"
    with xlsxwriter.Workbook(path) as workbook:
        worksheet = workbook.add_worksheet()
        for row_index, cells in enumerate(rows):
            worksheet.write_row(row_index, 0, cells)
    with pytest.raises(sy.InputError, match="second table"):
        read_columns(path, ("x", "y"))

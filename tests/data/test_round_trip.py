"""Property tests: a random table is read back unchanged from every format and dialect.

Set FUZZ_ROUNDS to the number of seeds to run. The default is 3.
"""

import csv
import datetime
import gzip
import io
import json
import os
import random
from xml.sax.saxutils import escape

import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.reading import read_columns
from data.workbook_writers import Formatted, Sheet, write_ods, write_xls, write_xlsb, write_xlsx

from steelyard.data.readers.text import delimited

SEEDS = range(int(os.environ.get("FUZZ_ROUNDS", "3")))
EPOCH = datetime.datetime(1970, 1, 1)
WORKBOOK_EPOCH = datetime.datetime(1899, 12, 30)
ONE_DAY = datetime.timedelta(days=1)
LABEL_COLUMNS = ("label", "code")
TEMPORAL_COLUMNS = ("day", "timestamp", "duration")
CHINESE_WORDS = ["对照组样品", "高剂量处理"]
WORDS = [*CHINESE_WORDS, "control", "two\nlines", 'a 5" disk', "a, b; c", "a|b\tc", "café", "<&>", "O'Neil"]
CODES = ["1.1", "1.10", "1.2", "2.50", "007", "7", "1e3", "1000"]


def generate_table(rng, row_count=None, column_count=None):
    """Return columns of Python values in random order, with None for missing values."""
    row_count = row_count or rng.choice([3, 6, 40, 200])
    generators = {
        "label": lambda: rng.choice([*WORDS, "NA"]),
        "code": lambda: rng.choice(CODES),
        "count": lambda: rng.randint(-(10**9), 10**9),
        "value": lambda: float(f"{rng.gauss(0, 1):.6f}e{rng.choice([0, 0, 0, 4, -12, 20])}"),
        "day": lambda: datetime.date(1950, 1, 1) + rng.randrange(40_000) * ONE_DAY,
        "timestamp": lambda: EPOCH + datetime.timedelta(seconds=rng.randrange(2 * 10**9)),
        "duration": lambda: datetime.timedelta(seconds=rng.randrange(300_000)),
    }
    table = {}
    for name in rng.sample(list(generators), column_count or rng.randint(2, len(generators))):
        missing_rate = rng.choice([0, 0.1]) if table else 0  # a row of only missing values would be a blank row
        table[name] = [None if rng.random() < missing_rate else generators[name]() for _ in range(row_count)]
    return table


def iter_rows(table):
    return zip(*table.values(), strict=True)


def convert_to_days(value, epoch=EPOCH):
    """Convert a date, timestamp or duration to days. Return any other value unchanged."""
    if isinstance(value, datetime.date):
        value = datetime.datetime.fromisoformat(value.isoformat()) - epoch
    return value / ONE_DAY if isinstance(value, datetime.timedelta) else value


def assert_table_is_read(source, table, **options):
    label_names = [name for name in table if name in LABEL_COLUMNS]
    columns = read_columns(source, [name for name in table if name not in label_names], label_names, **options)
    for name, expected in table.items():
        if name in TEMPORAL_COLUMNS:
            expected = pytest.approx(list(map(convert_to_days, expected)), abs=1e-10)
        assert columns[name] == expected, name


def format_cell(value, decimal_mark=".", date_format="%Y-%m-%d"):
    match value:
        case float():
            return repr(value).replace(".", decimal_mark)
        case datetime.datetime():
            return value.strftime(f"{date_format} %H:%M:%S")
        case datetime.date():
            return value.strftime(date_format)
        case datetime.timedelta():
            minutes, seconds = divmod(int(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return value


def format_delimited(table, rng, delimiter=",", decimal_mark="."):
    date_format = rng.choice(["%Y-%m-%d", "%Y/%m/%d", "%d %b %Y"])
    line_end = rng.choice(["\n", "\r\n", "\r"])
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_STRINGS])
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=line_end, quoting=quoting)
    writer.writerow(table)
    writer.writerows([format_cell(value, decimal_mark, date_format) for value in row] for row in iter_rows(table))
    return text.getvalue().removesuffix(rng.choice(["", line_end]))


def compress_at_random(content, rng):
    return gzip.compress(content) if rng.random() < 0.3 else content


@pytest.mark.usefixtures("small_and_large_file")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
@pytest.mark.parametrize(
    ("delimiter", "decimal_mark"),
    [(",", "."), (",", ","), (";", "."), (";", ","), ("\t", "."), ("\t", ","), ("|", ".")],
)
def test_delimited_text(write_file, delimiter, decimal_mark, encoding, seed):
    rng = random.Random(f"{seed} {delimiter} {decimal_mark} {encoding}")
    table = generate_table(rng)
    content = format_delimited(table, rng, delimiter, decimal_mark).encode(encoding)
    # Without Chinese text, the GB18030 bytes of "café" are also valid cp1252.
    is_detectable = encoding != "gb18030" or set(CHINESE_WORDS) <= set(table.get("label", CHINESE_WORDS))
    path = write_file(compress_at_random(content, rng))
    assert_table_is_read(path, table, encoding=None if is_detectable else encoding)


@pytest.mark.usefixtures("small_and_large_file")
@pytest.mark.parametrize("seed", SEEDS)
def test_german_spreadsheet_export(write_file, seed):
    rng = random.Random(seed)
    table = generate_table(rng, row_count=40, column_count=7)
    table["label"] = rng.choices(["Größe", "Prüfung", "Köln", "5 µg Lösung", "NA"], k=40)
    assert_table_is_read(write_file(format_delimited(table, rng, ";", ","), encoding="cp1252"), table)


@pytest.mark.slow
@pytest.mark.parametrize("excess_bytes", [0, 1])
def test_delimited_text_at_bulk_reader_threshold(write_file, excess_bytes):
    rng = random.Random(0)
    table = generate_table(rng, delimited.MAX_IN_MEMORY_BYTES // 110, column_count=7)
    content = format_delimited(table, rng).encode()
    assert len(content) < delimited.MAX_IN_MEMORY_BYTES
    blank_lines = b"\n" * (delimited.MAX_IN_MEMORY_BYTES + excess_bytes - len(content))
    assert_table_is_read(write_file(content + blank_lines), table)


@pytest.mark.usefixtures("small_and_large_file")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_array", [False, True])
@pytest.mark.parametrize("omits_missing", [False, True])
def test_json(write_file, omits_missing, is_array, seed):
    rng = random.Random(f"{seed} {is_array} {omits_missing}")
    table = generate_table(rng)
    records = [
        {name: value for name, value in zip(table, row, strict=True) if value is not None or not omits_missing}
        for row in iter_rows(table)
    ]
    encode = json.JSONEncoder(default=format_cell, ensure_ascii=rng.random() < 0.5).encode
    text = encode(records) if is_array else rng.choice(["\n", "\r\n"]).join(map(encode, records))
    content = text.encode(rng.choice(["utf-8", "utf-8-sig"]))
    assert_table_is_read(write_file(compress_at_random(content, rng), "table.json"), table)


def convert_to_serial_cell(value):
    if isinstance(value, datetime.date):
        return Formatted(convert_to_days(value, WORKBOOK_EPOCH), "yyyy-mm-dd")
    return Formatted(value / ONE_DAY, "[h]:mm") if isinstance(value, datetime.timedelta) else value


def convert_to_ods_cell(value):
    if isinstance(value, datetime.date):
        return f'<table:table-cell office:value-type="date" office:date-value="{value.isoformat()}"/>'
    return escape(value).replace("\n", "</text:p><text:p>") if isinstance(value, str) else convert_to_serial_cell(value)


def write_sheet(write_workbook, convert_cell):
    def write_table(table, path):
        write_workbook(path, Sheet([list(table), *(list(map(convert_cell, row)) for row in iter_rows(table))]))

    return write_table


def write_with_openpyxl(table, path):
    workbook = openpyxl.Workbook()
    for row in [list(table), *iter_rows(table)]:
        workbook.active.append(row)
    workbook.save(path)


BINARY_WRITERS = {
    "xlsx": write_sheet(write_xlsx, convert_to_serial_cell),
    "xlsb": write_sheet(write_xlsb, convert_to_serial_cell),
    "xls": write_sheet(write_xls, convert_to_serial_cell),
    "ods": write_sheet(write_ods, convert_to_ods_cell),
    "openpyxl": write_with_openpyxl,
    "arrow-parquet": lambda table, path: pq.write_table(pa.table(table), path, row_group_size=32),
    "polars-parquet": lambda table, path: pl.DataFrame(table).write_parquet(path),
    "pandas-parquet": lambda table, path: pd.DataFrame(table).to_parquet(path),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("writer_name", BINARY_WRITERS)
def test_workbook_and_parquet(tmp_path, writer_name, seed):
    rng = random.Random(f"{seed} {writer_name}")
    table = generate_table(rng)
    path = tmp_path / "table"
    BINARY_WRITERS[writer_name](table, path)
    path.write_bytes(compress_at_random(path.read_bytes(), rng))
    assert_table_is_read(path, table)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("convert_table", [dict, pd.DataFrame, pl.DataFrame, pa.table], ids=lambda f: f.__module__)
def test_in_memory(convert_table, seed):
    table = generate_table(random.Random(seed))
    assert_table_is_read(convert_table(table), table)

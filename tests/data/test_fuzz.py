"""Mutation fuzzing: reading a corrupted file must return records or raise InputError, and nothing else."""

import gzip
import io
import random
import zipfile
from contextlib import suppress

import openpyxl
import polars as pl
import pytest
from data.reading import read_columns

from steelyard.data.opening import open_table
from steelyard.errors import InputError

pytestmark = pytest.mark.slow

TOKENS = [
    *",;\t|\"'#%$()-.:/\\{}[] \n\r\0\x1f\ufeff\u2028，²٣",
    *("\r\n", "\n\n", '""', "sep=;\n", "Total", "合计", "Mean", "mg/L", "NA", "<0.5", "#DIV/0!", "null", "true", "inf"),
    *("1e999", "1,234", "1/0", "9" * 400, "03/04/2026", "0000-00-00", "9999-12-31 23:59-12", "\\ud800", "g,x,y\n"),
]
OPTIONS = [
    *[{}] * 12,  # weighted so that about half of the cases use no option
    *({"header_row": row} for row in (0, 2, 70)),
    *({"last_row": row} for row in (1, 3, 70)),
    *({"totals": "skip"}, {"totals": "keep"}, {"skip_rows": [1, 2]}, {"decimal": ","}, {"date_order": "mdy"}),
    *({"delimiter": "space"}, {"delimiter": "，"}, {"encoding": "utf-16"}, {"encoding": "cp1252"}),
]


def generate_frame(rng):
    rows = range(rng.choice([1, 4, 150]))
    columns = {
        "g": [rng.choice(["a", "乙", "c d"]) for _ in rows],
        "day": [f"2026-03-{row % 28 + 1:02}" for row in rows],
        "x": list(rows),
        "y": [round(rng.gauss(0, 9), 2) for _ in rows],
    }
    return pl.DataFrame(columns).select(rng.choice([["x", "y"], ["y"], list(columns)]))


def mutate_bytes(content, rng):
    """Apply random insertions, deletions and replacements."""
    for _ in range(rng.choice([1, 1, 2, 8])):
        offset = rng.choice([0, len(content), *(rng.randint(0, len(content)) for _ in range(6))])
        inserted = rng.choice([b"", rng.randbytes(1), *(rng.choice(TOKENS).encode() for _ in range(6))])
        deleted_length = rng.choice([0, 1, len(inserted), len(inserted), 9])
        content = content[:offset] + inserted + content[offset + deleted_length :]
    return content


def generate_delimited(rng):
    return mutate_bytes(generate_frame(rng).write_csv(separator=rng.choice(",;\t ")).encode(), rng)


def generate_random_tokens(rng):
    return "".join(rng.choices([*TOKENS, *"xy123,,,\n\n\n" * 3], k=rng.choice([3, 30, 300]))).encode()


def generate_json(rng):
    serialize = rng.choice([pl.DataFrame.write_ndjson, pl.DataFrame.write_json])
    return mutate_bytes(serialize(generate_frame(rng)).encode(), rng)


def generate_gzip(rng):
    return mutate_bytes(gzip.compress(generate_frame(rng).write_csv().encode(), mtime=0), rng)


def generate_parquet(rng):
    file = io.BytesIO()
    generate_frame(rng).write_parquet(file, compression="uncompressed")
    content = bytearray(file.getvalue())
    for _ in range(rng.choice([1, 3])):
        content[rng.randrange(len(content))] = rng.choice([0, 1, 2, 4, 255, rng.randrange(256)])
    return bytes(content)


def generate_workbook(rng):
    workbook = openpyxl.Workbook()
    frame = generate_frame(rng)[:6]
    for row in [frame.columns, *frame.rows()]:
        cells = [rng.choice([None, "Total", "=A1", True]) if rng.random() < 0.1 else cell for cell in row]
        workbook.active.append(cells)
    workbook.active.merge_cells(rng.choice(["A2:A3", "A1:B1", "F9:F12"]))
    original = io.BytesIO()
    workbook.save(original)
    mutated = io.BytesIO()
    target_member = rng.choice(["xl/worksheets/sheet1.xml", "xl/workbook.xml", None])
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(mutated, "w") as destination:
        for name in source.namelist():
            content = source.read(name)
            if name == "docProps/core.xml":
                content = b""  # its timestamp would make the bytes nondeterministic
            elif name == target_member:
                content = mutate_bytes(content, rng)
            destination.writestr(zipfile.ZipInfo(name), content)
    return mutated.getvalue() if target_member else mutate_bytes(mutated.getvalue(), rng)


def read_in_every_mode(path, options):
    with suppress(InputError):
        for name in open_table(path, options).column_names[-3:]:
            for numbers, labels, exact in ([name], [], False), ([name], [], True), ([], [name], False):
                with suppress(InputError):
                    columns = read_columns(path, numbers, labels, exact, **options)
                    assert len(columns[name]) == len(columns["rows"])
                    assert columns["rows"] == sorted(set(columns["rows"]))


REGRESSION_SEEDS = {generate_parquet: [99, 627, 1401], generate_workbook: [604]}


@pytest.mark.usefixtures("small_and_large_file")
@pytest.mark.parametrize(
    "generate_content",
    [generate_delimited, generate_random_tokens, generate_json, generate_gzip, generate_parquet, generate_workbook],
)
def test_corrupted_file_raises_only_input_error(write_file, generate_content):
    for seed in [*range(15), *REGRESSION_SEEDS.get(generate_content, ())]:
        rng = random.Random(seed)
        path = write_file(generate_content(rng), f"seed-{seed}")
        options = {} if generate_content is generate_parquet else rng.choice(OPTIONS)
        read_in_every_mode(path, options)

"""A fit from JSON Lines or a workbook, against only reading the file with the library that steelyard uses for it."""

import zipfile
from functools import partial

import numpy as np
from bench_files import CACHE_DIRECTORY
from harness import Benchmark
from workloads import generate_heavy_tailed

COLUMN_NAMES = [*(f"x{index}" for index in range(9)), "y"]
TARGET_SPEEDUP = 1 / 1.25
ODS_CELL = '<table:table-cell office:value-type="float" office:value="{0}"><text:p>{0:.3f}</text:p></table:table-cell>'
ODS_TEXT_CELL = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'


def format_ods_cell(value):
    return ODS_CELL.format(value) if isinstance(value, float | int) else ODS_TEXT_CELL.format(value or "")


def write_ods(frame, path):
    rows = [frame.columns, *frame.iter_rows()]
    xml = "".join(f"<table:table-row>{''.join(map(format_ods_cell, row))}</table:table-row>" for row in rows)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<office:body><table:table table:name="a">{xml}</table:table></office:body>')


def ensure_data_file(suffix, row_count):
    import polars as pl

    path = CACHE_DIRECTORY / f"{row_count}-readers.{suffix}"
    if not path.exists():
        frame = pl.DataFrame(np.column_stack([*generate_heavy_tailed(row_count, 9).values()]), schema=COLUMN_NAMES)
        writers = {"jsonl": pl.DataFrame.write_ndjson, "xlsx": pl.DataFrame.write_excel, "ods": write_ods}
        path.parent.mkdir(exist_ok=True)
        temporary_path = path.with_stem("incomplete")
        writers[suffix](frame, temporary_path)
        temporary_path.replace(path)
    return path


def setup_steelyard(suffix, row_count):
    import steelyard as sy

    path = ensure_data_file(suffix, row_count)
    return lambda: sy.fit(path, "y ~ " + " + ".join(COLUMN_NAMES[:-1])).n


def read_json_lines(path):
    import msgspec

    content = path.read_bytes()
    names = msgspec.json.decode(content[: content.index(b"\n")])
    return msgspec.json.Decoder(msgspec.defstruct("Row", list(names), gc=False)).decode_lines(content)


def setup_msgspec(suffix, row_count):
    import msgspec

    path = ensure_data_file(suffix, row_count)
    decoder = msgspec.json.Decoder(msgspec.defstruct("Row", [(name, float) for name in COLUMN_NAMES], gc=False))
    return lambda: len(decoder.decode_lines(path.read_bytes()))


def read_workbook(path):
    from python_calamine import CalamineWorkbook

    return CalamineWorkbook.from_path(path).get_sheet_by_index(0).to_python()


def setup_calamine(suffix, row_count):
    path = ensure_data_file(suffix, row_count)
    return lambda: len(read_workbook(path)) - 1


BENCHMARKS = [
    Benchmark(
        f"{suffix} file to fit, {row_count:,} × {len(COLUMN_NAMES)}",
        f"{library}, reading alone",
        TARGET_SPEEDUP,
        partial(setup_steelyard, suffix, row_count),
        partial(setup_library, suffix, row_count),
        peer_is_dependency=True,
    )
    for suffix, row_count, library, setup_library in (
        ("jsonl", 1_000_000, "msgspec", setup_msgspec),
        ("xlsx", 100_000, "calamine", setup_calamine),
        ("ods", 100_000, "calamine", setup_calamine),
    )
]

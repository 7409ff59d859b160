"""Streamed files: parsed once, in bounded memory, with a progress bar and clean cancellation."""

import gc
import gzip
import os
import re
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import CancelledError

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from data.reading import read_columns

import steelyard as sy
from steelyard.data import threads
from steelyard.data.block_cache import block_cache
from steelyard.data.opening import open_table
from steelyard.data.readers import dispatch
from steelyard.data.readers.text import spans
from steelyard.data.table import ColumnRequest
from steelyard.execution.dataset import Dataset

pytestmark = pytest.mark.slow


def generate_frame(row_count):
    rng = np.random.default_rng(0)
    groups = ["ab"[index % 2] for index in range(row_count - 1)] + ["late"]
    return pl.DataFrame({"g": groups, "x": rng.normal(size=row_count), "y": rng.normal(size=row_count)})


@pytest.mark.usefixtures("small_spans")
@pytest.mark.parametrize("max_memory_bytes", [0, 1 << 30])
@pytest.mark.parametrize("column_names", ["xy", "gxy"])
def test_large_csv_is_parsed_once(tmp_path, monkeypatch, max_memory_bytes, column_names):
    frame = generate_frame(3000)
    frame.select(*column_names).write_csv(tmp_path / "t.csv")
    parsed_spans = []
    read_frame = spans._read_frame

    def record_call(data, *args, **kwargs):
        parsed_spans.append(data)
        return read_frame(data, *args, **kwargs)

    monkeypatch.setattr(spans, "_read_frame", record_call)
    monkeypatch.setattr(block_cache, "max_memory_bytes", max_memory_bytes)
    dataset = Dataset(open_table(tmp_path / "t.csv", {}), ColumnRequest(("x", "y")))
    for _ in range(3):
        assert dataset.map_reduce(lambda block: block.numbers["x"].tolist()) == frame["x"].to_list()
    assert len(parsed_spans) == len(set(parsed_spans)) > 20


@pytest.mark.usefixtures("small_spans")
@pytest.mark.parametrize("writer", ["write_csv", "write_ndjson", "write_parquet"])
def test_category_in_last_row_only_is_found(tmp_path, writer):
    getattr(generate_frame(3000), writer)(tmp_path / "t")
    groups = sy.score(tmp_path / "t", "y", "x", by="g").groups
    assert [(group.name, group.n) for group in groups] == [("a", 1500), ("b", 1499), ("late", 1)]


@pytest.mark.usefixtures("small_spans")
@pytest.mark.parametrize("writer", ["write_csv", "write_ndjson"])
def test_glob_of_gzip_files_releases_samples(tmp_path, monkeypatch, writer):
    monkeypatch.setattr(dispatch, "_MAX_SAMPLED_BYTES", -1)
    frame = generate_frame(3000)
    for index, frame_slice in enumerate(frame.iter_slices(150)):
        text = getattr(frame_slice, writer)()
        (tmp_path / f"{index:02}.gz").write_bytes(gzip.compress(text.encode()))
    columns = read_columns(tmp_path / "*.gz", ["x"], ["g"])
    assert (columns["x"], columns["g"]) == (frame["x"].to_list(), frame["g"].to_list())
    table = open_table(tmp_path / "*.gz", {})
    assert table.get_column_kind("g") == "text"
    assert not any(source.sample for source in table.sources)


def test_large_row_group_streams_to_ledger_in_bounded_memory(tmp_path, monkeypatch):
    row_count = 3_000_000
    x = np.arange(row_count, dtype=float)
    pl.DataFrame({"x": x, "y": x + 1}).write_parquet(
        tmp_path / "t.parquet", row_group_size=row_count, compression="lz4"
    )
    monkeypatch.setattr(block_cache, "max_memory_bytes", 0)
    monkeypatch.setattr("steelyard.execution.executor.get_cpu_count", lambda: 2)
    result = sy.score(tmp_path / "t.parquet", "y", "x")
    peak_bytes = 0
    tracemalloc.start()
    try:
        ledger_row_count = 0
        for ledger_frame in result._iter_ledger_frames():
            assert ledger_frame["row"][0] == ledger_row_count + 1
            ledger_row_count += len(ledger_frame)
            peak_bytes = max(peak_bytes, tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes())
    finally:
        tracemalloc.stop()
    assert (result.value, ledger_row_count) == (1, row_count)
    assert peak_bytes < 2 * x.nbytes * 0.75


def test_cache_entry_is_evicted_when_table_is_collected(tmp_path):
    generate_frame(100).write_parquet(tmp_path / "t.parquet")
    gc.collect()
    keys_before = set(block_cache._entries)
    result = sy.score(tmp_path / "t.parquet", "y", "x")
    assert set(block_cache._entries) - keys_before
    del result
    gc.collect()
    assert set(block_cache._entries) <= keys_before


def test_file_modified_between_passes_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(block_cache, "max_memory_bytes", 0)
    generate_frame(100).write_parquet(tmp_path / "t.parquet")
    result = sy.score(tmp_path / "t.parquet", "y", "x")
    generate_frame(101).write_parquet(tmp_path / "t.parquet")
    with pytest.raises(sy.InputError, match="has changed"):
        result.write_ledger(tmp_path / "ledger.csv")
    assert os.listdir(tmp_path) == ["t.parquet"]


@pytest.mark.skipif(threads.get_cpu_count() < 2, reason="needs two concurrent tasks")
def test_closing_result_iterator_cancels_running_tasks():
    started = threading.Event()
    cancelled = threading.Event()

    def run_task(item):
        if item == 0:
            return started.wait(30)
        started.set()
        try:
            for _ in range(3000):
                threads.raise_if_cancelled()
                time.sleep(0.01)
        except CancelledError:
            cancelled.set()

    results = threads.map_on_threads(run_task, [0, 1])
    next(results)
    results.close()
    assert cancelled.wait(30)


@pytest.fixture(scope="module")
def large_parquet_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "t.parquet"
    generate_frame(1_000_000).write_parquet(path, row_group_size=1 << 15)
    return path


@pytest.mark.skipif(os.name != "posix", reason="needs a terminal and signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_signal_during_progress_bar_leaves_no_files(large_parquet_path, tmp_path, signal_name):
    signal_number = signal.Signals[signal_name]
    master_fd, slave_fd = os.openpty()
    command = [sys.executable, "-m", "steelyard", "score", large_parquet_path, "y", "x", "--ledger", "out.xlsx"]
    process = subprocess.Popen(
        [*command, "--where", "x > 1"],  # The bar waits for the first block, which this shortens.
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path), "TERM": "xterm"},
        stdout=subprocess.PIPE,
        stderr=slave_fd,
        preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL),
    )
    os.close(slave_fd)
    terminal_output = b""
    while not (re.search(rb"Working through \d{3},\d{3} rows", terminal_output) and os.listdir(tmp_path)):
        terminal_output += os.read(master_fd, 4096)
    process.send_signal(signal_number)
    standard_output, _ = process.communicate(timeout=60)
    terminal_output += os.read(master_fd, 1 << 16)
    os.close(master_fd)
    assert (process.returncode, standard_output, os.listdir(tmp_path)) == (128 + signal_number, b"", [])
    assert b"Traceback" not in terminal_output
    assert terminal_output.rfind(b"\x1b[?25h") > terminal_output.rfind(b"\x1b[?25l"), "the cursor must be restored"


@pytest.mark.usefixtures("small_spans")
def test_a_blank_row_is_noticed_at_the_boundary_of_a_span(write_file):
    records = [f"{index:0149},{index % 7:0149}\n" for index in range(150)]
    for index in [*range(37, 47), *range(106, 113)]:  # An edge has 40 rows, and a span has 5.
        above, below = "x,y\n" + "".join(records[:index]) + "\n", "".join(records[index:])
        assert f"row {index + 2}." in read_columns(write_file(above + below), ("x", "y"))["notes"]
        with pytest.raises(sy.InputError, match=f"second table.*last_row={index + 1}"):
            read_columns(write_file(above + "x,y\n" + below), ("x", "y"))

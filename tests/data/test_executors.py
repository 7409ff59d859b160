"""Executors give bit-identical results to a local run, read their own partitions, and survive a worker failure."""

import json
import multiprocessing
import os
import pickle
import signal
import socket
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from distributed import Client, LocalCluster

import steelyard as sy
from steelyard.execution import cluster, dataset

pytestmark = pytest.mark.slow

ROW_COUNT = 150_000


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("tables"), np.random.default_rng(3)
    x, z, g = rng.normal(size=ROW_COUNT), rng.lognormal(size=ROW_COUNT), rng.choice(["a", "b"], ROW_COUNT)
    g[-40:] = "c"
    frame = pl.DataFrame({"g": g, "x": x, "z": z, "y": 1 + 2 * x - z + rng.standard_t(3, ROW_COUNT)})
    frame = frame.with_columns(won=(pl.col("y") > 0).cast(pl.Int8))
    frame.write_parquet(directory / "t.parquet", row_group_size=1 << 15)
    frame[:30_000].write_parquet(directory / "one-part.parquet")
    frame.write_csv(directory / "t.csv")
    frame[:50].write_csv(directory / "small.csv")
    return {path.name: path for path in directory.iterdir()} | {"memory": frame}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    worker_directory = tmp_path_factory.mktemp("dask")
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, local_directory=worker_directory, **settings) as local_cluster,
        Client(local_cluster, set_as_default=False) as client,
    ):
        yield client


CANDIDATES = {"true": "1 + 2*x - z", "near": "1.02 + 2*x - z"}
COMMANDS = {
    "squared": lambda data, **options: sy.fit(data, "y ~ x + z + g", sy.Objective(weights="z"), **options),
    "absolute": lambda data, **options: sy.fit(data, "y ~ x + z", sy.Objective("absolute"), **options),
    "log": lambda data, **options: sy.fit(data, "won ~ x + z", sy.Objective("log"), **options),
    "curve": lambda data, **options: sy.fit(data, "y = a + b*x + c*z**d", start={"c": -1, "d": 1}, **options),
    "verify": lambda data, **options: sy.verify(sy.fit(data, "y ~ x"), data, **options),
    "compare": lambda data, **options: sy.compare(data, "y", CANDIDATES, vary="g == 'a'", **options),
    "risk": lambda data, **options: sy.risk(data, "y", CANDIDATES, **options),
    "score": lambda data, **options: sy.score(data, "y", "1 + 2*x - z", by="g", **options),
    "inspect": sy.inspect,
}


def run_command(data, command="squared", **options):
    result = COMMANDS[command](data, **options).to_dict()
    assert result.get("status") in (None, "optimal", "local")
    return result


@pytest.mark.parametrize("command", COMMANDS)
def test_command_result_matches_local_run(tables, client, command):
    assert run_command(tables["t.parquet"], command, executor=client) == run_command(tables["t.parquet"], command)


@pytest.mark.parametrize("command", ["squared", "absolute", "log"])
def test_compiled_kernels_match_local_run(tables, client, command, monkeypatch):
    monkeypatch.setattr(dataset, "JIT_MIN_CELLS", 0)
    expected = run_command(tables["memory"], command)  # first, so that the workers load its kernels from the cache
    assert run_command(tables["memory"], command, executor=client) == expected


@pytest.mark.parametrize("name", ["one-part.parquet", "t.csv", "small.csv", "memory"])
def test_each_table_format_matches_local_run(tables, client, name):
    assert run_command(tables[name], executor=client.get_executor()) == run_command(tables[name])


def test_standard_library_executors_match_local_run(tables):
    with ThreadPoolExecutor(3) as threads, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        for executor in (threads, processes):
            assert run_command(tables["t.parquet"], executor=executor) == run_command(tables["t.parquet"])


def test_lazy_fields_are_computed_after_executor_shutdown(tables, client):
    for executor in (ThreadPoolExecutor(2), Client(client.scheduler.address, set_as_default=False)):
        with executor:
            fit = COMMANDS["squared"](tables["t.parquet"], executor=executor)
        assert fit.to_dict() == run_command(tables["t.parquet"])


class ObservedExecutor(Executor):
    """Calls `on_submit` with the arguments and the future of each task."""

    def __init__(self, executor, on_submit):
        self.executor, self.on_submit = executor, on_submit

    def submit(self, function, *arguments):
        future = self.executor.submit(function, *arguments)
        if arguments:
            self.on_submit(arguments, future)
        return future


@pytest.mark.parametrize("name", ["t.parquet", "t.csv"])
def test_file_rows_are_not_sent_to_workers(tables, client, name):
    tasks = []
    run_command(
        tables[name], executor=ObservedExecutor(client.get_executor(pure=False), lambda *task: tasks.append(task))
    )
    transferred_bytes = sum(len(pickle.dumps((arguments, future.result()))) for arguments, future in tasks)
    assert transferred_bytes < 12_000 * len(tasks) < 0.1 * 4 * 8 * ROW_COUNT


def test_fit_survives_killed_worker(tables, client):
    worker_pids, tasks = client.run(os.getpid), []

    def kill_worker_once(arguments, future):
        tasks.append(future)
        if len(tasks) == 12:  # during the third pass
            tasks[-2].result()
            os.kill(min(worker_pids.values()), signal.SIGKILL)

    result = run_command(
        tables["t.parquet"], "absolute", executor=ObservedExecutor(client.get_executor(pure=False), kill_worker_once)
    )
    assert result == run_command(tables["t.parquet"], "absolute")
    client.wait_for_workers(2, timeout=60)
    assert min(worker_pids.values()) not in client.run(os.getpid).values()


def test_input_error_on_worker_reports_row_number(tables, client, tmp_path):
    lines = tables["t.csv"].read_text().splitlines()
    lines[70_000] = "a,1,1,n.d.,1"
    (tmp_path / "t.csv").write_text("\n".join(lines))
    with pytest.raises(sy.InputError, match="in row 70001"):
        run_command(tmp_path / "t.csv", executor=client)


def test_worker_version_mismatch_is_rejected(tables, client, monkeypatch):
    monkeypatch.setattr("steelyard.execution.executor._get_version", lambda: "0.0.1")
    with pytest.raises(sy.InputError, match=r"but the client has 0\.0\.1"):
        run_command(tables["small.csv"], executor=client)


def test_scheduler_option_matches_local_run(tables, client, cli_process):
    process = cli_process("fit", tables["t.parquet"], "y ~ x", "--json", "--scheduler", client.scheduler.address)
    assert json.loads(process.stdout) == sy.fit(tables["t.parquet"], "y ~ x").to_dict()


def test_unresponsive_scheduler_is_reported(monkeypatch):
    monkeypatch.setattr(cluster, "_TIMEOUT_SECONDS", 0.5)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}"
        with pytest.raises(sy.InputError, match="No Dask scheduler"), cluster.connect_to_cluster(address):
            pass


def test_invalid_executor_is_rejected(tables):
    with pytest.raises(sy.InputError, match="must be a concurrent"):
        run_command(tables["small.csv"], executor="four")

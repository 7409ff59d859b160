"""A forked child works, or raises an error that names the spawn method. The alarms only bound a deadlock."""

import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")]

PRELUDE = """
import os, signal, threading, time, steelyard as sy

def run_in_child(*functions):
    if (process_id := os.fork()) == 0:
        signal.alarm(60)
        try:
            for function in functions:
                try:
                    function()
                    print("ok", flush=True)
                except sy.InputError as error:
                    print("spawn" if "spawn" in str(error) else error, flush=True)
        finally:
            os._exit(0)
    assert os.waitpid(process_id, 0)[1] == 0

data = {"x": [0, 1, 2], "y": [1, 2, 2]}
fit = sy.fit(data, "y ~ x")
"""


@pytest.fixture
def run_script(tmp_path):
    def run_source(source):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False)
        assert process.returncode == 0, process.stderr
        return process.stdout.split()

    return run_source


def test_child_and_parent_both_render(run_script):
    source = """
        from steelyard.reporting.renderer import renderer
        from steelyard.reporting.images import render_svg
        render_chart = lambda: render_svg({"mark": "point", "data": {"values": [{}]}})
        render_chart()
        process = renderer._process
        run_in_child(render_chart)
        assert "<svg" in render_chart() and renderer._process is process
    """
    assert run_script(source) == ["ok"]


def test_polars_works_in_child_until_parent_starts_its_threads(run_script):
    source = """
        import polars as pl
        operations = [lambda: fit.write_ledger("child.csv"), lambda: sy.compare(data, "y", ["x", "2*x"]).ledger]
        run_in_child(*operations)
        fit.write_ledger("parent.csv")
        pl.read_csv("parent.csv")
        run_in_child(*operations, lambda: sy.fit(data, "y ~ x").to_text())
    """
    assert run_script(source) == ["ok", "ok", "spawn", "spawn", "ok"]


def test_child_computes_bands_without_polars_threads(run_script):
    source = """
        fit.write_ledger("parent.csv")
        expected_titles = [figure.title for figure in fit._build_figures()]

        def check_titles():
            assert [figure.title for figure in fit._build_figures()] == expected_titles

        run_in_child(check_titles, lambda: fit.predict_intervals({"x": [1.5] * 300_000}))
    """
    assert run_script(source) == ["ok", "ok"]


def test_child_rejects_large_csv_after_parent_reads_it(run_script):
    source = """
        with open("large.csv", "w") as file:
            file.write("x,y\\n" + "1.25,2.5\\n2.5,3.75\\n3.5,1.25\\n" * 400_000)
        sy.fit("large.csv", "y ~ x")
        run_in_child(lambda: sy.fit("large.csv", "y ~ x"))
    """
    assert run_script(source) == ["spawn"]


def test_locks_held_by_another_thread_are_free_in_child(run_script):
    source = """
        from steelyard.data import scratch
        from steelyard.expressions import balls
        from steelyard.jit.decorators import global_compiler_lock
        from steelyard.reporting.renderer import renderer

        for lock in (balls._precision_lock, scratch._lock, global_compiler_lock, renderer.lock):
            acquired = threading.Event()

            def hold_lock():
                with lock:
                    acquired.set()
                    time.sleep(0.1)

            threading.Thread(target=hold_lock).start()
            acquired.wait()
            run_in_child(lock.acquire)
    """
    assert run_script(source) == ["ok"] * 4


def test_child_does_not_move_the_offset_of_a_shared_scratch_file(run_script):
    source = """
        from steelyard.data.scratch import ScratchFile
        scratch = ScratchFile()
        scratch.append(bytes(range(256)) * 20_000)
        run_in_child(lambda: scratch.read(0, 10))
        assert os.lseek(scratch._file.fileno(), 0, os.SEEK_CUR) == scratch.size
        assert scratch.read(257, 260) == bytes([1, 2, 3])
    """
    assert run_script(source) == ["ok"]

"""A kernel runs whether or not its on-disk cache is usable."""

import runpy

import numba
import pytest
from numba.core.caching import IndexDataCacheFile


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """A function that defines a new dispatcher for `x + increment`, as a new process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / "module.py"

    def define_kernel(increment=1):
        source = f"from steelyard.jit.decorators import kernel\n@kernel\ndef add(x):\n    return x + {increment}\n"
        if not path.exists() or path.read_text() != source:
            path.write_text(source)
        return runpy.run_path(str(path), run_name=__name__)["add"]

    return define_kernel


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("size", [0, 40])
def test_truncated_cache_file_is_replaced(load_kernel, tmp_path, suffix, size):
    assert load_kernel()(1) == 2
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:size])
    for expected_hit_count in (0, 1):
        add = load_kernel()
        assert (add(1), add.stats.cache_hits.total()) == (2, expected_hit_count)


def test_failed_write_does_not_revive_stale_code(load_kernel, monkeypatch):
    def raise_disk_full(*args):
        raise OSError("No space left on device")

    assert load_kernel(1)(1) == 2
    monkeypatch.setattr(IndexDataCacheFile, "_save_data", raise_disk_full)
    assert [load_kernel(100)(1), load_kernel(100)(1)] == [101, 101]


def test_kernel_runs_without_writable_cache_directory(load_kernel, tmp_path, monkeypatch):
    for name in ("cache", "__pycache__"):  # a regular file is not a usable directory, even for root
        (tmp_path / name).touch()
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "cache"))
    assert load_kernel()(1) == 2

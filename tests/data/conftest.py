import pytest

from steelyard.data.readers import json_schema, jsonl
from steelyard.data.readers.text import delimited


@pytest.fixture
def write_file(tmp_path):
    """A function that writes text or bytes to a temporary file and returns its path."""

    def write_content(content, name="table.csv", encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes(content.encode(encoding) if isinstance(content, str) else content)
        return path

    return write_content


@pytest.fixture
def small_spans(monkeypatch):
    """Lower the size thresholds, so that a file of a few hundred rows takes the code path of a large file."""
    monkeypatch.setattr(delimited, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(delimited, "SPAN_BYTES", 1500)
    monkeypatch.setattr(delimited, "MIN_EDGE_BYTES", 100)
    monkeypatch.setattr(jsonl, "SPAN_BYTES", 1500)
    monkeypatch.setattr(json_schema, "_BATCH_BYTES", 400)


@pytest.fixture(params=["small", "large"])
def small_and_large_file(request):
    """Run a test through the code paths of both a small and a large file."""
    if request.param == "large":
        request.getfixturevalue("small_spans")

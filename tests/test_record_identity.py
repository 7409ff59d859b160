"""The column digests that show whether two scores are on the same records."""

import pytest

import steelyard as sy
from steelyard.data.readers.text.spans import SpanChunk


def test_digests_of_a_large_file_decode_only_its_head(tmp_path, monkeypatch):
    path = tmp_path / "table.csv"
    path.write_text("id,y,p\n" + "".join(f"sample-{row:020},{row % 7},{row % 5}.5\n" for row in range(50_000)))
    score = sy.score(path, "y", "p")
    decode, record_counts = SpanChunk.decode, []

    def count_and_decode(chunk, source_name):
        record_counts.append(chunk.record_count)
        return decode(chunk, source_name)

    monkeypatch.setattr(SpanChunk, "decode", count_and_decode)
    assert "id" in score.column_digests
    assert 0 < sum(record_counts) < 5000


def test_long_tables_differ_even_if_no_leading_row_is_selected():
    def score_last_rows(first_id, prediction):
        rows = range(40_000)
        table = {"row": list(rows), "id": [first_id + row for row in rows], "y": [1] * len(rows)}
        return sy.score(table | {"p": [prediction] * len(rows)}, "y", "p", where="row > 39000")

    assert score_last_rows(0, 2) < score_last_rows(0, 3)
    with pytest.raises(sy.InputError, match="different records"):
        score_last_rows(0, 2) < score_last_rows(1, 3)  # noqa: B015

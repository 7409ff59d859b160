"""Normalise the `candidates` argument to a mapping of names to predictions."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
lazy from pathlib import Path

from steelyard.data.columns import detect_library
from steelyard.data.table import Table, format_label
from steelyard.errors import InputError
from steelyard.i18n import _
from steelyard.results.result import BaseResult
lazy from steelyard.results.saved import load

MAX_CANDIDATES = 5_000
FILE_SUFFIXES = (".json", ".csv", ".tsv", ".txt", ".parquet", ".jsonl", ".ndjson", ".xlsx", ".xls", ".ods", ".gz")


class NamedCandidate(NamedTuple):
    """A candidate with an explicit name, in a list whose other entries may have none."""

    name: str
    prediction: Any


def read_candidates(candidates: Any, table: Table, split_blocks: bool = True) -> dict[str, Any]:
    """Accept a mapping of names, a list, a data frame with one column per candidate, or the name of a matrix.

    A matrix is one candidate, an ensemble, unless `split_blocks` is set. Saved results are loaded.
    Expressions and arrays are returned unchanged, for `Scorer` to parse.
    """
    predictions: dict[str, Any] = {}
    for name, prediction in _iter_named_candidates(candidates, table, split_blocks):
        if name in predictions:
            raise InputError(_("Two candidates are named {name}. Candidate names must be unique.", name=name))
        check_candidate_count(len(predictions) + 1)
        predictions[name] = _load_saved_result(prediction) if is_file_path(prediction, table) else prediction
    if not predictions:
        raise InputError(_("There are no candidates. Pass a list of columns, or a mapping of names to predictions."))
    return predictions


def list_candidate_paths(*candidates: Any) -> list[str]:
    """Return the input files of the candidates that are results, which no output may overwrite."""
    return [path for result in candidates if isinstance(result, BaseResult) for path in result._input_paths]


def check_candidate_count(count: int, limit: int = MAX_CANDIDATES) -> None:
    if count > limit:
        raise InputError(_("There are more candidates than the limit of {limit}.", limit=f"{limit:,}"))


def is_file_path(value: Any, table: Table) -> bool:
    """A string that names a column of `table` is never a file path."""
    if isinstance(value, str):
        return value.lower().endswith(FILE_SUFFIXES) and value not in table.column_names
    return isinstance(value, os.PathLike)


def is_saved_result_path(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(".json")


def is_data_frame(value: Any) -> bool:
    return bool(detect_library(value)) and hasattr(value, "columns")


def _iter_named_candidates(candidates: Any, table: Table, split_blocks: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(candidates, str | os.PathLike | BaseResult):
        candidates = [candidates]
    if isinstance(candidates, Mapping):
        for name, prediction in candidates.items():
            yield format_label(name), prediction
    elif is_data_frame(candidates):
        for name in getattr(candidates, "column_names", candidates.columns):
            yield str(name), candidates[name]
    elif isinstance(candidates, Iterable):
        for entry in candidates:
            if isinstance(entry, NamedCandidate):
                yield entry
            elif split_blocks and isinstance(entry, str) and entry in table.matrices:
                yield from ((column, column) for column in table.matrices[entry])
            else:
                yield _infer_name(entry, table), entry
    else:
        raise InputError(
            _(
                "candidates must be a list of columns or a mapping of names to predictions, not {type}.",
                type=type(candidates).__name__,
            )
        )


def _infer_name(prediction: Any, table: Table) -> str:
    if is_file_path(prediction, table):
        return Path(prediction).stem
    if isinstance(prediction, str):
        return prediction
    if isinstance(prediction, BaseResult):
        model = getattr(prediction, "model", None)
        name = getattr(model, "text", model) or getattr(prediction, "predicted", None)
    else:
        name = getattr(prediction, "name", None)  # a pandas or Polars series
    if not isinstance(name, str) or not name:
        raise InputError(
            _(
                'Candidates of type {type} need names. Pass a mapping, such as {{"A": first, "B": second}}.',
                type=type(prediction).__name__,
            )
        )
    return name


def _load_saved_result(path: str | os.PathLike[str]) -> Any:
    if not is_saved_result_path(path):
        raise InputError(
            _(
                "The predictions in {path} must be joined to the records. Specify the join column with key= (--key).",
                path=os.fspath(path),
            )
        )
    return load(path)

"""The `predict` command: the predictions of a fit or the decisions of a threshold rule, as a printable result."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, Unpack

lazy import polars as pl

from steelyard.data.table import Table
from steelyard.data.writing import write_table
from steelyard.errors import InputError
from steelyard.estimation.group_rows import GroupTable, build_partitions
from steelyard.estimation.verify import require_fit
from steelyard.execution.dataset import build_request
from steelyard.execution.row_filter import find_row_filter
from steelyard.expressions.group_switch import iter_group_rows
from steelyard.i18n import _
from steelyard.inference.prediction_intervals import (
    build_weight_tree,
    explain_missing_intervals,
    iter_prediction_frames,
)
from steelyard.models.grouped_prediction import (
    GroupValidator,
    bind_grouped_inputs,
    build_grouped_response,
    index_fitted_groups,
)
from steelyard.objective.bound_objective import open_data
from steelyard.options import Data, DataOptions, Option
from steelyard.results.grouped_fit import Fits
from steelyard.results.predictions import Predictions
from steelyard.results.result import BaseResult, public_api
from steelyard.results.saved import load_if_path
lazy from steelyard.results.threshold import Threshold

_MAX_PRINTED_ROWS = 100_000
_PREVIEW_ROW_COUNT = 10


def _iter_grouped_frames(
    fits: Fits, table: Table, options: DataOptions, level: float | None, weight: str | None
) -> Iterator[pl.DataFrame]:
    """Yield each block's table, in which a row has the prediction and intervals of its group's fit."""
    bound_objective, fitted = bind_grouped_inputs(fits, table, options), index_fitted_groups(fits)
    response, group_fits = build_grouped_response(fits, bound_objective), list(fitted.values())
    validate, group_options = response.validator, DataOptions(missing=options.get("missing", "error"))
    assert isinstance(validate, GroupValidator)
    request = response.request | build_request(build_weight_tree(group_fits[0], bound_objective, weight))
    # Only some groups may have intervals, and every block needs the same columns.
    has_intervals = not response.classes and not all(map(explain_missing_intervals, group_fits))
    limits = ["lower", "upper", "new_lower", "new_upper"] if has_intervals else []
    for block in bound_objective.open_dataset(request).without_digest().map_blocks(lambda block: block):
        validate(block)
        frames: list[pl.DataFrame] = []
        for code, indices in iter_group_rows(block.labels[validate.column].recode(validate.code_by_label)):
            rows = GroupTable(bound_objective.table, build_partitions(block.take(indices)))
            frames += iter_prediction_frames(group_fits[code], rows, group_options, level, weight)
        frame = pl.concat(frames, how="diagonal_relaxed").sort("row")
        yield frame.select(
            pl.exclude(limits), *(name if name in frame else pl.lit(None, pl.Float64).alias(name) for name in limits)
        )


class _PredictionStream(NamedTuple):
    frames: Iterator[pl.DataFrame]
    model: str
    notes: list[str]
    unit: str | None = None
    level: float | None = None


def _open_stream(
    source: BaseResult, table: Table, options: DataOptions, level: float | None, weight: str | None
) -> _PredictionStream:
    if isinstance(source, Threshold):
        if level is not None or weight is not None:
            raise InputError(_("A threshold rule has no intervals. Omit --level and --weight."))
        frames = source._dispatch("iter_frames", table, options)
        note = _("A decision of 1 predicts that {actual} is {label}.", actual=source.actual, label=source.positive or 1)
        threshold = source.threshold if source.by is None else f"threshold[{source.by}]"
        return _PredictionStream(frames, f"{source.predicted} > {threshold}", [note])
    if isinstance(source, Fits):
        fit = next(iter(index_fitted_groups(source).values()))
        frames = _iter_grouped_frames(source, table, options, level, weight)
    else:
        fit = require_fit(source)
        frames = iter_prediction_frames(fit, table, options, level, weight)
    notes = list(filter(None, [explain_missing_intervals(fit)]))
    return _PredictionStream(frames, fit.model.text, notes, fit.model.outcome_unit, level or fit.level)


@public_api
def tabulate_predictions(
    fit: Annotated[BaseResult | str, Option(syntax="path")],
    data: Data,
    *,
    level: Annotated[float | None, Option(_("The level of the intervals (default: that of the fit)."))] = None,
    weight: Annotated[
        str | None, Option(_("The weight of a new reading (default: the fit's own expression)."), "EXPR")
    ] = None,
    output: Annotated[
        str | None,
        Option(_("Write every row to a CSV, Parquet or xlsx file."), "FILE", "path", flags=("--output", "-o")),
    ] = None,
    **options: Unpack[DataOptions],
) -> Predictions:
    """Predict each row of `data`. With `output`, stream the rows to that file and keep only a preview."""
    source = load_if_path(fit)
    table = open_data(data, options)
    if output is None and table.row_count > _MAX_PRINTED_ROWS:
        raise InputError(
            _("More than {limit} rows are too many to print. Add --output FILE.", limit=f"{_MAX_PRINTED_ROWS:,}")
        )
    stream = _open_stream(source, table, options, level, weight)
    input_paths = (*source._input_paths, *table.paths)
    max_kept_rows = _PREVIEW_ROW_COUNT if output else _MAX_PRINTED_ROWS
    columns: list[str] = []
    rows: list[list[Any]] = []
    row_count = 0

    def record_frames(frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        nonlocal columns, row_count
        for frame in frames:
            columns = frame.columns
            preview = frame.head(max_kept_rows - len(rows))
            dates = pl.col(pl.Datetime).dt.to_string("%Y-%m-%d %H:%M:%S%.f").str.strip_suffix(" 00:00:00")
            rows.extend(map(list, preview.with_columns(dates).rows()))
            row_count += len(frame)
            yield frame

    frames, notes = record_frames(stream.frames), stream.notes
    if row_filter := find_row_filter(table):
        notes.append(row_filter.describe_selection())
    if output is None:
        list(frames)
    else:
        write_table(frames, output, inputs=input_paths)
        notes.append(_("All rows are in {path}.", path=output))
    return Predictions(
        model=stream.model,
        unit=stream.unit,
        level=stream.level,
        n=row_count,
        columns=columns,
        rows=rows,
        notes=notes,
    )._add_input_paths(*input_paths)

"""Find the records that a fit was trained on, to prevent data leakage."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from steelyard.data.table import Array, Block, ColumnRequest, Table
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset, build_request, evaluate_float_rows
from steelyard.execution.digest import format_digest, hash_rows
from steelyard.execution.key_index import find_key_indices
from steelyard.execution.row_filter import find_row_filter
from steelyard.execution.views import list_wrapped_tables
from steelyard.expressions.ast import ONE, Column, list_columns, replace_nodes
from steelyard.expressions.name_resolution import find_name, read_expression, resolve_column
from steelyard.expressions.serialization import decode_tree
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.inference.dependence import LabelKey, RowFilter
from steelyard.models.absorbed_terms import restore_categories
from steelyard.models.grouped_prediction import index_fitted_groups
from steelyard.objective.bound_objective import WEIGHTS_COLUMN, BoundObjective, allow_absent_labels, filter_rows
from steelyard.objective.objective import Objective
from steelyard.objective.series_weights import SERIES_WEIGHT_COLUMN, remove_series_columns
from steelyard.options import DataOptions
from steelyard.results.fit import Fit
from steelyard.results.grouped_fit import Fits
from steelyard.results.statement import compute_model_inputs
from steelyard.results.threshold import Threshold
from steelyard.risk_estimation.shared_records import FileRows, HashedRecords, find_shared_rows
from steelyard.scoring.alignment import restore_pivot
from steelyard.scoring.group_column import add_group_column


class TrainingRows(FrozenDataclass):
    row_filter: RowFilter
    request: ColumnRequest = ColumnRequest()  # the columns that the filter reads


def merge_group_fits(result: Fit | Fits | Threshold) -> Fit | Threshold:
    """For `Fits`, return one group's fit with the records of all. Digests are sums, so they add across groups."""
    if not isinstance(result, Fits):
        return result
    fits = list(index_fitted_groups(result).values())
    first = fits[0]
    digest = format_digest(sum(int(fit.data.digest, 16) for fit in fits))
    merged = first._replace(
        n=sum(fit.n for fit in fits), dropped=result.dropped, data=first.data._replace(digest=digest)
    )
    if (series := first.objective.series) is not None:  # each group has the scales of its own series
        scales = {name: scale for fit in fits for name, scale in (fit.objective.series or series).scales.items()}
        merged = merged._replace(objective=first.objective._replace(series=series._replace(scales=scales)))
    if not first._has_data:
        return merged
    bound_objective, records = first._get_source()
    options = bound_objective.options | {"missing": "drop"}
    all_records = Dataset(
        bound_objective.table, remove_series_columns(records.request), bound_objective.weights, options
    )
    return merged._attach_source((bound_objective, all_records), ())


def find_training_rows(
    result: Fit | Fits | Threshold, name: str, bound_objective: BoundObjective, id_column: str | None, fitted_on: Any
) -> TrainingRows | None:
    """Match by digest, then by `id_column`, by `where` and group, and last by values. Return None without a match."""
    fit = merge_group_fits(result)
    source = _load_training_data(fit, name, fitted_on)
    records = _open_records(fit, bound_objective)
    if training_rows := _match_by_digest(fit, records):
        return training_rows
    if unweighted := _remove_weights(result, bound_objective, source):
        fit = merge_group_fits(unweighted)
        records = _open_records(fit, bound_objective)
        if training_rows := _match_by_digest(fit, records):
            return training_rows
    if id_column is not None:
        return _match_by_id(name, source, id_column)
    weights = (bound_objective if source is None else source[0]).objective.weights
    if training_rows := _match_by_selection(result, bound_objective, weights):
        return training_rows
    if superset := _remove_weights(result, bound_objective, source, "table_digest"):
        merged = merge_group_fits(superset)
        match = _match_by_digest(merged, _open_records(merged, bound_objective))
        match = match or _match_by_selection(superset, bound_objective)
        if match and _has_selected_rows(bound_objective, match):
            raise _build_unknown_weights_error(name)
    if unweighted and (training_rows := _match_by_selection(unweighted, bound_objective)):
        return training_rows
    if source is not None:
        return None if records is None else _match_by_values(fit, records, source[1])
    has_unknown_weights = not unweighted and fit.objective.weights == WEIGHTS_COLUMN  # and it was saved without inputs
    if has_unknown_weights and fit.n + fit.dropped == bound_objective.table.row_count:
        raise _build_unknown_weights_error(name)
    return None


def _build_unknown_weights_error(name: str) -> InputError:
    return InputError(
        _(
            "The data may hold records that {name} was fitted to, and its weights are needed to identify them. Load "
            "it with sy.load(path, data, weights=), and keep the row order or pass id=.",
            name=name,
        )
    )


def _has_selected_rows(bound_objective: BoundObjective, rows: TrainingRows) -> bool:
    blocks = bound_objective.table.iter_blocks(rows.request._replace(defer_errors=True))
    return any(rows.row_filter(block).any() for block in blocks)


def _remove_weights(
    result: Fit | Fits | Threshold, bound_objective: BoundObjective, source: Any, digest_name: str = "digest"
) -> Fit | Fits | Threshold | None:
    """Return a copy that is identified by one digest of `data.inputs`, or None if that adds no information."""
    if isinstance(result, Fits):
        groups = [
            group._replace(fit=fit)
            for group in result.groups
            if group.params is not None
            and group.fit is not None
            and (fit := _remove_weights(group.fit, bound_objective, None, digest_name))
        ]
        return result._replace(groups=groups) if groups else None
    inputs, table = result.data.inputs, bound_objective.table
    is_weighted = result.objective.weights is not None or getattr(result, "cluster", None) is not None
    if inputs is None and source is not None and is_weighted:  # saved without inputs: use the columns in common
        numbers, labels = (
            tuple(
                name
                for name in names
                if name in (*table.matrices, *table.derived_names) or find_name(name, table.column_names)
            )
            for names in (result.data.numbers, result.data.labels)
        )
        inputs = compute_model_inputs(ColumnRequest(numbers, labels), source[1].require_unchanged)
    if inputs is None or (digest_name == "table_digest" and inputs.table_digest == inputs.digest):
        return None
    return result._replace(
        data=result.data._replace(digest=inputs[digest_name], numbers=inputs.numbers, labels=inputs.labels),
        objective=result.objective._replace(weights=None, series=None),
    )


def _load_training_data(fit: Fit | Threshold, name: str, fitted_on: Any) -> Any:
    """Return the bound objective and records of `fit`, or None if they are unavailable."""
    if fit._has_data:
        return fit._get_source()
    if fitted_on is None:
        return None
    try:
        return fit._replace()._attach_data(fitted_on, fit.data._restore_options({}))._get_source()
    except InputError as error:
        raise InputError(_("In fitted_on, for {name}: {problem}", name=name, problem=error.text)) from None


def _select_all_rows(block: Block) -> Array:
    return np.ones(len(block), dtype=bool)


def _open_records(fit: Fit | Threshold, bound_objective: BoundObjective, by: tuple[str, ...] = ()) -> Dataset | None:
    """Return the table's records under the columns and weights of `fit`, or None if it lacks any of them."""
    with suppress(InputError):
        return _bind_records(fit, bound_objective, by)
    return None


def _bind_records(fit: Fit | Threshold, bound_objective: BoundObjective, by: tuple[str, ...]) -> Dataset | None:
    if isinstance(fit, Fit):
        restore_categories(bound_objective, fit.model.absorbed)
    table, saved_weights = bound_objective.table, fit.objective.weights
    if saved_weights == WEIGHTS_COLUMN:
        if isinstance(bound_objective.objective.weights, str | None):
            return None
        weights = bound_objective.weights
    else:
        weights = None if saved_weights is None else read_expression(saved_weights, table)
    request = fit.data._build_request(table) | ColumnRequest(labels=by)
    options: DataOptions = {**bound_objective.options, "missing": "drop"}
    if fit.objective.series is None:
        return Dataset(table, request, weights, options)
    array_weights = bound_objective.objective.weights if saved_weights == WEIGHTS_COLUMN else None
    scaled = BoundObjective(table, fit.objective._restore_objective(array_weights), options)
    return (scaled.split_series(*by) if by else scaled).open_dataset(request)


def _select_weighted_rows(records: Dataset) -> TrainingRows:
    if records.weights is None:
        return TrainingRows(_select_all_rows)
    # A series' weight is positive, and only a scaled objective can read it.
    weights = replace_nodes(records.weights, lambda node: ONE if node == Column(SERIES_WEIGHT_COLUMN) else None)
    return TrainingRows(lambda block: evaluate_float_rows(weights, block) > 0, build_request(weights))


def _match_by_digest(fit: Fit | Threshold, records: Dataset | None) -> TrainingRows | None:
    """Test whether `records` are exactly the training records, in any order."""
    with suppress(InputError):  # a column of the fit has another type
        if records is not None and fit.n <= records.table.row_count and records.counts.digest == fit.data.digest:
            return _select_weighted_rows(records)
    return None


def _match_by_selection(
    result: Fit | Fits | Threshold, bound_objective: BoundObjective, weights: Any = None
) -> TrainingRows | None:
    """Match the rows that the fit's own `where` and array of `weights` select, before this call's `where`."""
    fit, options = merge_group_fits(result), allow_absent_labels(bound_objective.options)
    where, weights = fit.data.where, weights if fit.objective.weights == WEIGHTS_COLUMN else None
    if isinstance(result, Fits) and (training_rows := _match_by_group(result, bound_objective)):
        return training_rows
    if where is None and weights is None and find_row_filter(bound_objective.table) is None:
        return None
    *_views, table = list_wrapped_tables(bound_objective.table)
    with suppress(InputError):
        table = table if where is None else filter_rows(table, where, options)
        table = restore_pivot(table, fit.data.pivot, options, plain_names=True)
        selection = BoundObjective(table, Objective(weights=weights), options)
        if isinstance(result, Fits):
            match = _match_by_group(result, selection)
        else:
            match = _match_by_digest(fit, _open_records(fit, selection))
        if match is not None:
            blocks = selection.table.iter_blocks(match.request._replace(defer_errors=True))
            return _select_file_rows((one.source, one.get_row_numbers()[match.row_filter(one)]) for one in blocks)
    return None


def _select_file_rows(parts: Iterable[FileRows]) -> TrainingRows:
    no_rows = np.array([-1])  # The keys of a search must not be empty.
    arrays_by_file: dict[str | None, list[Array]] = defaultdict(lambda: [no_rows])
    for file, rows in parts:
        arrays_by_file[file].append(rows)
    rows_by_file = {file: np.sort(np.concatenate(arrays)) for file, arrays in arrays_by_file.items()}
    return TrainingRows(
        lambda block: find_key_indices(rows_by_file.get(block.source, no_rows), block.get_row_numbers()) >= 0
    )


def _match_by_values(fit: Fit | Threshold, records: Dataset, training: Dataset) -> TrainingRows | None:
    """Match the `records` that equal `training` records, if chance cannot explain that."""
    with suppress(InputError, OSError):  # a column has another type, or the training file has changed
        rows = find_shared_rows(
            HashedRecords(training, fit.data._build_request(training.table)),
            HashedRecords(records, fit.data._build_request(records.table)),
            _list_outcome_columns(fit, training.table),
        )
        return None if rows is None else _select_file_rows(rows)
    return None


def _list_outcome_columns(fit: Fit | Threshold, table: Table) -> list[str]:
    if isinstance(fit, Threshold) and fit.actual in (*fit.data.numbers, *fit.data.labels):
        return [fit.actual]
    outcome = decode_tree(fit.model.outcome) if isinstance(fit, Fit) else read_expression(fit.actual, table)
    return [name for names in list_columns(outcome) for name in names]


def _match_by_group(fits: Fits, bound_objective: BoundObjective) -> TrainingRows | None:
    """`_match_by_digest` for each group, since the table may hold the training records of only some."""
    by, fitted = add_group_column(bound_objective, fits.by), index_fitted_groups(fits)
    merged, code_by_label = merge_group_fits(fits), {label: code for code, label in enumerate(fitted)}

    def sum_hashes(request: ColumnRequest, block: Block) -> Array:
        sums = np.zeros(len(code_by_label) + 1, dtype=np.uint64)  # the last is for the groups without a fit
        np.add.at(sums, block.labels[by].recode(code_by_label), hash_rows(block, request)[0])
        return sums

    with suppress(InputError):
        if (records := _open_records(merged, bound_objective, (by,))) is None:
            return None
        sums = records.map_reduce(partial(sum_hashes, merged.data._build_request(bound_objective.table))).tolist()
        matches = {
            label: 0 for label, fit in fitted.items() if format_digest(sums[code_by_label[label]]) == fit.data.digest
        }
        if matches:
            weighted = _select_weighted_rows(records)
            return TrainingRows(
                lambda block: weighted.row_filter(block) & (block.labels[by].recode(matches) == 0),
                weighted.request | ColumnRequest(labels=(by,)),
            )
    return None


def _match_by_id(name: str, source: tuple[BoundObjective, Dataset] | None, id_column: str) -> TrainingRows:
    if source is None:
        raise InputError(
            _(
                "id= needs the records that {name} was fitted to, which are not saved with it. Give them with "
                "fitted_on= (--fitted-on).",
                name=name,
            )
        )
    training_objective, training = source
    try:
        training_key = LabelKey(resolve_column(id_column, training_objective.table))
        training.verify_digest(training.counts.digest)
        dataset = training_objective.open_dataset(training.request | training_key.request)
        training_ids = np.unique(np.concatenate(list(dataset.map_blocks(training_key))))
    except InputError as error:
        raise InputError(_("In the data that {name} was fitted to: {problem}", name=name, problem=error.text)) from None
    id_key = LabelKey(id_column)
    return TrainingRows(lambda block: find_key_indices(training_ids, id_key(block)) >= 0, id_key.request)

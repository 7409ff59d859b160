"""The weights that turn a sum over records into a mean over series of scaled errors.

A cell is one series, or one series at one cutoff or in one group of `by`. Each of its n records gets the weight
1/(n·scale), and adds its weight times the scale to the denominator.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.opening import open_table
from steelyard.data.table import Array, Block, ColumnKind, ColumnRequest, Labels, Partition, Table, concatenate_labels
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset, build_request
from steelyard.execution.digest import hash_rows
from steelyard.execution.key_index import find_key_indices
from steelyard.execution.time_key import TimeKey
from steelyard.execution.views import TableView, format_group_name
from steelyard.expressions.ast import Column, Node, make_product, replace_nodes
from steelyard.expressions.name_resolution import find_name, resolve_column, split_column_names
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import Message, _, format_list, join_messages
from steelyard.objective.losses.metrics import ScaledError
from steelyard.objective.series_options import SeriesOptions
from steelyard.options import DataOptions
lazy from steelyard.execution.label_groups import group_by_labels
lazy from steelyard.objective.training_scales import NaiveForecast, ScaleProblem, TrainingScales

SERIES_WEIGHT_COLUMN = "(series weight)"
SERIES_SCALE_COLUMN = "(series scale)"
SERIES_INDEX_COLUMN = "(series index)"
SERIES_COLUMNS = (SERIES_WEIGHT_COLUMN, SERIES_SCALE_COLUMN, SERIES_INDEX_COLUMN)

# The column names of statsforecast and the other Nixtla libraries.
_DEFAULT_SERIES, _DEFAULT_TIME, _CUTOFF = "unique_id", "ds", "cutoff"
_TRAINING_COLUMN = "(train)"
_SHARED_READING_OPTIONS = ("na_values", "decimal", "date_order", "encoding")


class _Cells(NamedTuple):
    """One entry for each cell, in ascending order of `keys`."""

    keys: Array
    record_counts: Array
    series_keys: Array
    cutoffs: Array
    format_names: Callable[[Array], list[str]]  # of the cells that a mask or an array of indices selects


def _factorize_keys(keys: Array) -> tuple[Array, Array, Array]:
    """As `np.unique` of 64-bit hashes with an index and an inverse. `sort` is several times as fast as `argsort`."""
    index_mask = np.uint64((1 << len(keys).bit_length()) - 1)
    order = (np.sort(keys & ~index_mask | np.arange(len(keys), dtype=np.uint64)) & index_mask).view(np.int64)
    sorted_keys = keys.take(order)
    if (sorted_keys[1:] < sorted_keys[:-1]).any():  # Two keys differ only in the bits that held the indices.
        order = order.take(np.argsort(sorted_keys, kind="stable"))
        sorted_keys = keys.take(order)
    is_first, inverse = np.append(True, sorted_keys[1:] != sorted_keys[:-1]), np.empty_like(order)
    inverse[order] = np.cumsum(is_first) - 1
    return sorted_keys.compress(is_first), order.compress(is_first), inverse


class SeriesScaler:
    """The series, time and cutoff columns of a table, and the source of the scales."""

    def __init__(self, metric: ScaledError, settings: SeriesOptions | None, table: Table, options: DataOptions) -> None:
        if settings is None or (settings.train is None and settings.saved_scales is None):
            raise InputError(
                _(
                    "{metric} divides by the error of a naive forecast on past outcomes. Pass them as train= (--train) "
                    "to score, compare, risk or fit, with series= and time=.",
                    metric=metric.name,
                )
            )
        self.metric, self._options, self._saved_scales = metric, options, settings.saved_scales
        series = settings.series
        if series is None:
            series = [_DEFAULT_SERIES] if _DEFAULT_SERIES in table.column_names else []
        names = split_column_names(series, table)
        self.series_columns = tuple(dict.fromkeys(resolve_column(name, table) for name in names))
        self.cutoff = settings.cutoff
        self.group_column: str | None = None
        self._time: TimeKey | None = None
        if settings.train is not None:
            self._open_training_table(settings, table)

    def _open_training_table(self, settings: SeriesOptions, table: Table) -> None:
        reading_options: Any = {name: value for name, value in self._options.items() if name in _SHARED_READING_OPTIONS}
        source, time = settings.train, settings.time
        if isinstance(source, list | tuple) or len(getattr(source, "shape", ())) == 1:  # the outcomes of one series
            source, time = {_TRAINING_COLUMN: source}, "row"
        self._train = train = open_table(source, reading_options)
        table.paths += train.paths  # protects the file from being overwritten by an output
        if time is None and _DEFAULT_TIME not in train.column_names:
            raise InputError(_('train= needs time= (--time): its time column, or "row" if its rows are in time order.'))
        self._is_consecutive = time == "row" and "row" not in train.column_names
        if self._is_consecutive:  # dates still separate the training periods from the scored ones
            has_cutoff = find_name(_CUTOFF, table.column_names) is not None
            has_times = _DEFAULT_TIME in train.column_names and train.get_column_kind(_DEFAULT_TIME) != "text"
            if not (has_times and (has_cutoff or train.is_temporal(_DEFAULT_TIME))):
                return
            time = None
        self._time = TimeKey.from_table(train, self._resolve_training_column(time or _DEFAULT_TIME))
        self.cutoff = find_name(_CUTOFF, table.column_names)

    def _resolve_training_column(self, name: str) -> str:
        try:
            return resolve_column(name, self._train)
        except InputError as error:
            raise InputError(_("In {name}: {problem}", name="train", problem=error.text)) from None

    def _build_time_key(self, table: Table, column: str) -> TimeKey:
        """Return the key of a column of the data that is compared with the training times."""
        assert self._time is not None
        time, training_column = TimeKey.from_table(table, column), self._time.column
        has_dates = time.is_text or table.is_temporal(column)
        if has_dates != (self._time.is_text or self._train.is_temporal(training_column)):
            raise InputError(
                _(
                    "{name} in the data and {time} in train must both be dates, or both be numbers. Convert one.",
                    name=column,
                    time=training_column,
                )
            )
        return time

    def can_scale(self, outcome: Node | None) -> bool:
        """False for a pass that precedes the outcome, such as one that finds the levels of a column."""
        return outcome is not None or self._saved_scales is not None

    def split_by_group(self, group_column: str) -> SeriesScaler:
        """Return a copy that weights each series anew in each group."""
        scaler = copy(self)
        scaler.group_column = group_column
        return scaler

    def open_dataset(self, table: Table, request: ColumnRequest, weights: Node | None, outcome: Node | None) -> Dataset:
        """Return the records with the weights of their cells. Saved scales need no `outcome`."""
        if request.exact:
            raise InputError(_("{metric} has no exact value. Omit exact=True (--exact).", metric=self.metric.name))
        name_columns = (*self.series_columns, *filter(None, [self.cutoff]))
        cell_columns = tuple(dict.fromkeys(filter(None, [*name_columns, self.group_column])))
        cells = self._collect_cells(table, request, weights, name_columns, cell_columns)
        cutoffs = None if self.cutoff is None else cells.cutoffs
        scales, problems, last_times = self._get_scales(cells, outcome, cutoffs)
        notes: list[str] = []
        if (first_times := self._find_overlap(table, request, weights, cells, last_times)) is not None:
            earlier = self._get_scales(cells, outcome, np.nextafter(first_times, -np.inf))
            if (earlier.problems == ScaleProblem.TOO_FEW_ROWS).all():  # in-sample errors, which all of train scales
                notes.append(_("train includes periods that are scored, so they count in the scales too."))
            else:
                scales, problems = earlier.scales, earlier.problems
                notes.append(_("Each scale uses only the rows of train before the series' first scored period."))
        notes += self._check_problems(cells, problems)
        view = ScaledTable(table, self, cells, cell_columns, np.where(problems == 0, scales, np.nan), notes)
        request |= ColumnRequest(SERIES_COLUMNS if self.metric.power == 2 else SERIES_COLUMNS[:2])
        cell_weights = Column(SERIES_WEIGHT_COLUMN)
        weights = cell_weights if weights is None else make_product(weights, cell_weights)
        return Dataset(view, request, weights, self._options, Column(SERIES_SCALE_COLUMN))

    def _collect_cells(
        self,
        table: Table,
        request: ColumnRequest,
        weights: Node | None,
        name_columns: tuple[str, ...],
        cell_columns: tuple[str, ...],
    ) -> _Cells:
        series_request = ColumnRequest(labels=self.series_columns)
        cutoff = None if self.cutoff is None or self._time is None else self._build_time_key(table, self.cutoff)
        cell_request = ColumnRequest(labels=cell_columns) | (cutoff.request if cutoff else ColumnRequest())
        if self._options.get("missing") == "drop":  # a record count must omit the incomplete rows
            cell_request |= remove_series_columns(request)

        def summarise_block(block: Block) -> tuple[list[Labels], list[Array]]:
            groups = group_by_labels(block, cell_columns)
            keys, first_groups, indices = _factorize_keys(groups.keys)
            first_rows = groups.representatives.take(first_groups)
            series_keys = keys if cell_columns == series_request.labels else hash_rows(first_rows, series_request)[0]
            cutoffs = np.full(len(keys), np.inf) if cutoff is None else cutoff(block)[first_rows.rows]
            labels = [first_rows.labels[name] for name in name_columns]
            return labels, [keys, np.bincount(indices, groups.sizes), series_keys, cutoffs]

        dataset = Dataset(table, cell_request, weights, self._options).without_digest()
        labels_by_block, columns_by_block = zip(*dataset.map_blocks(summarise_block), strict=True)
        keys, counts, *attributes = map(np.concatenate, zip(*columns_by_block, strict=True))
        keys, first_entries, indices = _factorize_keys(keys)

        @cache
        def concatenate_columns() -> list[Labels]:
            return list(map(concatenate_labels, zip(*labels_by_block, strict=True)))

        def format_names(selection: Array) -> list[str]:
            entries = first_entries[selection]
            columns = [labels[entries].to_strings() for labels in concatenate_columns()]
            return list(map(format_group_name, zip(*columns, strict=True))) if columns else [""] * len(entries)

        series_keys, cutoffs = (values[first_entries] for values in attributes)
        return _Cells(keys, np.bincount(indices, counts), series_keys, cutoffs, format_names)

    def _find_overlap(
        self, table: Table, request: ColumnRequest, weights: Node | None, cells: _Cells, last_times: Array
    ) -> Array | None:
        """Return the first scored time of each cell's series, or None if every one is after its `last_times`."""
        if self._time is None or self.cutoff is not None or self._time.column not in table.column_names:
            return None
        time = self._build_time_key(table, self._time.column)
        drops_missing = self._options.get("missing") == "drop"
        if table.in_memory and not drops_missing and weights is None:  # most tables need only this cheaper pass
            blocks = table.iter_blocks(time.request)
            if all(time(block).min(initial=np.inf) > last_times.max() for block in blocks):
                return None
        series_request = ColumnRequest(labels=self.series_columns)
        time_request = time.request | series_request
        if drops_missing:
            time_request |= remove_series_columns(request)

        def summarise_block(block: Block) -> tuple[Array, Array]:
            groups = group_by_labels(block, self.series_columns)
            times = np.full(len(groups.keys), np.inf)
            np.minimum.at(times, groups.expand_to_rows(np.arange(len(times))), time(block))
            return groups.keys, times

        series_keys, indices = np.unique(cells.series_keys, return_inverse=True)
        first_times = np.full(len(series_keys), np.inf)
        dataset = Dataset(table, time_request, weights, self._options).without_digest()
        for keys, times in dataset.map_blocks(summarise_block):
            np.minimum.at(first_times, np.searchsorted(series_keys, keys), times)
        return first_times[indices] if (last_times >= first_times[indices]).any() else None

    def _get_scales(self, cells: _Cells, outcome: Node | None, cutoffs: Array | None) -> TrainingScales:
        if self._saved_scales is not None:
            scales = np.array(
                [self._saved_scales.get(name, np.nan) for name in cells.format_names(cells.record_counts > 0)]
            )
            problems = np.where(scales > 0, ScaleProblem.NONE, ScaleProblem.TOO_FEW_ROWS)
            return TrainingScales(scales, problems, np.full(len(scales), -np.inf))
        assert outcome is not None
        if _TRAINING_COLUMN in self._train.column_names and len(build_request(outcome).numbers) == 1:
            outcome = replace_nodes(outcome, lambda node: Column(_TRAINING_COLUMN) if type(node) is Column else None)
        forecast = NaiveForecast(
            outcome, self.series_columns, self._time, self.metric.lag, self.metric.power, self._is_consecutive
        )
        for name in (*self.series_columns, *build_request(outcome).numbers, *build_request(outcome).labels):
            if name not in self._train.column_names or not self._train.row_count:
                raise InputError(
                    _("train needs rows with the column {name}, named as in the data. Add or rename it.", name=name)
                )
        return forecast.compute_scales(self._train, cells.series_keys, cutoffs, self._options.get("executor"))

    def _check_problems(self, cells: _Cells, problems: Array) -> list[str]:
        """Raise `InputError` for the series without a scale, or return a note for each problem if they are dropped."""
        notes: list[str] = []
        for problem in map(ScaleProblem, np.unique(problems[problems > 0]).tolist()):
            names = sorted(set(cells.format_names(problems == problem)))
            cause = self._describe_problem(problem, format_list(names) if self.series_columns else "—")
            can_drop = problem != ScaleProblem.REPEATED_TIME and not problems.all()
            if not can_drop:
                raise InputError(cause)
            if self._options.get("missing") != "drop":
                raise InputError(join_messages([cause, _('missing="drop" (--missing drop) leaves out such series.')]))
            notes.append(join_messages([_("{count} series were left out.", count=len(names)), cause]))
        return notes

    def _describe_problem(self, problem: ScaleProblem, names: str) -> Message:
        match problem:
            case ScaleProblem.TOO_FEW_ROWS:
                count = self.metric.lag + 1
                return _("Series {names}: a scale needs at least {count} rows in train.", names=names, count=count)
            case ScaleProblem.REPEATED_TIME:
                return _(
                    "Series {names}: train has two rows for one time. Remove one, or name every column that "
                    "identifies a series in series=.",
                    names=names,
                )
            case ScaleProblem.GAP:
                return _(
                    "Series {names}: train has a missing period or outcome, or unevenly spaced times. Fill it in, or "
                    'pass time="row" if its rows are consecutive periods.',
                    names=names,
                )
        return _(
            "Series {names}: the scale is 0, since the training outcomes do not change at lag {lag}. wape needs no "
            "scale.",
            names=names,
            lag=self.metric.lag,
        )


class _ScaledPartition(FrozenDataclass):
    start: int
    row_count: int
    base: Partition
    request: ColumnRequest
    cell_columns: tuple[str, ...]
    cell_keys: Array
    cell_values: dict[str, Array]  # each has a last entry for the rows that are in no cell

    @property
    def portable(self) -> bool:
        return getattr(self.base, "portable", False)

    def read_blocks(self) -> Iterator[Block]:
        for block in self.base.read_blocks():
            groups = group_by_labels(block, self.cell_columns)
            indices = find_key_indices(self.cell_keys, groups.keys)
            numbers = {name: groups.expand_to_rows(values[indices]) for name, values in self.cell_values.items()}
            labels = {name: block.labels[name] for name in self.request.labels}
            yield replace(block, numbers=block.numbers | numbers, labels=labels)


class ScaledTable(TableView):
    """A table with the `SERIES_COLUMNS` of each row's cell. They are missing for a series that has no scale."""

    def __init__(
        self,
        table: Table,
        scaler: SeriesScaler,
        cells: _Cells,
        cell_columns: tuple[str, ...],
        scales: Array,
        notes: list[str],
    ) -> None:
        super().__init__(table)
        self.scaler, self.cell_count = scaler, len(scales)
        self._cells, self._cell_columns, self._scales, self._notes = cells, cell_columns, scales, notes
        # A row in no cell has weight 0 or a missing value. In the second case it is dropped, or has raised an error.
        default = np.nan if scaler._options.get("missing") == "drop" else 1.0
        columns = (1 / (cells.record_counts * scales), scales, np.arange(len(scales)))
        self._values = {name: np.append(values, default) for name, values in zip(SERIES_COLUMNS, columns, strict=True)}

    @cached_property
    def scales_by_name(self) -> dict[str, float]:
        has_scale = self._scales > 0
        return dict(sorted(zip(self._cells.format_names(has_scale), self._scales[has_scale].tolist(), strict=True)))

    def get_source_request(self, request: ColumnRequest) -> ColumnRequest:
        return remove_series_columns(request) | ColumnRequest(labels=self._cell_columns)

    def select_cells(self, table: Table) -> ScaledTable:
        """Return the same view of `table`, which has all the rows of some cells, such as those of one group."""
        blocks, cells = table.iter_blocks(self.get_source_request(ColumnRequest())), self._cells
        keys = np.unique(np.concatenate([group_by_labels(block, self._cell_columns).keys for block in blocks]))
        indices = find_key_indices(cells.keys, keys)
        indices = indices[indices >= 0]
        if not len(indices):
            raise InputError(_("The data has no rows."))
        arrays = (values[indices] for values in cells[:4])
        selected = _Cells._make([*arrays, lambda selection: cells.format_names(indices[selection])])
        return ScaledTable(table, self.scaler, selected, self._cell_columns, self._scales[indices], [])

    def get_column_kind(self, name: str) -> ColumnKind:
        return "number" if name in SERIES_COLUMNS else self.table.get_column_kind(name)

    def get_notes(self, request: ColumnRequest) -> list[str]:
        return [*self.table.get_notes(remove_series_columns(request)), *self._notes]

    def get_partitions(self, request: ColumnRequest) -> Sequence[Partition]:
        values = {name: values for name, values in self._values.items() if name in request.numbers}
        source_request = self.get_source_request(request)
        return [
            _ScaledPartition(base.start, base.row_count, base, request, self._cell_columns, self._cells.keys, values)
            for base in self.table.get_partitions(source_request)
        ]


def remove_series_columns(request: ColumnRequest) -> ColumnRequest:
    if not any(map(request.numbers.__contains__, SERIES_COLUMNS)):
        return request
    return request._replace(numbers=tuple(name for name in request.numbers if name not in SERIES_COLUMNS))

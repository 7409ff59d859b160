"""The scale of each series for MASE and RMSSE: the error of the seasonal naive forecast on its training rows.

Hyndman and Koehler (2006). The columns are held in memory. A large table goes through a kernel,
unless it has cutoffs or a problem to report.
"""

from collections.abc import Callable
from dataclasses import replace
from enum import IntEnum
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.readers.typed.column import NumericColumn
from steelyard.data.table import Array, Block, ColumnRequest, Labels, Partition, Table
from steelyard.data.threads import map_on_threads
from steelyard.execution.dataset import build_request, evaluate_float_rows
from steelyard.execution.digest import hash_rows
from steelyard.execution.executor import map_partitions
from steelyard.execution.key_index import KeyIndex
from steelyard.execution.time_key import TimeKey
from steelyard.expressions.ast import Column, Node
from steelyard.frozen import FrozenDataclass
lazy from steelyard.data.memory import MemoryTable
lazy from steelyard.execution.label_groups import group_by_labels
lazy from steelyard.jit.arrays import as_kernel_array
lazy from steelyard.objective.training_kernels import measure_series, scatter_rows, summarise_series

_MIN_KERNEL_ROWS = 1_000_000  # sorting fewer rows takes less time than loading compiled code
_ROWS_PER_BATCH = 1 << 19
_MAX_STEP_RATIO = 1.5  # months and daylight saving time vary a step by less, and a missing period by more


class ScaleProblem(IntEnum):
    NONE = 0
    TOO_FEW_ROWS = 1
    REPEATED_TIME = 2
    GAP = 3
    ZERO_SCALE = 4


class TrainingScales(NamedTuple):
    """One entry for each requested series."""

    scales: Array
    problems: Array  # values of `ScaleProblem`
    last_times: Array


class _Rows(NamedTuple):
    series_keys: Array
    times: Array
    values: Array


class NaiveForecast(FrozenDataclass):
    """It references no data, so it can be sent to workers."""

    outcome: Node
    series_columns: tuple[str, ...]
    time: TimeKey | None  # None is the row order
    lag: int
    power: int  # 1 for the mean absolute error, 2 for the root mean squared error
    is_consecutive: bool  # the rows of a series are consecutive periods, however their times are spaced

    @property
    def request(self) -> ColumnRequest:
        request = build_request(self.outcome) | ColumnRequest(labels=self.series_columns)
        return request if self.time is None else request | self.time.request

    def compute_scales(self, table: Table, series_keys: Array, cutoffs: Array | None, executor: Any) -> TrainingScales:
        """Return the scale of each of `series_keys`, from its rows up to the corresponding cutoff."""
        use_kernel = cutoffs is None and self.time is not None and table.row_count >= _MIN_KERNEL_ROWS
        with np.errstate(all="ignore"):
            if use_kernel and (scales := self._compute_in_place(table, series_keys)):
                return scales
            parts = map_partitions(self._read_partition, table.get_partitions(self.request), executor)
            rows = _Rows(*map(np.concatenate, zip(*chain.from_iterable(parts), strict=True)))
            if use_kernel and (scales := self._compute_sorted(rows, rows.series_keys.take, series_keys)):
                return scales
            rows = _sort_rows(rows)
            if use_kernel and (scales := self._compute_sorted(rows, rows.series_keys.take, series_keys)):
                return scales
            has_dates = self.time is not None and table.is_temporal(self.time.column)
            return self._compute_and_diagnose(rows, series_keys, cutoffs, has_dates)

    def _read_partition(self, partition: Partition) -> list[_Rows]:
        rows = []
        for block in partition.read_blocks():
            groups = group_by_labels(block, self.series_columns)
            times = np.zeros(len(block)) if self.time is None else self.time(block)
            with np.errstate(all="ignore"):
                values = evaluate_float_rows(self.outcome, block)
            rows.append(_Rows(groups.expand_to_rows(groups.keys), times, values))
        return rows

    def _compute_in_place(self, table: Table, series_keys: Array) -> TrainingScales | None:
        """`_compute_sorted` for arrays in memory with one column of series IDs. Sorted rows are not copied."""
        if not isinstance(table, MemoryTable) or not isinstance(self.outcome, Column) or self.time is None:
            return None
        values, times = map(table.get_numeric_column, [self.outcome.name, self.time.column])
        if values is None or times is None or len(self.series_columns) != 1:
            return None
        request, numbers = ColumnRequest(labels=self.series_columns), values.read_numbers()
        # Timestamps stay integers. NaT is the smallest, which makes an uneven step.
        is_integer = times.values.dtype.kind in "iM" and times.values.itemsize == 8
        raw_times = times.values.view(np.int64) if is_integer else times.read_numbers()

        def compute_sorted(rows: _Rows, get_labels: Callable[[Array], Labels]) -> TrainingScales | None:
            def hash_ids(starts: Array) -> Array:
                return hash_rows(Block(starts, labels={request.labels[0]: get_labels(starts)}), request)[0]

            scales = self._compute_sorted(rows, hash_ids, series_keys)
            if scales is None or not is_integer:
                return scales
            return scales._replace(last_times=NumericColumn(scales.last_times.view(times.values.dtype)).read_numbers())

        ids = table.get_numeric_column(request.labels[0])
        if ids is not None and ids.values.dtype.kind in "iu":
            rows = _Rows(np.ascontiguousarray(ids.values, np.int64), raw_times, numbers)
            if scales := compute_sorted(rows, lambda starts: ids[starts].read_labels()):
                return scales
        (block,) = table.slice_rows(request, 0, table.row_count).read_blocks()
        (labels,) = block.labels.values()
        if labels.codes.min() < 0:
            return None
        rows = _Rows(labels.codes, raw_times, numbers)
        if scales := compute_sorted(rows, labels.__getitem__):
            return scales
        rows = _sort_even_series(rows, len(labels.levels))
        return compute_sorted(rows, replace(labels, codes=rows.series_keys).__getitem__)

    def _average_errors(self, values: Array, starts: Array, ends: Array) -> Array:
        """Return the scale of each range of rows. It is not positive for a range of at most `lag` rows."""
        errors = np.empty(len(values) + 1)
        error_count = max(len(values) - self.lag, 0)
        errors[error_count:] = 0
        np.subtract(values[self.lag :], values[:error_count], out=errors[:error_count])
        (np.abs if self.power == 1 else np.square)(errors, out=errors)
        counts = np.maximum(ends - self.lag - starts, 0)
        sums = np.add.reduceat(errors, np.column_stack([starts, starts + counts]).ravel())[::2]
        return np.asarray(np.where(counts > 0, sums / np.maximum(counts, 1), 0) ** (1 / self.power))

    def _compute_sorted(
        self, rows: _Rows, get_keys: Callable[[Array], Array], series_keys: Array
    ) -> TrainingScales | None:
        """Return None unless each requested series is contiguous and evenly spaced, and has a scale."""
        # `_sort_even_series` interleaves the times and the values, and copying them would cost more than it saves.
        ids, times, values = (as_kernel_array(column) if column.flags.c_contiguous else column for column in rows)
        ids, first_step = ids.view(f"i{ids.itemsize}"), float(times[1] - times[0])
        if ids[0] != ids[1] or not first_step > 0:
            return None
        steps = first_step / _MAX_STEP_RATIO**0.5, first_step * _MAX_STEP_RATIO**0.5

        def summarise_batch(start: int) -> tuple[Array, Array]:
            batch = start, min(start + _ROWS_PER_BATCH, len(ids))
            return summarise_series(ids, times, values, batch, self.lag, self.power == 2, steps)

        summaries = map_on_threads(summarise_batch, range(0, len(ids), _ROWS_PER_BATCH))
        starts, means = map(np.concatenate, zip(*summaries, strict=True))
        keys = get_keys(starts)
        order = np.argsort(keys)
        sorted_keys = keys[order]
        indices = order[np.searchsorted(sorted_keys, series_keys).clip(max=len(order) - 1)]
        scales = means[indices] ** (1 / self.power)
        is_valid = (keys[indices] == series_keys) & (scales > 0) & (scales < np.inf)
        if not is_valid.all() or (sorted_keys[1:] == sorted_keys[:-1]).any():
            return None
        last_rows = np.append(starts[1:], len(ids)) - 1
        return TrainingScales(scales, np.zeros(len(scales), dtype=int), times[last_rows[indices]])

    def _compute_and_diagnose(
        self, rows: _Rows, series_keys: Array, cutoffs: Array | None, has_dates: bool
    ) -> TrainingScales:
        """`rows` are sorted. An incomplete row counts as a missing period."""
        is_complete = np.isfinite(rows.times) & np.isfinite(rows.values)
        rows = _Rows(*(column[is_complete] for column in rows))
        if self.is_consecutive:
            steps = np.diff(np.flatnonzero(is_complete))
        else:
            steps = np.diff(_count_business_days(rows.times) if has_dates else rows.times)
        starts, ends = (np.searchsorted(rows.series_keys, series_keys, side) for side in ("left", "right"))
        if cutoffs is not None:  # complex numbers sort by their real and then their imaginary part
            series_starts = np.searchsorted(rows.series_keys, rows.series_keys)
            ends = np.minimum(ends, np.searchsorted(series_starts + 1j * rows.times, starts + 1j * cutoffs, "right"))
        order = np.argsort(starts, kind="stable")  # `reduceat` also sums the rows between consecutive ranges
        scales = np.empty(len(starts))
        scales[order] = self._average_errors(rows.values, starts[order], ends[order])

        positive_steps = steps[(steps > 0) & (rows.series_keys[1:] == rows.series_keys[:-1])]
        usual_step = np.quantile(positive_steps, 0.5, method="lower") if len(positive_steps) else 1
        is_uneven = (steps > usual_step * _MAX_STEP_RATIO) | (steps < usual_step / _MAX_STEP_RATIO)

        def has_any_step(is_flagged: Array) -> Array:
            preceding_counts = np.concatenate([[0], np.cumsum(is_flagged)])
            return np.asarray(preceding_counts.take(ends - 1, mode="clip") > preceding_counts.take(starts, mode="clip"))

        conditions = {
            ScaleProblem.TOO_FEW_ROWS: ends - starts <= self.lag,
            ScaleProblem.REPEATED_TIME: has_any_step(steps == 0),
            ScaleProblem.GAP: has_any_step(is_uneven),
            ScaleProblem.ZERO_SCALE: ~((scales > 0) & (scales < np.inf)),
        }
        problems = np.select(list(conditions.values()), list(conditions))
        return TrainingScales(scales, problems, np.append(rows.times, np.nan)[ends - 1])


def _sort_even_series(rows: _Rows, series_count: int) -> _Rows:
    """As `_sort_rows`, for series codes from 0. A series that is not evenly spaced gets a time that is out of step."""
    codes, times, values = map(as_kernel_array, rows)
    halves = [slice(len(codes) // 2), slice(len(codes) // 2, None)]
    # A row's time and value share a cache line, which halves the memory traffic of scattering them.
    pairs = np.empty((len(codes), 2))
    sorted_times, sorted_values = pairs.view(times.dtype)[:, 0], pairs[:, 1]

    def measure_half(half: slice) -> Array:
        # A position that stays unwritten is missing, so `summarise_series` rejects its series.
        sorted_times[half] = np.iinfo(np.int64).min if times.dtype.kind == "i" else np.nan
        spans = np.tile([np.inf, -np.inf, 0.0], (series_count, 1))
        measure_series(codes[half], times[half], spans)
        return spans

    first_times, last_times, lengths = np.transpose(list(map_on_threads(measure_half, halves)))
    first_times, counts = first_times.min(axis=1), lengths.sum(axis=1).astype(np.intp)
    durations = last_times.max(axis=1) - first_times
    rates = np.where(durations > 0, (counts - 1) / durations, 0.0)
    grids = np.column_stack([first_times, rates, np.cumsum(counts) - counts + 0.5])

    def scatter_half(half: slice) -> None:
        scatter_rows(codes[half], times[half], values[half], grids, sorted_times, sorted_values)

    list(map_on_threads(scatter_half, halves))
    return _Rows(np.arange(series_count, dtype=codes.dtype).repeat(counts), sorted_times, sorted_values)


def _sort_rows(rows: _Rows) -> _Rows:
    """Sort by series and then time. Ties keep their order."""
    (series_ranks, series_count), (time_ranks, time_count) = map_on_threads(_rank_values, rows[:2])
    ranks, row_bits = series_ranks * time_count + time_ranks, len(time_ranks).bit_length()
    if (series_count * time_count).bit_length() + row_bits < 64:  # sorting integers is far faster than `argsort`
        order = np.sort(ranks << row_bits | np.arange(len(ranks))) & ((1 << row_bits) - 1)
    else:
        order = np.argsort(ranks, kind="stable")
    return _Rows(*map_on_threads(lambda column: column.take(order), rows))


def _rank_values(values: Array) -> tuple[Array, int]:
    """Return the dense rank of each value, and the number of distinct values."""
    index = KeyIndex(values.dtype)
    codes = np.concatenate([index.encode_keys(batch) for batch in np.array_split(values, 1 + (len(values) >> 15))])
    return np.argsort(np.argsort(index.keys)).take(codes), len(index)


def _count_business_days(days: Array) -> Array:
    """Renumber dates without the weekends if no date is on one, so that a weekend is not a missing period."""
    dates = days.astype(np.int64).astype("datetime64[D]")
    if (days % 1).any() or not np.is_busday(dates).all():
        return days
    return np.busday_count(np.datetime64("1970-01-01"), dates)

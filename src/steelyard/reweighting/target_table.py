"""Estimate the target's margins from a table of inputs sampled from the target population."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.table import Array, Block, ColumnRequest, Table
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset
from steelyard.expressions.name_resolution import find_name, resolve_column
from steelyard.formatting import format_number, format_percent
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list
from steelyard.objective.bound_objective import open_data
from steelyard.options import DataOptions
from steelyard.reweighting.loss_stream import Extrema, LossBlock, LossStream
from steelyard.reweighting.margins import (
    MAX_CATEGORIES,
    BinnedMargin,
    CategoricalMargin,
    TargetMargin,
    check_category_count,
    normalise_label,
)
from steelyard.reweighting.raking import rake_to_margins

_MAX_CATEGORICAL_VALUES = 12  # a numeric column with more distinct values is continuous
_MAX_QUANTILE_SAMPLE = 200_000
_MAX_BINS = 100
_MIN_RECORDS_PER_BIN = 2


class _ColumnSketch(NamedTuple):
    """A mergeable summary of a continuous column of the sample."""

    row_count: int
    subsamples: list[Array]
    extrema: Extrema


class TargetTable(FrozenDataclass):
    """The target's columns. Continuous ones are binned later, because the bins depend on the sample."""

    records: Dataset
    target_names: dict[str, str]  # from each column's name in the data to its name in the target
    categorical_margin: CategoricalMargin | None  # the joint distribution of all categorical columns
    continuous_values: dict[str, Array]  # sorted

    @property
    def request(self) -> ColumnRequest:
        labels = () if self.categorical_margin is None else self.categorical_margin.columns
        return ColumnRequest(tuple(self.continuous_values), labels)

    def build_margins(self, stream: LossStream, data_row_count: int) -> tuple[list[TargetMargin], list[str]]:
        """Return the margins, and a note for each column where the target extends beyond the sample."""
        margins: list[TargetMargin] = []
        if self.categorical_margin is not None:
            margins.append(self.categorical_margin)
            rake_to_margins(stream, margins)  # raises an error that names any category missing from the sample
        sketches = self._sketch_sample(stream, data_row_count)
        binned_margins, notes = [], []
        for name, target_values in self.continuous_values.items():
            if name not in sketches:
                continue
            sketch = sketches[name]
            sample_values = np.sort(np.concatenate(sketch.subsamples))
            notes += _check_overlap(name, target_values, sample_values, sketch)
            bin_count = _choose_bin_count(min(sketch.row_count, len(target_values)), len(self.continuous_values))
            binned_margins.append(_build_bins(name, target_values, sample_values, bin_count))
        if len(binned_margins) < len(self.continuous_values):
            raise InputError(
                _(
                    "No record lies within the target's ranges of {names}. Collect records there.",
                    names=format_list(self.continuous_values),
                )
            )
        return margins + self._measure_shares(binned_margins), notes

    def _sketch_sample(self, stream: LossStream, data_row_count: int) -> dict[str, _ColumnSketch]:
        """Summarise each continuous column, over the records that are within the target in every other column."""
        categorical_margin = self.categorical_margin
        ranges = {name: (values[0], values[-1]) for name, values in self.continuous_values.items()}

        def sketch_block(rows: LossBlock) -> dict[str, _ColumnSketch]:
            columns = rows.block.numbers
            in_range = {name: (columns[name] >= low) & (columns[name] <= high) for name, (low, high) in ranges.items()}
            if categorical_margin is None:
                in_categories = np.ones(len(rows), dtype=bool)
            else:
                in_categories = categorical_margin.encode_rows(rows.block) >= 0
            sketches = {}
            for name in ranges:
                masks = [in_categories, *(mask for other, mask in in_range.items() if other != name)]
                values = columns[name][np.all(masks, axis=0)]
                if len(values):
                    subsample = _subsample_quantiles(values, data_row_count)
                    sketches[name] = _ColumnSketch(len(values), [subsample], Extrema(values.min(), values.max()))
            return sketches

        return stream.map_reduce(sketch_block)

    def _measure_shares(self, margins: list[BinnedMargin]) -> list[TargetMargin]:
        target_names = self.target_names

        def count_bins(block: Block) -> tuple[Array, ...]:
            counts = []
            for margin in margins:
                bins = np.searchsorted(margin.edges, block.numbers[target_names[margin.title]])
                counts.append(np.bincount(bins, minlength=len(margin.category_names)))
            return tuple(counts)

        bin_counts = self.records.map_reduce(count_bins)
        return [
            replace(margin, shares=counts / counts.sum()) for margin, counts in zip(margins, bin_counts, strict=True)
        ]


def read_target_table(
    target: Any,
    target_columns: Sequence[str] | str | None,
    data: Table,
    reserved_columns: Collection[str],
    options: DataOptions,
) -> TargetTable:
    """Read `target_columns`, by default all shared columns except `reserved_columns`, which are not inputs."""
    target_options: Any = {key: value for key, value in options.items() if key in ("missing", "executor")}
    table = open_data(target, target_options)
    if target_columns is None:
        names = [
            name for name in data.column_names if name not in reserved_columns and find_name(name, table.column_names)
        ]
    elif isinstance(target_columns, str):
        names = [resolve_column(target_columns, data)]
    else:
        names = [resolve_column(name, data) for name in target_columns]
    if not names:
        raise InputError(
            _(
                "The target table shares no input column with the data. It has: {names}. Name the columns to match "
                "with target_columns=.",
                names=format_list(table.column_names),
            )
        )
    try:
        return _summarise_target(table, {name: resolve_column(name, table) for name in names}, data, target_options)
    except InputError as error:
        raise InputError(_("In the target table: {problem}", problem=error.text)) from None


def _summarise_target(table: Table, target_names: dict[str, str], data: Table, options: DataOptions) -> TargetTable:
    numeric = {
        name: target_name
        for name, target_name in target_names.items()
        if table.get_column_kind(target_name) != "text" and data.get_column_kind(name) != "text"
    }
    text_columns = tuple(target_name for name, target_name in target_names.items() if name not in numeric)
    request = ColumnRequest(tuple(numeric.values()), text_columns)
    row_count = table.row_count

    def subsample_block(block: Block) -> dict[str, list[Array]]:
        return {name: [_subsample_quantiles(block.numbers[column], row_count)] for name, column in numeric.items()}

    subsamples = Dataset(table, request, None, options).without_digest().map_reduce(subsample_block)
    sorted_values = {name: np.sort(np.concatenate(subsamples[name])) for name in numeric}
    continuous_values = {name: values for name, values in sorted_values.items() if not _is_categorical(values)}
    categorical = tuple(name for name in target_names if name not in continuous_values)
    label_columns = tuple(target_names[name] for name in categorical)
    dataset = Dataset(table, request | ColumnRequest(labels=label_columns), None, options)

    def count_combinations(block: Block) -> dict[tuple[str, ...], int]:
        counts = Counter(zip(*(block.labels[column].to_strings().tolist() for column in label_columns), strict=True))
        check_category_count(len(counts))
        return dict(counts)

    margin = _build_joint_margin(categorical, dataset.map_reduce(count_combinations)) if categorical else None
    return TargetTable(dataset, target_names, margin, continuous_values)


def _subsample_quantiles(values: Array, column_size: int) -> Array:
    """Return evenly spaced order statistics of a block, or all its values if the whole column is small."""
    step = math.ceil(column_size / _MAX_QUANTILE_SAMPLE)
    if step == 1:
        return values
    return np.sort(values)[min(step, len(values)) // 2 :: step].copy()


def _is_categorical(sorted_values: Array) -> bool:
    """Test for a few distinct values, which are integers or often repeated."""
    distinct_count = 1 + np.count_nonzero(np.diff(sorted_values))
    if distinct_count > _MAX_CATEGORICAL_VALUES:
        return False
    return bool((sorted_values == np.rint(sorted_values)).all() or 3 * distinct_count <= len(sorted_values))


def _build_joint_margin(columns: tuple[str, ...], counts: dict[tuple[str, ...], int]) -> CategoricalMargin:
    check_category_count(len(counts))
    canonical_labels: dict[tuple[Any, ...], tuple[str, ...]] = {}
    totals: Counter[tuple[str, ...]] = Counter()
    for labels in sorted(counts):
        canonical = canonical_labels.setdefault(tuple(map(normalise_label, labels)), labels)
        totals[canonical] += counts[labels]
    shares = np.array(list(totals.values())) / totals.total()
    return CategoricalMargin(columns, tuple(", ".join(labels) for labels in totals), shares, tuple(totals))


def _check_overlap(name: str, target: Array, sample: Array, sketch: _ColumnSketch) -> list[str]:
    """Reject a gap in the sample that holds much of the target. Return a note on any smaller extrapolation."""
    minimum, maximum = float(sketch.extrema.minimum), float(sketch.extrema.maximum)
    boundaries = np.concatenate([[-np.inf, minimum], sample, [maximum, np.inf]])
    gap_counts = np.searchsorted(target, boundaries[1:]) - np.searchsorted(target, boundaries[:-1], side="right")
    gap_shares = gap_counts / len(target)
    largest = int(gap_shares.argmax())
    # For similar distributions, the share between adjacent order statistics is about 1/n, and rarely exceeds 15/n.
    max_share = min(0.5, max(0.05, 30 / sketch.row_count) + 2 / len(target))
    if gap_shares[largest] > max_share:
        unsupported = target[(target > boundaries[largest]) & (target < boundaries[largest + 1])]
        raise InputError(
            _(
                "{share} of the target has {name} from {low} to {high}, where the sample has no record. Collect "
                "records there, or leave those rows out of the target.",
                share=format_percent(gap_shares[largest]),
                name=name,
                low=format_number(unsupported[0]),
                high=format_number(unsupported[-1]),
            )
        )
    extrapolated_share = gap_shares[0] + gap_shares[-1]
    if extrapolated_share <= 0:
        return []
    note = _(
        "{share} of the target has {name} beyond the sample's {low} to {high}, and is taken to be like the nearest "
        "records.",
        share=format_percent(extrapolated_share),
        name=name,
        low=format_number(minimum),
        high=format_number(maximum),
    )
    return [note]


def _choose_bin_count(row_count: int, column_count: int) -> int:
    return max(2, int(min(_MAX_BINS, MAX_CATEGORIES / column_count / 2, 1.5 * math.sqrt(row_count) / column_count)))


def _build_bins(name: str, target: Array, sample: Array, bin_count: int) -> BinnedMargin:
    """Cut at the target's quantiles, and merge bins with too few sample records. The shares are left empty."""
    low, high = target[0], target[-1]
    sample = sample[(sample >= low) & (sample <= high)]
    edges, previous_rank = [], 0
    for edge in np.unique(target[np.arange(1, bin_count) * len(target) // bin_count]):
        rank = int(np.searchsorted(sample, edge, side="right"))
        if min(rank - previous_rank, len(sample) - rank) >= _MIN_RECORDS_PER_BIN and edge < high:
            edges.append(float(edge))
            previous_rank = rank
    bin_names = tuple(f"{format_number(start)} – {format_number(end)}" for start, end in pairwise([low, *edges, high]))
    return BinnedMargin((name,), bin_names, np.empty(0), np.array(edges), low, high)

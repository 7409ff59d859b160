"""Fitting a model separately to each group of a table. An error in one group does not affect the others."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import field, replace
from functools import lru_cache, partial

import numpy as np

from steelyard.data.table import Block, ColumnRequest, Labels, Partition, Table, concatenate_blocks
from steelyard.data.threads import map_on_threads
from steelyard.errors import InputError
from steelyard.estimation.family import is_convex
from steelyard.estimation.group_rows import GroupedRows, GroupTable, SpilledGroups, build_partitions
from steelyard.execution.dataset import Dataset, RecordCounts
from steelyard.execution.executor import map_partitions
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list, get_language, join_messages, use_language
from steelyard.models.specification import FitSpecification
from steelyard.objective.series_weights import ScaledTable
from steelyard.results.calibration import summarise_standards
from steelyard.results.fit import Fit
from steelyard.results.grouped_fit import Fits, GroupFit
from steelyard.results.record import lazy_field
from steelyard.results.statement import build_statement
from steelyard.scoring.classes import sort_levels
lazy from steelyard.estimation.nonlinear.batched import fit_groups_batched
lazy from steelyard.estimation.nonlinear.build_problem import read_start

MAX_GROUPS = 100_000
_MAX_IN_MEMORY_CELLS = 20_000_000  # a larger table is sorted into batches of groups on disk
_MAX_BATCH_CELLS = 4_000_000
_MAX_FILTERED_GROUPS = 3  # so few groups of a large table are read directly, each through a row filter
_MIN_THREADED_GROUP_SIZE = 2_000  # smaller fits spend their time in Python, holding the GIL


class _GroupBatch(FrozenDataclass):
    """Groups that are available together, by their index in `names`."""

    names: Sequence[str]
    select_group: Callable[[int], Dataset]
    fit_dataset: Callable[[Dataset], Fit]
    lang: str
    use_threads: bool = False
    solved_groups: dict[int, GroupFit] = field(default_factory=dict)  # by the batched nonlinear solver

    def fit_group(self, index: int) -> GroupFit:
        if index in self.solved_groups:
            return self.solved_groups[index]
        try:
            with np.errstate(all="ignore"), use_language(self.lang):  # worker threads inherit neither
                return _build_group_fit(self.names[index], self.fit_dataset(self.select_group(index)))
        except InputError as error:
            return _build_failed_group(self.names[index], error.text)

    def iter_fits(self) -> Iterator[GroupFit]:
        indices = range(len(self.names))
        return map_on_threads(self.fit_group, indices) if self.use_threads else map(self.fit_group, indices)


class _GroupFitter:
    """The rows are not validated until they are fitted, so that a missing value fails only its own group."""

    def __init__(
        self,
        specification: FitSpecification,
        by: str,
        fit_dataset: Callable[[Dataset], Fit],
        *,
        allow_batching: bool,
        is_subset: bool,
    ) -> None:
        self._specification, self._by = specification, by
        self._fit_dataset, self._lang = fit_dataset, get_language()
        self._bound_objective = specification.bound_objective
        is_scaled = self._bound_objective.objective.is_scaled
        if is_scaled:  # each series is weighted anew in each group
            specification = replace(specification, bound_objective=self._bound_objective.split_series(by))
        dataset = specification.open_dataset()
        self._model_request, self._weights, self._denominator = dataset.request, dataset.weights, dataset.denominator
        self._source_request, self._scaled_table = dataset.request, None
        if isinstance(dataset.table, ScaledTable) and not is_subset:  # the blocks of a subset have their scales
            self._source_request, self._scaled_table = dataset.table.get_source_request(dataset.request), dataset.table
        self.request = self._source_request | ColumnRequest(labels=(by,))
        start = (
            None if is_convex(specification) else read_start(specification)
        )  # an invalid start fails the call, not each group
        self._batched_start = start if allow_batching and not is_scaled else None

    def fit_groups(self) -> list[GroupFit]:
        column_count = len(self.request.numbers + self.request.labels)
        if self._bound_objective.table.row_count * column_count <= _MAX_IN_MEMORY_CELLS:
            return self.fit_blocks(self._read_blocks())
        group_sizes = self._count_group_rows()
        if len(group_sizes) <= _MAX_FILTERED_GROUPS and self._scaled_table is None:
            return list(self._filter_groups(list(group_sizes)).iter_fits())
        return self._fit_spilled_groups(group_sizes, _MAX_BATCH_CELLS // column_count)

    def fit_blocks(self, blocks: Iterable[Block]) -> list[GroupFit]:
        block = concatenate_blocks(list(blocks))
        names = list(self._count_group_rows(block.labels[self._by]))
        rows = self._assign_groups(block, {name: index for index, name in enumerate(names)})
        return list(self._build_batch(names, rows.sort_by_group()).iter_fits())

    def _filter_groups(self, names: Sequence[str]) -> _GroupBatch:
        by, bound_objective = self._by, self._bound_objective
        dataset = bound_objective.open_dataset(self.request)

        def select_group(index: int) -> Dataset:
            group_codes = {names[index]: 0}
            return dataset.filter_rows(lambda rows: rows.labels[by].recode(group_codes) == 0)

        return _GroupBatch(names, select_group, self._fit_dataset, self._lang)

    def _fit_spilled_groups(self, group_sizes: dict[str, int], max_rows: int) -> list[GroupFit]:
        """Keep only each group's summary. A `Fit` refers to its rows, so it is computed again on first access."""
        names = list(group_sizes)
        index_by_name = {name: index for index, name in enumerate(names)}
        parts = (self._assign_groups(block, index_by_name) for block in self._read_blocks())
        spilled = SpilledGroups(parts, list(group_sizes.values()), max_rows)

        @lru_cache(maxsize=1)
        def open_batch(indices: range) -> _GroupBatch:
            batch_names = names[indices.start : indices.stop]
            if group_sizes[batch_names[0]] > max_rows:
                dataset = self._open_group(spilled.partitions[indices])
                return _GroupBatch(batch_names, lambda _index: dataset, self._fit_dataset, self._lang)
            block, group_indices = spilled.read_batch(indices)
            with np.errstate(all="ignore"):
                return self._build_batch(batch_names, GroupedRows(block, group_indices - indices.start))

        def refit_group(indices: range, index: int) -> Fit | None:
            return open_batch(indices).fit_group(index).fit

        return [
            group if group.status == "error" else _replace_fit(group, partial(refit_group, indices, index))
            for indices in spilled.batches
            for index, group in enumerate(open_batch(indices).iter_fits())
        ]

    def _build_batch(self, names: Sequence[str], sorted_rows: GroupedRows) -> _GroupBatch:
        def select_group(index: int) -> Dataset:
            return self._open_group(build_partitions(sorted_rows.select_groups(index, index + 1).block))

        solved_groups = {}
        if self._batched_start is not None:
            solved_groups = fit_groups_batched(
                self._specification, self._batched_start, *sorted_rows, names, select_group
            )
        use_threads = len(sorted_rows.block) > _MIN_THREADED_GROUP_SIZE * len(names) and len(names) > 1
        return _GroupBatch(names, select_group, self._fit_dataset, self._lang, use_threads, solved_groups)

    def _open_group(self, partitions: Sequence[Partition]) -> Dataset:
        bound_objective = self._bound_objective
        table: Table = GroupTable(bound_objective.table, partitions)
        if self._scaled_table is not None:
            table = self._scaled_table.select_cells(table)
        return Dataset(
            table,
            self._model_request,
            self._weights,
            {**bound_objective.options, "executor": None},
            self._denominator,
        )

    def _read_blocks(self) -> Iterator[Block]:
        partitions, executor = (
            self._bound_objective.table.get_partitions(self.request),
            self._bound_objective.options.get("executor"),
        )
        for blocks in map_partitions(lambda part: list(part.read_blocks()), partitions, executor, streaming=True):
            yield from blocks

    def _assign_groups(self, block: Block, index_by_name: dict[str, int]) -> GroupedRows:
        model_labels = {name: block.labels[name] for name in self._source_request.labels}
        unweighted = replace(block, labels=model_labels, weights=None, denominators=None)  # each group has its own
        return GroupedRows(unweighted, block.labels[self._by].recode(index_by_name))

    def _count_group_rows(self, all_labels: Labels | None = None) -> dict[str, int]:
        """Return the size of each group, in sorted order. Missing labels require a pass, which applies `missing`."""
        by, table = self._by, self._bound_objective.table
        block_counts: Iterable[Counter[str]]
        if all_labels is not None and all_labels.codes.min() >= 0:
            block_counts = [_count_labels(all_labels)]
        else:
            dataset = Dataset(table, ColumnRequest(labels=(by,)), None, self._bound_objective.options)
            block_counts = dataset.map_blocks(lambda block: _count_labels(block.labels[by]))
        sizes: Counter[str] = Counter()
        for counts in block_counts:
            sizes.update(counts)
            if len(sizes) > MAX_GROUPS:
                raise InputError(
                    _(
                        "Column {name} has more groups than the limit of {limit}. Split the table.",
                        name=by,
                        limit=f"{MAX_GROUPS:,}",
                    )
                )
        return {name: sizes[name] for name in sort_levels(sizes, table.get_level_order(by))}


def fit_groups(
    specification: FitSpecification,
    by: str,
    fit_dataset: Callable[[FitSpecification, Dataset], Fit],
    *,
    allow_batching: bool,
    subset: Dataset | None = None,
) -> Fits:
    """Call `fit_dataset` on each group of the column `by`.

    Set `allow_batching` if `fit_dataset` has no post-processing, so that nonlinear fits may be solved in batches.
    A `subset` of the records, such as a training fold, is read into memory.
    """
    fitter = _GroupFitter(
        specification,
        by,
        partial(fit_dataset, specification),
        allow_batching=allow_batching,
        is_subset=subset is not None,
    )
    groups = fitter.fit_groups() if subset is None else fitter.fit_blocks(subset.map_blocks(lambda block: block))
    return _build_grouped_result(specification, by, fitter.request, groups)


def _count_labels(labels: Labels) -> Counter[str]:
    """Count the rows of each observed level. No label may be missing, and levels need not be distinct."""
    labels = labels.compact_levels()
    counts: Counter[str] = Counter()
    for level, count in zip(labels.levels, np.bincount(labels.codes).tolist(), strict=False):
        if count:
            counts[level] = counts.get(level, 0) + count
    return counts


def _replace_fit(group: GroupFit, compute_fit: Callable[[], Fit | None]) -> GroupFit:
    summary = {name: getattr(group, name) for name in GroupFit._get_field_names() if name != "fit"}
    return GroupFit(**summary, fit=lazy_field(compute_fit))


def _build_group_fit(name: str, fit: Fit) -> GroupFit:
    problems: list[str] = []
    if fit.runaway:
        problems.append(_("{names} diverge to infinity.", names=format_list(fit.runaway)))
    elif fit.status == "unproved":
        problems += fit.notes
    if fit.dependent:
        problems.append(_("The data cannot determine {names}.", names=format_list(fit.dependent)))
    if fit.standards is not None and not fit.standards.passed:
        problems.append(summarise_standards(fit.standards))
    return GroupFit(
        name=name,
        status=fit.status,
        n=fit.n,
        params=fit.params,
        stderr=lazy_field(lambda: fit.stderr),
        value=fit.value,
        problem=join_messages(problems) if problems else None,
        fit=fit,
    )


def _build_failed_group(name: str, problem: str) -> GroupFit:
    return GroupFit(name=name, status="error", n=0, params=None, stderr=None, value=None, problem=problem, fit=None)


def _build_grouped_result(
    specification: FitSpecification, by: str, request: ColumnRequest, groups: list[GroupFit]
) -> Fits:
    objective, table = specification.bound_objective.objective, specification.bound_objective.table
    record_count = sum(group.n for group in groups)
    statement = build_statement(objective, RecordCounts(record_count, record_count, 0, record_count, 0))
    description = _(
        "in each group, {loss} loss under the aggregate {aggregate}", loss=objective.loss, aggregate=objective.aggregate
    )
    result = Fits(
        model=specification.model.text,
        parameters=list(specification.model.params),
        derived=[definition.name for definition in specification.derived],
        by=by,
        objective=statement._replace(text=description),
        unit=objective.get_value_unit(specification.model.outcome_unit),
        n=record_count,
        dropped=_count_dropped_records(specification, request),
        groups=groups,
        reading=table.get_notes(request),
        scope=_("Each group was fitted by itself. Its status says what is shown for its own records."),
    )
    return result._add_input_paths(*table.paths)


def _count_dropped_records(specification: FitSpecification, request: ColumnRequest) -> int:
    if specification.bound_objective.options.get("missing") == "drop":
        with suppress(InputError):  # an invalid weight is reported by its own group
            return specification.bound_objective.open_dataset(request).without_digest().counts.dropped_count
    return 0

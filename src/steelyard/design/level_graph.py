"""Absorbed categories as a hypergraph: its nodes are levels, and each edge is a cell, with one level of each category.

With two categories it is a bipartite graph, and a cell holds all the rows of its levels. With more, a cell is one row.
A table of values by level has the levels of the first category, followed by those of each other.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial, reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from steelyard.data.table import Array
from steelyard.data.threads import get_cpu_count, map_on_threads_if_many
from steelyard.design import level_kernels as kernels
from steelyard.design.level_codes import CodedCategory
from steelyard.design.level_kernels import get_kernel
from steelyard.frozen import FrozenDataclass
lazy from steelyard.design import level_lane_kernels as lane_kernels
lazy from steelyard.jit.arrays import allocate_aligned

_MIN_CELLS_PER_TASK = 100_000
_MIN_TASK_CELLS_PER_LEVEL = 32  # Each task has its own sums by level.
_MAX_TASK_COUNT = 8


def choose_task_count(item_count: int, min_task_items: int, min_items_per_table: int = 0) -> int:
    """Return a power of two that depends only on the data, so that no sum depends on the number of cores.

    A task with its own table of sums needs `min_items_per_table` to pay for it, but the second task always does.
    """
    count = min(_MAX_TASK_COUNT, item_count // min_task_items, max(2, item_count // max(1, min_items_per_table)))
    return 1 << (max(1, count).bit_length() - 1)


def map_tasks[Item, Output](function: Callable[[Item], Output], items: Sequence[Item]) -> list[Output]:
    return list(map_on_threads_if_many(function, items))


def subtract_level_values(columns: Array, codes: Array, table: Array, use_jit: bool) -> None:
    if use_jit:
        lane_kernels.subtract_level_values(columns, codes, table, lane_kernels.make_width(len(columns)))
    else:
        columns -= table[codes].T


def add_to_levels(table: Array, codes: Array, columns: Array, use_jit: bool) -> None:
    if use_jit:
        lane_kernels.add_to_levels(table, codes, columns, lane_kernels.make_width(len(columns)))
        return
    for totals, column in zip(table.T, columns, strict=True):
        np.add.at(totals, codes, column)


def sort_by_level(codes: Array, values: Array, starts: Array, slots: Array, row_slots: Array, use_jit: bool) -> None:
    """Write `values` to `slots`, stably sorted by `codes`, whose runs begin at `starts`. `row_slots` may be empty."""
    if not use_jit:
        order = np.argsort(codes, kind="stable")
        slots[:], row_slots[order[: len(row_slots)]] = values[order], np.arange(len(row_slots))
        return

    def sort_half(is_backward: bool) -> None:
        middle = len(codes) // 2
        rows, edges = (slice(middle, None), starts[1:]) if is_backward else (slice(middle), starts[:-1])
        lane_kernels.sort_by_level(codes[rows], values[rows], edges.copy(), slots, row_slots[rows], is_backward)

    map_tasks(sort_half, (False, True))


class SpanningForest(NamedTuple):
    edges: Array  # a row each for the first levels, the second levels and the cells
    edge_count: int
    second_components: Array  # for each level of the second category, one level that represents its component


class LevelGraph:
    """The cells, in compressed sparse row form by the levels of the first category.

    `codes` has a row for each other category, and counts their levels from the first one of the second category.
    """

    def __init__(self, categories: Sequence[CodedCategory], needs_row_cells: bool, use_jit: bool) -> None:
        self.use_jit, first, row_count = use_jit, categories[0], len(categories[0].codes)
        self.offsets = tuple(accumulate((len(category.levels) for category in categories), initial=0))
        self.first_count, self.second_count = len(first.levels), len(categories[1].levels)
        self.level_count, self.other_count = self.offsets[-1], self.offsets[-1] - self.first_count
        self.level_row_counts = np.concatenate([category.row_counts for category in categories])
        self.row_cells = np.empty(row_count * needs_row_cells, np.uint32)
        self.codes = np.empty((len(categories) - 1, row_count), np.uint32)
        self.cell_counts, self.cell_row_counts = first.row_counts, np.broadcast_to(np.uint32(1), row_count)
        self.starts = np.cumulative_sum(first.row_counts, dtype=np.uint32, include_initial=True)
        for category, slots in zip(categories[1:], self.codes, strict=True):
            sort_by_level(first.codes, category.codes, self.starts, slots, self.row_cells, use_jit)
        for codes, offset in zip(self.codes[1:], self.offsets[2:], strict=False):
            codes += offset - self.first_count
        if self.is_bipartite:
            self._merge_cells()

    @property
    def is_bipartite(self) -> bool:
        return len(self.codes) == 1

    def _merge_cells(self) -> None:
        row_starts, slots = self.starts, self.codes[0]

        def merge_cells(bounds: tuple[int, int]) -> tuple[Array, Array, Array]:
            starts, latest_cells = row_starts[bounds[0] : bounds[1] + 1], np.full(self.second_count, -1, np.int32)
            (codes, counts), ends = np.empty((2, starts[-1] - starts[0]), np.uint32), np.empty_like(starts[1:])
            get_kernel(kernels.merge_cells, self.use_jit)(starts, slots, latest_cells, codes, counts, ends)
            return np.diff(ends, prepend=np.uint32(0)), codes[: ends[-1]], counts[: ends[-1]]

        # The cells do not depend on how the levels are split.
        task_count = min(self.first_count, get_cpu_count(), choose_task_count(len(slots), _MIN_CELLS_PER_TASK))
        level_ranges = list(pairwise(task * self.first_count // task_count for task in range(task_count + 1)))
        parts = zip(*map_tasks(merge_cells, level_ranges), strict=True)
        self.cell_counts, codes, self.cell_row_counts = map(np.concatenate, parts)
        self.codes, self.starts = (
            codes[None],
            np.cumulative_sum(self.cell_counts, dtype=np.uint32, include_initial=True),
        )
        if len(self.row_cells):
            for start, stop in level_ranges:  # each task numbered its cells from 0
                slots[row_starts[start] : row_starts[stop]] += self.starts[start]
            map_tasks(lambda rows: slots.take(rows, out=rows, mode="wrap"), np.array_split(self.row_cells, task_count))

    def find_forest(self, weights: Array, category: int = 1) -> SpanningForest:
        """Take each cell of positive weight as an edge between its first level and its level of `category`."""
        components = np.arange(self.offsets[category + 1] - self.offsets[category], dtype=np.uint32)
        edges = np.empty((3, self.first_count + len(components)), np.uint32)
        choose_cells = get_kernel(kernels.choose_forest_cells, self.use_jit)
        edge_count = choose_cells(self.starts, self.get_codes(category), weights, components, edges)
        return SpanningForest(edges, edge_count, components.astype(np.intp))

    def get_codes(self, category: int) -> Array:
        """Return the level of each cell, counted within `category`."""
        offset = self.offsets[category] - self.first_count
        return np.asarray(self.codes[category - 1] - np.uint32(offset) if offset else self.codes[0])

    def allocate_lanes(self, level_count: int) -> Array:
        """Return a table of zeros. Kernels are faster if no level spans two cache lines."""
        allocate = allocate_aligned if self.use_jit else np.zeros
        return allocate(level_count * kernels.LANE_COUNT).reshape(-1, kernels.LANE_COUNT)

    def split_by_category(self, table: Array) -> list[Array]:
        return [table[start:stop] for start, stop in pairwise(self.offsets)]

    @cached_property
    def first_codes(self) -> Array:
        return np.repeat(np.arange(self.first_count, dtype=np.uint32), self.cell_counts)

    @cached_property
    def level_tasks(self) -> list[Array]:
        """The levels of the first category, split into tasks."""
        levels = np.arange(self.first_count, dtype=np.uint32)
        task_count = choose_task_count(
            self.codes.size, _MIN_CELLS_PER_TASK, _MIN_TASK_CELLS_PER_LEVEL * self.other_count
        )
        return np.array_split(levels, task_count)

    @cached_property
    def linking_level_tasks(self) -> list[Array]:
        """The same, without the levels that have one cell, which add nothing to the Schur complement."""
        return [levels.compress(self.cell_counts.take(levels) > 1) for levels in self.level_tasks]


class WeightedGraph(FrozenDataclass):
    """Dᵀ·diag(h)·D, for the indicators D of all the categories. `weights` are the sums of h by cell."""

    graph: LevelGraph
    weights: Array

    @cached_property
    def _weight_sums(self) -> tuple[Array, Array]:
        """The weight of each level, and the diagonal of the Schur complement."""
        graph = self.graph
        if graph.use_jit:
            weights, sums = np.empty(graph.level_count), np.zeros((graph.other_count, 3))
            arguments = graph.starts, graph.codes, self.weights, weights[: graph.first_count], sums
            get_kernel(kernels.sum_cell_weights)(*arguments)
            weights[graph.first_count :] = sums[:, 0]
            return weights, sums[:, 1].copy()
        totals, entries = np.bincount(graph.first_codes, self.weights), self._gram_blocks[0].tocoo()
        other_shares = (totals[entries.row] - entries.data) * invert_positive(totals)[entries.row]
        other_weights = np.bincount(entries.col, entries.data, graph.other_count)
        return np.append(totals, other_weights), np.bincount(
            entries.col, entries.data * other_shares, graph.other_count
        )

    @property
    def level_weights(self) -> Array:
        return self._weight_sums[0]

    @property
    def schur_diagonal(self) -> Array:
        return self._weight_sums[1]

    @cached_property
    def first_inverses(self) -> Array:
        return invert_positive(self.level_weights[: self.graph.first_count])

    @cached_property
    def _gram_blocks(self) -> tuple[sparse.csr_array, sparse.csc_array]:
        """The products of the first category's indicators with the others', and those of the others with each other."""
        graph, (width, cell_count) = self.graph, self.graph.codes.shape
        structure, shape = (graph.codes.T.ravel(), width * np.arange(cell_count + 1)), (cell_count, graph.other_count)
        weighted = sparse.csr_array((self.weights.repeat(width), *structure), shape)
        first = sparse.csr_array((np.ones(cell_count), np.arange(cell_count), graph.starts))
        return first @ weighted, sparse.csr_array((np.ones(graph.codes.size), *structure), shape).T @ weighted

    def eliminate_first(self, vectors: Array, sums: Array | None = None) -> Array:
        """Return Σ weight·(vector − mean) by level of the other categories: their Schur complement times `vectors`.

        The vector of a cell is the sum of its levels' `vectors`. The mean of a level of the first category is that of
        its cells' vectors, with `sums` added to their weighted sum.
        """
        if not self.graph.use_jit:
            cross_products, other_products = self._gram_blocks
            means = self.first_inverses[:, None] * (cross_products @ vectors + (0.0 if sums is None else sums))
            return np.asarray(other_products @ vectors - cross_products.T @ means)
        tasks = self.graph.linking_level_tasks if sums is None else self.graph.level_tasks
        return reduce(
            operator.iadd, self._run_elimination(tasks, vectors, vectors[:0] if sums is None else sums, len(vectors))
        )

    def substitute_first(self, vectors: Array, sums: Array) -> None:
        """Replace `sums` with the means of `eliminate_first`."""
        if self.graph.use_jit:
            self._run_elimination(self.graph.level_tasks, vectors, sums, 0)
        else:
            sums[:] = self.first_inverses[:, None] * (self._gram_blocks[0] @ vectors + sums)

    def _run_elimination(self, tasks: list[Array], vectors: Array, sums: Array, product_length: int) -> list[Array]:
        graph = self.graph
        arguments = graph.starts, graph.codes, self.weights, self.first_inverses, vectors, sums

        def eliminate_levels(levels: Array) -> Array:
            product = graph.allocate_lanes(product_length)
            lane_kernels.eliminate_levels(levels, *arguments, product, lane_kernels.make_width(len(graph.codes)))
            return product

        return map_tasks(eliminate_levels, tasks)

    def multiply(self, values: Array) -> Array:
        """Return the product with `values`, which has a row for each level. It needs `use_jit`."""
        graph, parts = self.graph, []

        def multiply_levels(lanes: Array, first_product: Array, levels: Array) -> Array:
            other_product = graph.allocate_lanes(graph.other_count)
            width = lane_kernels.make_width(len(graph.codes))
            lane_kernels.multiply_cells(
                levels, graph.starts, graph.codes, self.weights, lanes, first_product, other_product, width
            )
            return other_product

        for lanes, width in split_into_lanes(values):
            product = np.empty_like(lanes)
            product[graph.first_count :] = sum(map_tasks(partial(multiply_levels, lanes, product), graph.level_tasks))
            parts.append(product[:, :width])
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    @cached_property
    def forest(self) -> SpanningForest:
        return self.graph.find_forest(self.weights)


def copy_columns(table: Array, width: int) -> Array:
    """Return a contiguous copy of the first `width` columns, padded with zeros.

    NumPy copies short strided rows more slowly than BLAS multiplies them by an identity matrix.
    """
    if table.flags.c_contiguous and table.shape[1] == width:
        return table.copy()
    return np.asarray(table @ np.eye(table.shape[1], width))


def split_into_lanes(table: Array) -> Iterator[tuple[Array, int]]:
    """Yield a copy of each `LANE_COUNT` columns, padded with zeros, and the number that are not padding."""
    for start in range(0, table.shape[1], kernels.LANE_COUNT):
        columns = table[:, start : start + kernels.LANE_COUNT]
        yield copy_columns(columns, kernels.LANE_COUNT), columns.shape[1]


def sum_level_products(left: Array, right: Array) -> Array:
    """Return leftᵀ·right for tables by level. BLAS's matrix product is slow for so few columns."""
    if right.shape[1] > kernels.LANE_COUNT:
        return np.asarray(left.T @ right)
    return np.array([column @ right for column in left.T])


def invert_positive(values: Array) -> Array:
    return np.asarray(1 / np.where(values > 0, values, np.inf))

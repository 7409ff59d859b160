"""A smooth loss over regressors and absorbed categories.

Between passes, only the codes of the rows stay in memory, with the rows of a small file.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.data.threads import map_on_threads, run_in_background
from steelyard.design.level_basis import LevelBasis, find_level_basis
from steelyard.design.level_codes import CodedCategory, LevelEncoder
from steelyard.design.level_graph import (
    LevelGraph,
    WeightedGraph,
    add_to_levels,
    choose_task_count,
    map_tasks,
    subtract_level_values,
)
from steelyard.design.level_kernels import LANE_COUNT
from steelyard.design.terms import EXTENDED, Design, to_extended_precision
from steelyard.errors import InputError
from steelyard.execution.dataset import JIT_MIN_CELLS, Dataset, evaluate_finite, evaluate_finite_rows
from steelyard.execution.deferred_digest import DeferredDigest
from steelyard.expressions.ast import ONE, ZERO, Node
from steelyard.expressions.evaluate import FLOAT, Arithmetic, broadcast_to_rows
from steelyard.expressions.rounding import evaluate_with_error, is_exact
from steelyard.i18n import _
from steelyard.objective.losses.base import SmoothLoss
from steelyard.tolerances import (
    EPS,
    MIN_COLUMN_NORM,
    MIN_DEPENDENCE_SHARE,
    MIN_RESOLVED_SHARE,
    OUTCOME_ULPS,
)
lazy from steelyard.design.absorbed_dependence import ColumnBatch, LevelDependenceTest
lazy from steelyard.design.absorbed_origins import LevelOrigins, find_level_origins
lazy from steelyard.design.preconditioning import count_null_columns, has_unresolved_terms
lazy from steelyard.jit.arrays import allocate_aligned, as_kernel_array
lazy from steelyard.problems.absorbed_fused import (
    FusedRows,
    FusedState,
    allocate_workspace,
    build_fused_pass,
    fill_level_table,
    sum_level_tables,
)

MAX_LEVEL_VALUES = 1 << 26  # levels × regressors
_MIN_JIT_ROWS = 50_000  # With fewer, the interpreter runs the graph algorithms faster than compiled code loads.
_MAX_CACHED_FILE_CELLS = 1 << 23
_CELLS_PER_BATCH = 1 << 16
_MIN_BATCH_ROWS = 1 << 10
_MIN_TASK_ROWS_PER_LEVEL = 6  # Each task has its own sums by level.
_MIN_TASK_ROWS = 100_000
_ORIGIN_SAMPLE_SIZE = 101
_MEAN_SHARE = 0.2
_MIN_CURVATURE = 1e-200


class AbsorbedPoint(NamedTuple):
    """η = offset + (columns − origin)·slopes + the effects of the levels, plus the outcome's origin."""

    slopes: Array
    effects: Array  # by level of the graph


class ColumnBasis(NamedTuple):
    """The working columns are (columns − origin)·transform − the projections of the levels."""

    transform: Array | None  # unit upper triangular; None is the identity
    projections: Array  # by level of the graph and working column
    is_independent: Array  # false for a working column that is 0 to within the rounding of the input
    is_movable: Array | bool = True  # false for one along which the solver takes no step

    def get_transform(self) -> Array:
        return np.eye(len(self.is_independent)) if self.transform is None else self.transform


class AbsorbedSums(NamedTuple):
    """Sums over Z: the working columns, then slope / curvature. h is w, times the curvature under a link."""

    total: float
    gram: Array  # Zᵀ·diag(h)·Z
    level_sums: Array  # Dᵀ·diag(h)·Z
    graph: WeightedGraph
    is_extended: bool  # whether η, the losses and the sums by level were evaluated in long double
    allowance: float  # as in `Bound`; 0 unless `is_extended`
    working_maxima: Array | None  # the largest absolute value of each working column, if the basis has a transform
    # If the sums are derived from those at another point: the factor by which the rounding errors of `level_sums` have
    # grown, and the largest relative error of the diagonal of `gram`.
    amplification: float = 1.0
    cancellation_error: float = 0.0


class _Batch(NamedTuple):
    block: Block
    rows: slice  # among all the rows
    actual: Array


@dataclass
class _Accumulator:
    totals: list[float]
    gram: Array
    level_sums: Array
    cell_weights: Array
    magnitudes: Array
    allowance: float = 0.0
    working_maxima: Any = 0.0


class AbsorbedProblem:
    """Constructing it makes the first pass, which encodes the categories. They are then ordered by decreasing size."""

    def __init__(
        self,
        dataset: Dataset,
        design: Design,
        names: Sequence[str],
        outcome: Node,
        get_outcomes: Callable[[Block], Array],
        loss: SmoothLoss,
    ) -> None:
        self.records, self.design, self.get_outcomes, self.loss = dataset, design, get_outcomes, loss
        self._outcome, self.column_count = outcome, len(design.columns)
        table, encoders = dataset.table, {name: LevelEncoder(name) for name in names}
        if table.row_count >= JIT_MIN_CELLS:  # A file's blocks each have their own levels, which are slow to hash.
            dataset.compile_digest()
        self._digest = DeferredDigest(dataset)
        is_cached = table.in_memory or table.row_count * len(dataset.request.numbers) <= _MAX_CACHED_FILE_CELLS
        self._blocks: list[Block] | None = [] if is_cached else None
        self._sample, signs, outcome_sum = Block(range(0)), [], 0.0
        for block in self._digest.rows.map_blocks(lambda block: block):
            for name, encoder in encoders.items():
                encoder.add_block(block.labels[name])
            self._sample = self._sample or block.take(slice(_ORIGIN_SAMPLE_SIZE))
            if loss.link:
                actual = get_outcomes(block)
                loss.check_actual(actual, block)
                signs.append(loss.get_recession_signs(actual).astype(np.int8))
                outcome_sum += float(actual.sum())
            if self._blocks is not None:
                self._blocks.append(block)
        self.row_count = self._digest.rows.counts.positive_count
        self._mean_outcome = outcome_sum / self.row_count
        self.use_jit = self.row_count * max(1, len(names) - 1) ** 2 >= _MIN_JIT_ROWS
        self.recession_signs = np.concatenate(signs) if signs else np.zeros(self.row_count, np.int8)
        self.is_active: Array | None = None  # false for the separated rows, which then have no weight
        # From a first pass: the largest absolute value of each centred column, of the offset and of the outcome.
        self.magnitudes: Array = np.zeros(0)
        self.level_origins: LevelOrigins | None = None
        self._fused_tables: dict[int, Array] = {}
        self._test_terms = cache(partial(has_unresolved_terms, dataset, design.columns))
        self._count_null = cache(partial(count_null_columns, dataset))

        map_encoders = map_on_threads if self.use_jit else map
        categories = map_encoders(partial(LevelEncoder.build_category, use_jit=self.use_jit), encoders.values())
        if len(names) > 2 and not self.use_jit:  # so that `verify` finds the same `LevelBasis` in any row order
            categories = map(CodedCategory.sort_levels, categories)
        self.categories = sorted(categories, key=lambda category: -len(category.levels))
        self.graph_categories = self.categories.copy()
        if len(names) == 1:
            codes, row_counts = np.zeros(self.row_count, np.uint32), np.array([self.row_count], np.uint32)
            self.graph_categories.append(CodedCategory("", ("",), codes, row_counts))
        self.level_count = sum(len(category.levels) for category in self.graph_categories)
        if self.column_count > (limit := MAX_LEVEL_VALUES // self.level_count):
            raise InputError(
                _(
                    "The model has {count} regressors. With {levels} absorbed levels, the limit is {limit}. Leave out "
                    "terms, move a category after the bar, or merge levels.",
                    count=self.column_count,
                    levels=f"{self.level_count:,}",
                    limit=limit,
                )
            )
        has_row_weights = bool(loss.link) or self._sample.weights is not None
        self.graph = LevelGraph(self.graph_categories, has_row_weights, self.use_jit)
        self._fixed_graph = None if has_row_weights else WeightedGraph(self.graph, 1.0 * self.graph.cell_row_counts)
        self._level_basis: tuple[WeightedGraph, Callable[[], LevelBasis]] | None = None

    @cached_property
    def origin(self) -> Array:
        """A value near the data for each column, and then for the outcome, so that no distant origin cancels."""
        outcomes = 0.0 if self.loss.link else self.get_outcomes(self._sample)
        columns = [*(evaluate_finite(tree, self._sample) for tree in self.design.columns), outcomes]
        return np.array([median_low(np.ravel(column).tolist()) for column in columns], np.float64)

    @cached_property
    def evaluation_errors(self) -> Array:
        """The largest rounding error in evaluating each entry of `magnitudes`. Only derived columns take a pass."""
        trees = [*self.design.columns, self.design.offset, ZERO if self.loss.link else self._outcome]
        errors = np.zeros(len(trees))
        if derived := [index for index, tree in enumerate(trees) if not is_exact(tree)]:
            for batch in self._iter_batches():
                maxima = [np.max(evaluate_with_error(trees[index], batch.block)[1]) for index in derived]
                errors[derived] = np.maximum(errors[derived], maxima)
        return errors

    def find_dependences(self, basis: ColumnBasis) -> list[list[int]]:
        """Return, for each combination of regressors that the categories absorb, the indices of its parameters."""
        dependences = []
        for index in np.flatnonzero(~basis.is_independent).tolist():
            terms = np.abs(basis.get_transform()[:, index]) * self.magnitudes[:-2]
            dependences.append([*np.flatnonzero(terms[:index] > MIN_DEPENDENCE_SHARE * terms[index]).tolist(), index])
        return dependences

    def has_unresolved_terms(self, basis: ColumnBasis, sums: AbsorbedSums) -> bool:
        """Whether the rounding of a derived column could have passed for one of the dependences in `basis`.

        Within a level, each further power of an input leaves at least the square of the previous one's share.
        """
        origins = self.origin[:-1, None] if self.level_origins is None else self.level_origins.values
        sizes = (self.magnitudes[:-2] + np.abs(origins).max(axis=1)) @ np.abs(basis.get_transform())
        squares = sums.gram.diagonal()[:-1] / sums.graph.weights.sum()
        is_small = basis.is_independent & (squares < MIN_RESOLVED_SHARE * sizes**2)
        dependences = self.find_dependences(basis)
        if any(is_small[indices].any() and self.evaluation_errors[indices].any() for indices in dependences):
            return True
        return self._test_terms(tuple(self.design.columns[index] for indices in dependences for index in indices))

    def get_level_basis(self, graph: WeightedGraph) -> LevelBasis:
        return self._request_level_basis(graph)()

    def _request_level_basis(self, graph: WeightedGraph) -> Callable[[], LevelBasis]:
        """The search is sequential, so on large data it runs in the background. The latest result is kept."""
        if self._level_basis is None or self._level_basis[0] is not graph:
            search = np.errstate(all="ignore")(partial(find_level_basis, graph))
            self._level_basis = graph, run_in_background(search).result if self.use_jit else cache(search)
        return self._level_basis[1]

    def find_zero_columns(self, basis: ColumnBasis, candidates: Array) -> Array:
        """Return a mask of the `candidates` among the working columns that are 0 on every row, to within rounding."""
        test = LevelDependenceTest(self._iter_column_batches, self.graph.offsets, len(self.categories))
        coefficients = basis.get_transform()[:, candidates].T
        is_zero = test.find_zero_columns(coefficients, basis.projections[:, candidates].T)
        # Floats may not resolve a dependence that involves no levels, which the test of other fits then decides.
        for index in np.flatnonzero(~is_zero):
            *others, last = (self.design.columns[column] for column in np.flatnonzero(coefficients[index]))
            if others:
                is_zero[index] = self._count_null((ONE, *others, last)) > self._count_null((ONE, *others))
        return is_zero

    def _iter_column_batches(self) -> Iterator[ColumnBatch]:
        for batch in self._iter_batches():
            rows = slice(None) if self.is_active is None else self.is_active[batch.rows]
            errors = [evaluate_with_error(tree, batch.block)[1] for tree in self.design.columns]
            errors = [broadcast_to_rows(error, len(batch.block)) for error in errors]
            arrays = np.array([self._evaluate_inputs(batch), errors, self._evaluate_columns(batch)[:-1]])[..., rows]
            if arrays.size:
                yield ColumnBatch(arrays[0], arrays[1], arrays[2], [codes[rows] for codes in self._get_codes(batch)])

    def find_level_origins(self) -> LevelOrigins | None:
        level_counts = [len(category.levels) for category in self.categories]
        return find_level_origins(self._iter_column_batches(), self.column_count, level_counts)

    def center_within_levels(self, origins: LevelOrigins) -> AbsorbedProblem:
        """Return the equivalent problem in which `origins` replace the columns' part of `origin`."""
        problem = copy(self)
        problem.level_origins, problem.origin = origins, np.append(np.zeros(self.column_count), self.origin[-1])
        return problem

    def _evaluate_inputs(self, batch: _Batch) -> list[Array]:
        """Return the columns without centring."""
        return [evaluate_finite_rows(tree, batch.block) for tree in self.design.columns]

    def _get_codes(self, batch: _Batch) -> tuple[Array, ...]:
        return tuple(category.codes[batch.rows] for category in self.graph_categories)

    def compute_sums(
        self, point: AbsorbedPoint | None, basis: ColumnBasis, *, is_extended: bool = False
    ) -> AbsorbedSums:
        """Make a pass. With no `point`, it is a first pass: at 0, with the loss linearised about its initial η."""
        column_count = self.column_count + 1
        is_fused = self._can_fuse and basis.transform is None and not is_extended
        width = LANE_COUNT if is_fused else column_count
        has_values = point is not None or basis.transform is not None
        table = np.empty((self.level_count if has_values and not is_fused else 0, width))
        if len(table):
            table[:, :-1], table[:, -1] = basis.projections, 0.0 if point is None else -point.effects
        tables = self.graph.split_by_category(table)
        cell_count = 0 if self._fixed_graph else self.graph.codes.shape[1]
        task_count = choose_task_count(self.row_count, _MIN_TASK_ROWS, _MIN_TASK_ROWS_PER_LEVEL * self.level_count)

        sum_type = np.longdouble if is_extended else np.float64

        def create_accumulator(task: int) -> _Accumulator:
            level_sums = (
                self._reset_table(task, point, basis) if is_fused else np.zeros((self.level_count, width), sum_type)
            )
            return _Accumulator([], np.zeros((width, width)), level_sums, np.zeros(cell_count), np.zeros(width + 1))

        if self._fixed_graph:
            self._request_level_basis(self._fixed_graph)
        parts = map_tasks(create_accumulator, range(task_count))

        def add_batches(batches: Iterable[tuple[int, _Batch]]) -> None:
            with np.errstate(all="ignore"):
                for index, batch in batches:
                    if is_fused:
                        self._add_fused_batch(parts[index % task_count], batch, point)
                    else:
                        self._add_batch(parts[index % task_count], batch, point, basis.transform, tables, is_extended)

        if self._blocks is None:
            add_batches(enumerate(self._iter_batches()))
        else:
            map_tasks(add_batches, [self._batches[task::task_count] for task in range(task_count)])
        if self._fixed_graph and self.graph.is_bipartite:  # The solver needs the forest next, so wait for it.
            self.get_level_basis(self._fixed_graph)
        self._digest.start()
        merged = parts[0]
        if is_fused:
            merged.level_sums = sum_level_tables([part.level_sums for part in parts], self.level_count, column_count)
        for part in parts[1:]:
            merged.gram += part.gram
            merged.cell_weights += part.cell_weights
            if not is_fused:
                merged.level_sums += part.level_sums
        merged.gram[-1] = merged.gram[:, -1]
        merged.gram = merged.gram[-column_count:, -column_count:]
        graph = self._fixed_graph or WeightedGraph(self.graph, merged.cell_weights)
        if not self.loss.link:
            self._fixed_graph = graph
        if point is None:
            self.magnitudes = np.max([part.magnitudes for part in parts], axis=0)[-column_count - 1 :]
            norms = self.magnitudes[self.magnitudes > 0] * np.sqrt(graph.weights.mean())
            if not np.isfinite(merged.gram).all() or (norms < MIN_COLUMN_NORM / EPS).any():
                raise OverflowError  # a sum of squares that underflows would pass for a dependent column
        totals = [total for part in parts for total in part.totals]
        return AbsorbedSums(
            math.fsum(totals) if math.isfinite(sum(totals)) else math.inf,
            merged.gram,
            merged.level_sums.astype(np.float64, copy=False),
            graph,
            is_extended,
            sum(part.allowance for part in parts),
            None if basis.transform is None else reduce(np.maximum, [part.working_maxima for part in parts]),
        )

    def release_rows(self) -> None:
        """Free what only further passes need, since a result's lazy fields keep the problem alive."""
        self._digest.wait()
        self._blocks, self.graph.row_cells = None, np.zeros(0, np.uint32)
        vars(self).pop("_batches", None)
        self._fused_tables.clear()

    def _reset_table(self, task: int, point: AbsorbedPoint | None, basis: ColumnBasis) -> Array:
        """Return the `FusedState.table` of `task`. Passes reuse its memory, to avoid page faults."""
        if task not in self._fused_tables:
            self._fused_tables[task] = allocate_aligned(2 * self.level_count * LANE_COUNT).reshape(-1, LANE_COUNT)
        table = self._fused_tables[task]
        if point is None:
            table[: self.level_count] = 0.0
            return table[: self.level_count]
        fill_level_table(table, np.ascontiguousarray(basis.projections), point.effects)
        return table

    @cached_property
    def _batches(self) -> list[tuple[int, _Batch]]:
        return list(enumerate(self._iter_batches()))

    @property
    def _can_fuse(self) -> bool:
        return self.use_jit and self.column_count < LANE_COUNT and self.level_origins is None

    @property
    def batch_row_count(self) -> int:
        return _CELLS_PER_BATCH if self._can_fuse else max(_MIN_BATCH_ROWS, _CELLS_PER_BATCH // (self.column_count + 1))

    def _iter_batches(self) -> Iterator[_Batch]:
        start = 0
        for block in self._blocks or self.records.map_blocks(lambda block: block):
            for offset in range(0, len(block), self.batch_row_count):
                batch = block.take(slice(offset, offset + self.batch_row_count))
                yield _Batch(batch, slice(start, start + len(batch)), self.get_outcomes(batch))
                start += len(batch)

    def _evaluate_columns(self, batch: _Batch, arithmetic: Arithmetic = FLOAT) -> Array:
        """Return a row for each centred column, and then one for the offset."""
        columns = np.empty(
            (self.column_count + 1, len(batch.block)), np.float64 if arithmetic is FLOAT else np.longdouble
        )
        origins = self.origin
        if self.level_origins is not None:
            origins = self.level_origins.values[:, self._get_codes(batch)[self.level_origins.category_index]]
        for index, tree in enumerate(self.design.columns):
            np.subtract(evaluate_finite(tree, batch.block, arithmetic), origins[index], out=columns[index])
        columns[-1] = evaluate_finite(self.design.offset, batch.block, arithmetic)
        return columns

    def _add_fused_batch(self, sums: _Accumulator, batch: _Batch, point: AbsorbedPoint | None) -> None:
        block, padding = batch.block, LANE_COUNT - 1 - self.column_count
        columns, offsets = self._evaluate_inputs(batch), np.zeros(0)
        if self.design.offset != ZERO:
            offsets = evaluate_finite_rows(self.design.offset, block)
        actual, weights = batch.actual, block.weights
        if self.is_active is not None:
            weights = self.is_active[batch.rows] * (1.0 if weights is None else weights)
        initial_eta = self._get_initial_eta(actual) if self.loss.link and point is None else np.zeros(0)
        rows = FusedRows(
            tuple(map(as_kernel_array, [actual] * padding + columns)),  # type: ignore[arg-type]
            as_kernel_array(offsets),
            as_kernel_array(actual),
            as_kernel_array(np.zeros(0) if weights is None else weights),
            initial_eta,
            self._get_codes(batch),
            self.graph.row_cells[batch.rows if len(sums.cell_weights) else slice(0)],
        )
        state = FusedState(
            tuple([0.0] * padding + self.origin.tolist()),
            (0.0, 0.0, 0.0) if point is None else tuple([0.0] * padding + point.slopes.tolist()),
            sums.level_sums,
            self.graph.offsets,
            np.zeros_like(sums.gram),
            sums.cell_weights,
            sums.magnitudes,
            _MIN_CURVATURE,
            *allocate_workspace(len(block)),
        )
        accumulate = build_fused_pass(self.loss.derivatives_formula, bool(self.loss.link))
        accumulate(rows, state, self.loss.float_settings)
        sums.totals.append(float(state.totals.sum()))
        sums.gram += state.gram

    def _add_batch(
        self,
        sums: _Accumulator,
        batch: _Batch,
        point: AbsorbedPoint | None,
        transform: Array | None,
        tables: list[Array],
        is_extended: bool,
    ) -> None:
        columns, actual = self._evaluate_columns(batch), batch.actual
        if not self.loss.link:
            actual = actual - self.origin[-1]
        if point is None:
            extremes = np.append(
                np.maximum(columns.max(axis=1), -columns.min(axis=1)), max(actual.max(), -actual.min())
            )
            np.maximum(sums.magnitudes, extremes, out=sums.magnitudes)
        else:
            columns[-1] += point.slopes @ columns[:-1]
        if transform is not None:
            columns[:-1] = transform.T @ columns[:-1]
        if point is not None or transform is not None:
            for codes, table in zip(self._get_codes(batch), tables, strict=True):
                subtract_level_values(columns, codes, table, self.use_jit)
        if transform is not None:
            sums.working_maxima = np.maximum(sums.working_maxima, np.abs(columns[:-1]).max(axis=1))

        eta, weights = columns[-1], batch.block.weights
        if is_extended and point is not None:
            eta, actual = self._evaluate_extended(batch, point)
        if self.is_active is not None:
            is_active = self.is_active[batch.rows]
            eta, weights = eta * is_active, is_active * (1.0 if weights is None else weights)
        losses, ratios, curvatures = self._linearize(actual, eta, is_initial=point is None)
        columns[-1] = ratios
        sums.totals.append(float((losses if weights is None else losses * weights).sum()))
        if curvatures is not None:
            weights = curvatures if weights is None else curvatures * weights
        if is_extended:
            terms = np.vstack([columns[:-1], ratios]) * (1.0 if weights is None else weights)
        if weights is not None:
            weights = np.asarray(weights, np.float64)

        if is_extended and not self.loss.is_classification:  # labels have no last digit
            sums.allowance += self._compute_allowance(batch.block, columns[-1], weights)

        weighted = columns if weights is None else columns * weights
        sums.gram[:-1] += weighted[:-1] @ columns.T  # BLAS is slow for the product of a narrow matrix with itself
        sums.gram[-1, -1] += sums.totals[-1] if curvatures is None else weighted[-1] @ columns[-1]
        for codes, table in zip(self._get_codes(batch), self.graph.split_by_category(sums.level_sums), strict=True):
            add_to_levels(table, codes, terms if is_extended else weighted, self.use_jit and not is_extended)
        if weights is not None and self._fixed_graph is None:
            cells = self.graph.row_cells[batch.rows]
            add_to_levels(sums.cell_weights[:, None], cells, np.array([weights]), self.use_jit)

    def _get_initial_eta(self, actual: Array) -> Array:
        """Counts start nearer to their own values than in other fits, since the effects follow them closely."""
        if self.loss.is_classification:
            return self.loss.get_initial_eta(actual)
        return np.log((1 - _MEAN_SHARE) * actual + _MEAN_SHARE * self._mean_outcome)

    def _linearize(self, actual: Array, eta: Array, is_initial: bool) -> tuple[Array, Array, Array | None]:
        """Return the losses, slope / curvature, and under a link the curvatures."""
        if not self.loss.link:
            residuals = eta - actual
            return residuals * residuals, residuals, None
        center = self._get_initial_eta(actual) if is_initial else eta
        losses, slopes, curvatures = self.loss.evaluate_derivatives(actual, center)
        curvatures = np.maximum(curvatures, _MIN_CURVATURE)
        return losses, slopes / curvatures + (eta - center) if is_initial else slopes / curvatures, curvatures

    def _evaluate_extended(self, batch: _Batch, point: AbsorbedPoint) -> tuple[Array, Array]:
        """Return η and the outcomes, both less the outcome's origin, in long double."""
        block = to_extended_precision(batch.block)
        columns = self._evaluate_columns(batch._replace(block=block), EXTENDED)
        eta = columns[-1] + point.slopes @ columns[:-1]
        for codes, effects in zip(self._get_codes(batch), self.graph.split_by_category(point.effects), strict=True):
            eta += effects[codes]
        is_derived = self.evaluation_errors[-1] > 0
        actual = evaluate_finite(self._outcome, block, EXTENDED) if is_derived else batch.actual.astype(np.longdouble)
        return eta, actual - self.origin[-1]

    def _compute_allowance(self, block: Block, ratios: Array, weights: Any) -> float:
        actual, weights = self.get_outcomes(block), 1.0 if weights is None else weights
        shifts = OUTCOME_ULPS * np.spacing(np.abs(actual))
        if self.loss.link:  # a relative change of the outcome acts as that change of its log
            shifts, weights = np.where(actual > 0, shifts / actual, 0.0), weights / 2
        return float(np.sum(weights * shifts * (2 * np.abs(ratios) + shifts)))

    def compute_row_changes(self, directions: Sequence[Array]) -> Array:
        """Return each row's change in η along `directions`, which has an integer for each level of each category."""
        pairs = zip(directions, self.categories, strict=False)
        return np.asarray(sum(direction[category.codes] for direction, category in pairs))

"""A working-set method: solve for a few terms with the signs of all other residuals fixed, then add those that flip."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.frozen import FrozenDataclass
from steelyard.problems.piecewise_linear import KeyedTerms, PerturbedVertex, PiecewiseLinearProblem, TermBlock
from steelyard.solvers.vertex import VertexSolution, make_term_extractor, solve_reduced_problem

_MAX_ROUNDS = 60
_BOX_BAND_WIDTHS = 20  # the initial box lets a typical prediction move by this many widths of the band
_BOX_GROWTH, _BATCH_GROWTH = 4, 1.5
_MIN_BLOCK_BATCH = 8
_MAX_MINIMAX_BATCHES = 32  # that enter in one round, whatever the number of blocks


class _WorkingSet(NamedTuple):
    parts: list[KeyedTerms]
    fixed_score: Array | float  # Σ dual·row over the terms outside the set
    term_ids: list[Array]


# Given a vertex, the sorted ids of the working set and a batch size, returns an increment to the working set.
type _ViolationSearch = Callable[[PerturbedVertex, Array, int], _WorkingSet]


class Band(FrozenDataclass):
    """The terms whose residuals are near 0. They are discarded during the pass if they exceed `capacity`."""

    parts: list[KeyedTerms]
    term_ids: list[Array]
    fixed_score: Array  # Σ dual·row over the terms outside the band
    term_count: int
    stored_count: int  # after merging the duplicates within each block
    capacity: float

    @property
    def has_overflowed(self) -> bool:
        return self.stored_count > self.capacity

    def __add__(self, other: Band) -> Band:
        stored_count = self.stored_count + other.stored_count
        is_stored = stored_count <= self.capacity
        return Band(
            self.parts + other.parts if is_stored else [],
            self.term_ids + other.term_ids if is_stored else [],
            self.fixed_score + other.fixed_score,
            self.term_count + other.term_count,
            stored_count,
            self.capacity,
        )


class _LargestTerms(FrozenDataclass):
    """The `capacity` distinct terms with the largest residuals, as a mergeable summary."""

    selected: KeyedTerms
    residuals: Array
    capacity: int

    def __add__(self, other: _LargestTerms) -> _LargestTerms:
        if len(self.residuals) == self.capacity and other.residuals.max(initial=-np.inf) <= self.residuals.min():
            return self
        terms, keys = KeyedTerms.concatenate([self.selected, other.selected])
        residuals = np.append(self.residuals, other.residuals)
        indices = _select_lowest_distinct(keys, -residuals, self.capacity)
        return _LargestTerms(KeyedTerms(terms.take_rows(indices), keys[indices]), residuals[indices], self.capacity)


def select_band(problem: PiecewiseLinearProblem, centre: Array, width: float, capacity: float) -> Band:
    """Collect the terms whose residuals at `centre` are within `width`, in one pass."""
    extract_terms = make_term_extractor(problem)

    def select_block_band(block: TermBlock) -> Band:
        indices, score, _total = block.split_at_band(centre, width)
        terms = extract_terms(block, indices)
        return Band([terms], [block.compute_ids(terms.keys)], score, len(indices), len(terms.keys), capacity)

    return problem.map_reduce(select_block_band)


def solve_from_band(
    problem: PiecewiseLinearProblem, band: Band, centre: Array, width: float, batch_size: int
) -> Iterator[VertexSolution]:
    """Start with `band`, selected at `centre` and `width`, and add about `batch_size` terms per round."""
    extract_terms, compute_keys = make_term_extractor(problem), problem.key_function
    classify_residuals, term_count = problem.residual_classifier, problem.term_count

    def find_violated_terms(vertex: PerturbedVertex, sorted_ids: Array, batch_size: int) -> _WorkingSet:
        def select_violated(block: TermBlock) -> _WorkingSet:
            signs, initial_residuals = classify_residuals(block, vertex), block.compute_residuals(centre)
            was_positive = initial_residuals > 0
            is_violated = signs.is_positive != was_positive
            is_violated[signs.basic_indices] = True
            indices = np.flatnonzero(is_violated)
            ids = block.compute_ids(compute_keys(block, indices))
            is_new = ~_is_member(ids, sorted_ids)
            indices, ids = indices[is_new], ids[is_new]

            # The terms whose signs change earliest on the step from `centre` enter first, with all their duplicates.
            crossing_fractions = initial_residuals[indices] / (initial_residuals - signs.residuals)[indices]
            max_count = _MIN_BLOCK_BATCH + batch_size * len(block) // term_count
            new_ids = np.sort(ids[_select_lowest_distinct(ids, crossing_fractions, max_count)])
            indices = indices[_is_member(ids, new_ids)]
            score = block.compute_duals(was_positive)[indices] @ block.design.to_dense(indices)
            return _WorkingSet([extract_terms(block, indices)], -score, [new_ids])

        return problem.map_reduce(select_violated)

    box_radius = _BOX_BAND_WIDTHS * width * np.sqrt(problem.problem.total_weight) or None
    working_set = _WorkingSet(band.parts, band.fixed_score, band.term_ids)
    return _grow_working_set(problem, centre, working_set, find_violated_terms, batch_size, box_radius)


def solve_from_largest_terms(
    problem: PiecewiseLinearProblem, centre: Array, batch_size: int, sample: KeyedTerms
) -> Iterator[VertexSolution]:
    """Start a minimax problem with its largest terms, at most `batch_size` per block. `sample` keeps it bounded.

    Duplicates do not change a maximum, so one of them is enough, and a term's key serves as its id.
    """
    compute_keys, classify_residuals = problem.key_function, problem.residual_classifier

    def select_largest(block: TermBlock) -> _LargestTerms:
        residuals = block.compute_residuals(centre)
        indices = _select_lowest(np.arange(len(block)), -residuals, batch_size)
        return _summarise_largest(block, indices, compute_keys(block, indices), residuals, batch_size)

    def find_violated_terms(vertex: PerturbedVertex, sorted_keys: Array, batch_size: int) -> _WorkingSet:
        def select_violated(block: TermBlock) -> _LargestTerms:
            signs = classify_residuals(block, vertex)
            indices = np.union1d(np.flatnonzero(signs.is_positive), signs.basic_indices)
            keys = compute_keys(block, indices)
            is_new = ~_is_member(keys, sorted_keys)
            return _summarise_largest(block, indices[is_new], keys[is_new], signs.residuals, batch_size)

        violated = problem.map_reduce(select_violated).selected
        return _WorkingSet([violated], 0.0, [violated.keys])

    largest = problem.map_reduce(select_largest).selected
    working_set = _WorkingSet([largest, sample], 0.0, [largest.keys])
    return _grow_working_set(problem, centre, working_set, find_violated_terms, batch_size, None)


def _summarise_largest(block: TermBlock, indices: Array, keys: Array, residuals: Array, count: int) -> _LargestTerms:
    """Form the `count` largest distinct terms among `indices`. `residuals` are those of the whole block."""
    selection = _select_lowest_distinct(keys, -residuals[indices], count)
    terms = KeyedTerms(block.materialise(indices[selection]), keys[selection])
    return _LargestTerms(terms, residuals[indices[selection]], _MAX_MINIMAX_BATCHES * count)


def _grow_working_set(
    problem: PiecewiseLinearProblem,
    centre: Array,
    working_set: _WorkingSet,
    find_violated_terms: _ViolationSearch,
    batch_size: int,
    box_radius: float | None,
) -> Iterator[VertexSolution]:
    for round_index in range(_MAX_ROUNDS):
        terms = KeyedTerms.merge(working_set.parts)
        solution = solve_reduced_problem(problem, terms, working_set.fixed_score, centre, box_radius)
        if solution is None:
            return
        # A band's first solution is usually optimal, so yielding it unchecked saves a pass.
        is_yielded_early = round_index == 0 and not problem.is_minimax and not solution.is_on_box
        if is_yielded_early:
            yield solution

        term_ids = np.sort(np.concatenate(working_set.term_ids))
        parts, score_change, new_ids = find_violated_terms(solution.vertex, term_ids, batch_size)
        if not any(map(len, new_ids)):
            if not solution.is_on_box:
                if not is_yielded_early:
                    yield solution
                return
            if problem.is_subproblem:  # it is unbounded, so the vertex that it came from is not optimal
                return
        working_set = _WorkingSet([terms, *parts], working_set.fixed_score + score_change, [term_ids, *new_ids])
        batch_size = int(batch_size * _BATCH_GROWTH)
        if box_radius is not None and solution.is_on_box:
            box_radius *= _BOX_GROWTH


def _is_member(values: Array, sorted_values: Array) -> Array:
    return np.asarray(np.searchsorted(sorted_values, values) < np.searchsorted(sorted_values, values, "right"))


def _select_lowest(indices: Array, priorities: Array, count: int) -> Array:
    return indices if len(indices) <= count else indices[np.argpartition(priorities, count)[:count]]


def _select_lowest_distinct(keys: Array, priorities: Array, count: int) -> Array:
    """Return the first index of each of the `count` distinct keys with the lowest priorities."""
    _keys, first_indices = np.unique(keys, return_index=True)
    return _select_lowest(first_indices, priorities[first_indices], count)

"""Find the inputs whose rounding is amplified too much for the null columns to be trusted.

If z is a copy of a timestamp x near a, then x² − 2a·z + a² is within 2a times their rounding, although it is a
parabola. And if z is a rounded copy and is dropped, the residual of x·z on x keeps a times that rounding.
A distant origin has a like effect in linear terms: x + 60 is within rounding of (1 + 60/a)·x.
"""

from collections.abc import Mapping
from fractions import Fraction
from itertools import combinations

import numpy as np
lazy from flint import fmpq_mat

from steelyard.data.table import Array, Block, ColumnRequest, concatenate_blocks
from steelyard.design.coordinates import SparseVector, combine_trees
from steelyard.design.dependence import differentiate_by_input, is_nonlinear, measure_input_rounding
from steelyard.design.input_rounding import InputSummary
from steelyard.design.orthogonalization import Orthogonalizer
from steelyard.execution.dataset import Dataset, evaluate_float_rows
from steelyard.execution.digest import hash_rows
from steelyard.expressions.ast import Column, Node, list_columns, replace_nodes
from steelyard.expressions.precise import evaluate_precisely
from steelyard.tolerances import FLAT_CHORD_ROUNDING, IDENTITY_ROUNDING, MAX_AMPLIFIED_ROUNDING
lazy from steelyard.expressions.rational import to_rational

_MIN_SAMPLE_SIZE, _SAMPLED_ROWS_PER_TERM = 24, 4


def find_amplified_inputs(orthogonalizer: Orthogonalizer) -> set[str]:
    """Return the inputs whose rounding must count as data."""
    dataset, columns, errors = orthogonalizer.dataset, orthogonalizer.design.columns, orthogonalizer.null_errors
    null_inputs = {index: inputs for index in errors if len(inputs := orthogonalizer.list_inputs(index)) > 1}
    if not null_inputs:
        return set()
    nonlinear_terms = {index for index, tree in enumerate(columns) if is_nonlinear(tree)}
    nonlinear = {index: vector for index, vector in orthogonalizer.basis.items() if nonlinear_terms & vector.keys()}
    dropped = set(list_columns(*(columns[index] for index in null_inputs))[0])
    retained = [index for index in nonlinear if index not in errors and dropped & orthogonalizer.list_inputs(index)]
    amplified = set[str]()
    roundings = measure_input_rounding(dataset, columns, [nonlinear[index] for index in retained])
    for index, rounding in zip(retained, roundings, strict=True):
        if rounding > MAX_AMPLIFIED_ROUNDING * orthogonalizer.sizes[index]:
            retained_inputs = orthogonalizer.list_inputs(index)
            amplified.update(*(inputs for inputs in null_inputs.values() if inputs & retained_inputs))
    for index in sorted(null_inputs):
        null_vector = _NullVector(columns, orthogonalizer.basis[index])
        if {*null_vector.names} <= amplified | orthogonalizer.exact_names:
            continue
        if index in nonlinear:
            amplified.update(null_vector.names if null_vector.hides_curvature(dataset) else ())
        elif errors[index]:
            amplified |= null_vector.find_shifted_inputs(dataset)
    return amplified


class _NullVector:
    """A combination of columns that is zero to within rounding, examined on a sample of the rows that it involves."""

    def __init__(self, columns: tuple[Node, ...], vector: SparseVector) -> None:
        self.tree = combine_trees(columns, vector)
        # The coefficients of a large level and of the intercept can cancel, and must not pass for the size of a row.
        constants = {index: value for index, value in vector.items() if not list_columns(columns[index])[0]}
        self.constant = combine_trees(columns, constants)
        self.nonlinear_terms = {index: value for index, value in vector.items() if is_nonlinear(columns[index])}
        self.columns = columns
        self.terms = [(float(value), columns[index]) for index, value in vector.items()]
        self.names, self.label_names = list_columns(self.tree)

    def find_shifted_inputs(self, dataset: Dataset) -> set[str]:
        """Return the inputs that differ by an exact constant, if it has no constant term to cancel that."""
        trees = [tree for _value, tree in self.terms]
        if not all(list_columns(tree)[0] for tree in trees):
            return set()
        shifted = set[str]()
        for (first, left), (second, right) in combinations(self._sample_rows(dataset, trees).numbers.items(), 2):
            if len(left) and np.ptp(left) and not np.ptp(shifts := left - right):
                rounding = InputSummary.summarise(left).compute_rounding(left).max()
                shifted.update((first, second) if abs(shifts[0]) > rounding else ())
        return shifted

    @np.errstate(all="ignore")
    def hides_curvature(self, dataset: Dataset) -> bool:
        """Whether it may be zero only because the rows are too close together to resolve its curvature.

        Rows form a cluster if it is also zero midway between them. Its coefficients can interpolate fewer clusters
        than it has terms, so with that many the dependence is real. The chord between two rows satisfies every affine
        relation that they share, so a relation that holds in only some rows, such as one category, is covered.
        """
        rows = self._sample_rows(dataset, [self.columns[index] for index in self.nonlinear_terms])
        tolerances, clusters = self._compute_tolerances(rows), list[Array]()
        remaining = np.arange(len(rows))
        while len(remaining):
            if len(clusters) + 1 >= len(self.terms):
                return False
            values = self._evaluate_terms(self._move_along_chords(rows.take(remaining), 0.5)).sum(axis=0)
            is_flat = np.abs(values) <= tolerances[remaining] + tolerances[remaining[0]]
            is_flat[0] = True
            clusters.append(remaining[is_flat])
            remaining = remaining[~is_flat]
        return any(self._is_curved(rows.take(cluster)) for cluster in clusters if len(cluster) > 1)

    def _sample_rows(self, dataset: Dataset, trees: list[Node]) -> Block:
        """Return distinct rows on which one of `trees` is not 0: those with the least hashes, in any row order."""
        request = ColumnRequest(self.names, self.label_names)
        size = max(_MIN_SAMPLE_SIZE, _SAMPLED_ROWS_PER_TERM * len(self.terms))

        def select_least(block: Block) -> Block:
            return block.take(np.unique(hash_rows(block, request)[0], return_index=True)[1][:size])

        def sample_block(block: Block) -> list[Block]:
            rows = Block(block.rows, {name: block.numbers[name] for name in request.numbers})
            rows.labels = {name: block.labels[name] for name in request.labels}
            sample = select_least(rows.take(np.any([evaluate_float_rows(tree, rows) != 0 for tree in trees], axis=0)))
            sample.labels = {name: labels.compact_levels() for name, labels in sample.labels.items()}
            return [sample]

        return select_least(concatenate_blocks(dataset.map_reduce(sample_block)))

    def _evaluate_terms(self, rows: Block) -> Array:
        terms = [value * evaluate_float_rows(tree, rows) for value, tree in self.terms if list_columns(tree)[0]]
        return np.array([*terms, np.broadcast_to(evaluate_precisely(self.constant, rows), len(rows))])

    def _compute_tolerances(self, rows: Block) -> Array:
        """Bound the effect on each row of rounding the inputs and the terms."""
        sizes = np.abs(self._evaluate_terms(rows)).sum(axis=0)
        for name, values in rows.numbers.items() if len(rows) else ():
            slopes = np.abs(evaluate_float_rows(differentiate_by_input(self.tree, name), rows))
            sizes += np.nan_to_num(slopes, posinf=0.0) * InputSummary.summarise(values).compute_magnitudes(values)
        return np.asarray(FLAT_CHORD_ROUNDING * sizes)

    @staticmethod
    def _move_along_chords(rows: Block, length: float) -> Block:
        """Return the point at `length` times the chord from the first row to each row, with the first row's labels."""
        moved = rows.take(np.zeros(len(rows), dtype=np.intp))
        for name, values in rows.numbers.items():
            moved.numbers[name] = values[0] + length * (values - values[0])
        return moved

    def _is_curved(self, cluster: Block) -> bool:
        """Whether the chords of `cluster` have more curvature than the rounding between its inputs explains."""
        if not self._has_second_difference(cluster):
            return False
        if _has_exact_affine_relation(np.column_stack([*cluster.numbers.values()])):
            return True
        # Chords as long as the inputs' distance from 0 make any curvature as large as the terms.
        ratios = [np.abs(values).max() / np.ptp(values) / 2 for values in cluster.numbers.values() if np.ptp(values)]
        terms = self._evaluate_terms(self._move_along_chords(cluster, max(2.0, *ratios)))
        terms = terms[:, np.isfinite(terms).all(axis=0)]
        return not np.abs(terms.sum(axis=0)).sum() < MAX_AMPLIFIED_ROUNDING * np.abs(terms).sum()

    def _has_second_difference(self, cluster: Block) -> bool:
        """Whether it is nonlinear along some chord, in higher precision. The midpoints are not rounded."""
        half, rows = Fraction(1, 2), self._move_along_chords(cluster, 0.0)
        tree = combine_trees(self.columns, self.nonlinear_terms)
        terms = (
            float(value) * evaluate_float_rows(self.columns[key], rows) for key, value in self.nonlinear_terms.items()
        )
        resolution = IDENTITY_ROUNDING * sum(map(np.abs, terms))
        ends = {Column(name): Column(f"({name} at the end)") for name in self.names}
        midpoints = {start: combine_trees([start, end], {0: half, 1: half}) for start, end in ends.items()}
        rows.numbers |= {end.name: cluster.numbers[start.name] for start, end in ends.items()}
        trees = [tree, _replace_inputs(tree, midpoints), _replace_inputs(tree, ends)]
        difference = combine_trees(trees, {0: half, 1: Fraction(-1), 2: half})
        return not (np.abs(evaluate_precisely(difference, rows, resolution / 2)) <= resolution).all()


def _replace_inputs(tree: Node, replacements: Mapping[Column, Node]) -> Node:
    return replace_nodes(tree, lambda node: replacements[node] if isinstance(node, Column) else None)


def _has_exact_affine_relation(points: Array) -> bool:
    """Whether the coordinates that vary between `points` are affinely dependent, in rational arithmetic."""
    varying = points[:, np.ptp(points, axis=0) > 0]
    rationals = np.array([[to_rational(Fraction(value)) for value in point] for point in varying.tolist()])
    offsets = rationals[1:] - rationals[0]
    return bool(fmpq_mat(offsets.tolist()).rank() < min(offsets.shape))

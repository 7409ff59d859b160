"""Keep the rounding in null vectors from relaxing a constraint.

If a column and its copy in other units are both nested in a category, each has a null vector over the levels. Their
difference is zero on the levels only to within rounding, so a step of 1e16 along it would move the levels freely.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

from steelyard.data.table import Array
from steelyard.design.coordinates import Coordinates, SparseVector, combine_vectors, find_simplest_fraction
from steelyard.design.dependence import measure_input_rounding, measure_null_vectors
from steelyard.design.terms import Design
from steelyard.execution.dataset import Dataset
from steelyard.expressions.ast import list_columns
from steelyard.expressions.constraints import ConstraintRow
from steelyard.tolerances import INPUT_ROUNDING


def prune_null_basis(dataset: Dataset, design: Design, coordinates: Coordinates) -> Coordinates:
    """Return `coordinates` without the terms of its null vectors that fit only rounding."""
    sizes = coordinates.model_sizes
    assert sizes is not None
    candidates = {}
    for column in coordinates.null_errors:
        vector = coordinates.basis[column]
        pruned = _drop_small_terms(vector, column, sizes, INPUT_ROUNDING * sum(_measure_terms(vector, sizes).values()))
        if len(pruned) < len(vector):
            candidates[column] = pruned
    basis, errors = dict(coordinates.basis), dict(coordinates.null_errors)
    measured = measure_null_vectors(dataset, design.columns, list(candidates.values()), coordinates.exact_names)
    for (column, candidate), error in zip(candidates.items(), measured, strict=True):
        if error is not None:
            basis[column], errors[column] = candidate, error
    return replace(coordinates, basis=basis, null_errors=errors)


def stabilize_null_basis(
    dataset: Dataset, design: Design, coordinates: Coordinates, constraints: Sequence[ConstraintRow]
) -> Coordinates:
    """Return `coordinates` with near-cancellations between null vectors made exact.

    Where one could remain in `constraints`, `null_errors` is raised to the rounding of the vector's inputs. A
    certificate charges that error per unit step, so a point that exploits the cancellation is not proved.
    """
    sizes = coordinates.model_sizes
    assert sizes is not None
    vectors = {column: coordinates.basis[column] for column in coordinates.null_errors}
    errors = dict(coordinates.null_errors)
    rounded_columns = {
        column
        for column, vector in vectors.items()
        if any(list_columns(design.columns[index])[0] for index in vector) and not _is_signed_sum(vector)
    }
    if not constraints or not rounded_columns:
        return coordinates
    cancellations = list(_find_near_cancellations(dict(vectors), sizes, design))
    for column, vector in cancellations:
        candidates = [_simplify_vector(vector, sizes), vector]
        measured = measure_null_vectors(dataset, design.columns, candidates, coordinates.exact_names)
        for candidate, error in zip(candidates, measured, strict=True):
            if error is not None:
                vectors[column], errors[column] = candidate, error
                break
    if columns := sorted(rounded_columns & _find_cancelling_columns(vectors, sizes, constraints)):
        roundings = measure_input_rounding(
            dataset, design.columns, [vectors[column] for column in columns], coordinates.exact_names
        )
        errors |= {column: max(errors[column], rounding) for column, rounding in zip(columns, roundings, strict=True)}
    return replace(
        coordinates,
        basis={**coordinates.basis, **vectors},
        null_errors=errors,
        can_relax_constraints=bool(cancellations or columns),
    )


def _find_cancelling_columns(
    vectors: dict[int, SparseVector], sizes: Array, constraints: Sequence[ConstraintRow]
) -> set[int]:
    """Return the keys of the `vectors` that change a constraint by only rounding, or that change the same one."""
    totals = {column: sum(_measure_terms(vector, sizes).values()) for column, vector in vectors.items()}
    columns: set[int] = set()
    for row in constraints:
        changes: dict[tuple[int, int], Fraction] = defaultdict(Fraction)  # by output and null column
        errors: dict[tuple[int, int], float] = defaultdict(float)
        for param_index, coefficient in row.coefficients.items():
            output, index = divmod(param_index, len(sizes))
            for column, vector in vectors.items():
                if index in vector:
                    changes[output, column] += coefficient * vector[index]
                    if sizes[index]:
                        errors[output, column] += INPUT_ROUNDING * abs(coefficient) * totals[column] / sizes[index]
        changed = [key for key, change in changes.items() if change]
        columns.update(key[1] for key in changed if len(changed) > 1 or abs(float(changes[key])) <= errors[key])
    return columns


def _is_signed_sum(vector: SparseVector) -> bool:
    """Whether all coefficients have one magnitude, as for a duplicate column, so that they hold no rounding."""
    return len(set(map(abs, vector.values()))) == 1


def _measure_terms(vector: SparseVector, sizes: Array) -> dict[int, float]:
    return {index: abs(float(value)) * float(sizes[index]) for index, value in vector.items()}


def _drop_small_terms(vector: SparseVector, column: int, sizes: Array, tolerance: float) -> SparseVector:
    """The term of `column` is always kept, so that the basis stays invertible."""
    terms = _measure_terms(vector, sizes)
    return {index: value for index, value in vector.items() if terms[index] > tolerance or index == column}


def _find_near_cancellations(
    vectors: dict[int, SparseVector], sizes: Array, design: Design
) -> Iterator[tuple[int, SparseVector]]:
    """Run Gaussian elimination on `vectors` in place, and yield each that loses terms of the size of its rounding."""
    intercept_index = None if design.intercept is None else design.intercept[0]
    is_categorical = [bool(list_columns(tree)[1]) for tree in design.columns]
    while len(vectors) > 1:
        terms = {column: _measure_terms(vector, sizes) for column, vector in vectors.items()}
        totals = {column: sum(entries.values()) for column, entries in terms.items()}
        counts = Counter(index for vector in vectors.values() for index in vector)
        # Levels are eliminated first, then the most widely shared terms. The largest pivot amplifies rounding least.
        pivots = [
            (is_categorical[index], counts[index], size / totals[column], column, index)
            for column, entries in terms.items()
            for index, size in entries.items()
            if size and counts[index] > 1 and index != intercept_index
        ]
        if not pivots:
            return
        *_priority, pivot_column, pivot_index = max(pivots)
        pivot = vectors[pivot_column]
        for column, vector in list(vectors.items()):
            if column == pivot_column or pivot_index not in vector:
                continue
            multiple = vector[pivot_index] / pivot[pivot_index]
            reduced = combine_vectors({column: Fraction(1), pivot_column: -multiple}, vectors.__getitem__)
            tolerance = INPUT_ROUNDING * (totals[column] + abs(float(multiple)) * totals[pivot_column])
            vectors[column] = _drop_small_terms(reduced, column, sizes, tolerance)
            if len(vectors[column]) < len(reduced):
                yield column, vectors[column]
        del vectors[pivot_column]


def _simplify_vector(vector: SparseVector, sizes: Array) -> SparseVector:
    """Return the simplest fractions within rounding of `vector`, such as 9/5, which cancel exactly in a constraint."""
    terms = _measure_terms(vector, sizes)
    tolerance, largest = INPUT_ROUNDING * sum(terms.values()), max(terms, key=terms.__getitem__)
    scale = vector[largest]
    return {
        index: scale * find_simplest_fraction(value / scale, abs(value / scale) * Fraction(tolerance / terms[index]))
        if terms[index] > tolerance
        else value
        for index, value in vector.items()
    }

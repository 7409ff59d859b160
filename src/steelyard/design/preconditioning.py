"""Find exact coordinates in which a design is well conditioned, and its null columns."""

from collections.abc import Sequence

from steelyard.design.amplified_rounding import find_amplified_inputs
from steelyard.design.coordinates import Coordinates
from steelyard.design.moments import DesignMoments
from steelyard.design.null_basis import prune_null_basis, stabilize_null_basis
from steelyard.design.orthogonalization import Orthogonalizer, compute_moments_without_target
from steelyard.design.rounding_errors import check_underflow
from steelyard.design.terms import Design
from steelyard.execution.dataset import Dataset
from steelyard.expressions.ast import ONE, Node, list_columns
from steelyard.expressions.constraints import ConstraintRow
from steelyard.expressions.rounding import is_exact
from steelyard.tolerances import MIN_RESOLVED_SHARE


def _orthogonalize(
    dataset: Dataset, design: Design, moments: DesignMoments, initial_exact_names: frozenset[str] = frozenset()
) -> tuple[Orthogonalizer, Design] | None:
    """Start again, without their rounding, for as long as the null columns rely on that of amplified inputs.

    Rounding decides which column is dropped and with what coefficients, and `verify` must find the same ones in any
    row order. So the first column that is null only to within rounding restarts the rounds on sorted rows.
    """
    exact_names, can_sort = initial_exact_names, dataset.is_cached
    while True:
        orthogonalizer = Orthogonalizer(dataset, design, moments.scaling.column_norms, exact_names)
        working_design = orthogonalizer.run(moments, stop_at_rounding=can_sort)
        if can_sort and orthogonalizer.has_rounded_null_columns:
            dataset, exact_names, can_sort = dataset.sort_rows(), initial_exact_names, False
            moments = compute_moments_without_target(dataset, design)
        elif working_design is None:
            return None
        elif (amplified := find_amplified_inputs(orthogonalizer)) <= exact_names:
            return orthogonalizer, working_design
        else:
            exact_names |= amplified


def precondition(
    dataset: Dataset,
    design: Design,
    moments: DesignMoments,
    constraints: Sequence[ConstraintRow],
    exact_names: frozenset[str],
) -> tuple[Coordinates, Design] | None:
    """Return coordinates in which `design` is well conditioned, with its columns in them; None if none were found.

    The rounding of the inputs `exact_names` counts as data.
    """
    if (result := _orthogonalize(dataset, design, moments, exact_names)) is None:
        return None
    final, working_design = result
    coordinates = Coordinates(len(design.columns), final.basis, final.null_errors, final.model_sizes, final.exact_names)
    coordinates = prune_null_basis(final.dataset, design, coordinates)
    return stabilize_null_basis(final.dataset, design, coordinates, constraints), working_design


def count_null_columns(dataset: Dataset, columns: Sequence[Node]) -> int:
    """Return how many `columns` are shown to depend on the others, to within the rounding of their inputs."""
    design = Design(tuple(columns))
    result = _orthogonalize(dataset, design, compute_moments_without_target(dataset, design))
    return 0 if result is None else len(result[0].null_errors)


def has_unresolved_terms(dataset: Dataset, columns: Sequence[Node], dependent: Sequence[Node]) -> bool:
    """Whether a test in floats, which found the `dependent` columns, could be misled by the rounding of derived ones.

    Those are the `columns` that share an input with them.
    """
    check_underflow(dataset, dependent)
    inputs = set(list_columns(*dependent)[0])
    if not (derived := [tree for tree in columns if not is_exact(tree) and inputs & set(list_columns(tree)[0])]):
        return False
    design = Design(tuple(dict.fromkeys([ONE, *dependent, *derived])))
    if (result := _orthogonalize(dataset, design, compute_moments_without_target(dataset, design))) is None:
        return True
    final = result[0]
    return any(
        final.sizes[index] < MIN_RESOLVED_SHARE * final.measure_terms(vector)
        for index, vector in final.basis.items()
        if index not in final.null_errors
        and (final.exact_names or not all(is_exact(design.columns[key]) for key in vector))
    )

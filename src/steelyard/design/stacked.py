"""Dense and sparse term matrices side by side, as one operator."""

from collections.abc import Sequence
from itertools import accumulate, combinations, pairwise

import numpy as np
lazy from scipy import sparse

from steelyard.data.table import Array
from steelyard.design.gram import build_augmented_matrix
from steelyard.design.term_matrix import DenseMatrix, TermMatrix
from steelyard.execution.digest import PartialHashes
from steelyard.tolerances import MAX_SPARSE_SHIFT_SHARE
lazy from steelyard.design.sparse import IndicatorMatrix


class StackedMatrix(TermMatrix):
    """The columns of `parts`, in order. There is at least one part."""

    __slots__ = ("parts", "spans")

    def __init__(self, parts: Sequence[TermMatrix]) -> None:
        self.parts = parts
        self.spans = [slice(*span) for span in pairwise(accumulate((part.shape[1] for part in parts), initial=0))]
        self.shape, self.use_jit = (parts[0].shape[0], self.spans[-1].stop), False

    def matvec(self, coefficients: Array) -> Array:
        total = self.parts[0].matvec(coefficients[..., self.spans[0]])
        for part, span in zip(self.parts[1:], self.spans[1:], strict=True):
            part.add_matvec(total, coefficients[..., span])
        return total

    def rmatvec(self, values: Array) -> Array:
        sums = [part.rmatvec(values) for part in self.parts]
        return sums[0] if len(sums) == 1 else np.concatenate(sums, axis=-1)

    def column_norms(self, weights: Array | None) -> Array:
        return np.concatenate([part.column_norms(weights) for part in self.parts])

    def take_rows(self, selection: Array | slice) -> StackedMatrix:
        return StackedMatrix([part.take_rows(selection) for part in self.parts])

    def take_columns(self, indices: Array) -> StackedMatrix:
        parts = []
        for part, span in zip(self.parts, self.spans, strict=True):
            own_indices = indices[slice(*np.searchsorted(indices, [span.start, span.stop]))] - span.start
            if len(own_indices):
                parts.append(part if len(own_indices) == part.shape[1] else part.take_columns(own_indices))
        return StackedMatrix(parts or [DenseMatrix(np.empty((self.shape[0], 0)))])

    def to_dense(self) -> Array:
        return self.parts[0].to_dense() if len(self.parts) == 1 else np.hstack([part.to_dense() for part in self.parts])

    def transform_affine(self, shift: Array, factor: Array, constant: Array) -> Array:
        indices = np.flatnonzero(~self._find_sparse_columns())
        rows = self.take_columns(indices).to_dense() @ factor[indices]
        rows += constant - shift @ factor  # centring would destroy the sparsity
        for part, span in zip(self.parts, self.spans, strict=True):
            if isinstance(part, IndicatorMatrix):  # gathering whole rows is faster than `matvec`
                rows += np.vstack([factor[span], np.zeros_like(factor[:1])]).take(part.codes, axis=0)
            elif part.is_sparse:
                rows += part.matvec(factor[span].T).T
        return np.asarray(rows)

    def _find_sparse_columns(self) -> Array:
        return np.repeat([part.is_sparse for part in self.parts], [part.shape[1] for part in self.parts])

    def gram(
        self, shift: Array, weights: Array | None, target: Array | None = None, hashes: PartialHashes | None = None
    ) -> Array:
        """Dense columns are centred before they are multiplied. The shift of sparse ones is a rank-two update."""
        is_sparse = self._find_sparse_columns()
        if not is_sparse.any():
            return (self.parts[0] if len(self.parts) == 1 else DenseMatrix(self.to_dense())).gram(
                shift, weights, target
            )
        if shift[is_sparse].any():  # a column that is mostly its shift would cancel, and is not sparse anyway
            total_weight = self.shape[0] if weights is None else weights.sum()
            norms = self.take_columns(np.flatnonzero(is_sparse)).column_norms(weights)
            is_sparse[is_sparse] = shift[is_sparse] ** 2 * total_weight <= MAX_SPARSE_SHIFT_SHARE * norms**2
        size = self.shape[1] + 2
        sparse_indices, dense_indices = np.flatnonzero(is_sparse), np.flatnonzero(~is_sparse)
        other_indices = np.append(dense_indices, [size - 2, size - 1])
        dense_columns = self.take_columns(dense_indices).to_dense()
        augmented = build_augmented_matrix(dense_columns, shift[dense_indices], None, target)
        weighted = augmented.T if weights is None else augmented.T * weights
        products = np.empty((size, size))
        products[np.ix_(other_indices, other_indices)] = dense_products = weighted @ augmented
        if not len(sparse_indices):
            return products

        sums, sparse_products = self.take_columns(sparse_indices)._multiply_sparse(weighted, weights)
        sparse_shift = shift[sparse_indices]
        cross_products = sums - np.outer(dense_products[:, -2], sparse_shift)
        products[np.ix_(other_indices, sparse_indices)] = cross_products
        products[np.ix_(sparse_indices, other_indices)] = cross_products.T
        if sparse_shift.any():
            sparse_products -= np.array([sums[-2], sparse_shift]).T @ np.array([sparse_shift, cross_products[-2]])
        products[np.ix_(sparse_indices, sparse_indices)] = sparse_products
        return products

    def _multiply_sparse(self, values: Array, weights: Array | None) -> tuple[Array, Array]:
        """Return values·X and XᵀWX, where every part is sparse. The last row but one of `values` is the weights."""
        categories = [part for part in self.parts if isinstance(part, IndicatorMatrix)]
        if len(categories) < len(self.parts):
            columns = sparse.hstack([part.to_sparse().tocsr() for part in self.parts], "csr")
            weighted_columns = columns if weights is None else sparse.diags_array(weights) @ columns
            return values @ columns, (columns.T @ weighted_columns).toarray()
        sums = self.rmatvec(values)
        products = np.diag(sums[-2])
        for (left, left_span), (right, right_span) in combinations(zip(categories, self.spans, strict=True), 2):
            products[left_span, right_span] = table = left.cross_tabulate(right, weights)[:-1, :-1]
            products[right_span, left_span] = table.T
        return sums, products

"""Changes of variables in which a design is orthonormal, so that no tolerance depends on the units of the data."""

from abc import ABC, abstractmethod
from functools import cached_property, lru_cache

import numpy as np

from steelyard.data.table import Array
from steelyard.design.term_matrix import TermMatrix
from steelyard.tolerances import PREDICTION_ROUNDING


@lru_cache(maxsize=64)
def get_parameter_order(size: int, intercept_index: int) -> Array:
    """Return the index of each parameter's working column. The intercept's is the last."""
    return np.insert(np.arange(size - 1), intercept_index, size - 1)


class Scaling(ABC):
    """An affine map between the parameters and the coordinates θ in which solvers work.

    Σ w·(change in prediction)² is the squared change in the first `rank` coordinates. The others change no prediction.

    The working columns are the non-constant columns less `shift`, then a column of ones if there is an intercept. The
    augmented columns always end in the ones, so that a pass need not distinguish the two cases.
    """

    shift: Array
    level: float  # subtracted from the outcome, if the loss depends only on residuals
    intercept: tuple[int, float] | None  # as in `Design`
    size: int
    rank: int
    column_norms: Array  # √Σ w·column², by parameter
    condition: float  # the amplification of rounding errors in the working columns
    level_count = 0  # the leading coordinates that are the levels of a `LevelDesign`

    # Passes use only these four methods.

    @abstractmethod
    def to_coefficients(self, theta: Array) -> Array:
        """Return the coefficients of the augmented columns. Leading axes are batch axes."""

    @abstractmethod
    def transform_gradient(self, sums: Array) -> Array:
        """Map sums over the augmented columns to θ: the adjoint of `to_coefficients`."""

    @abstractmethod
    def transform_gram(self, products: Array) -> Array:
        """Map cross-products of the augmented columns to θ."""

    @abstractmethod
    def transform_rows(self, matrix: TermMatrix) -> Array:
        """Return the dense design in θ."""

    @abstractmethod
    def theta_to_params(self, theta: Array) -> Array:
        """Return the parameters at `theta`."""

    @abstractmethod
    def working_to_theta(self, coefficients: Array) -> Array:
        """Return θ, given the `coefficients` of the working columns."""

    @property
    @abstractmethod
    def working_norms(self) -> Array:
        """The column norms of `inverse`. At full rank they are the norms of the working columns."""

    # Dense forms, for solvers and certificates whose cost is quadratic in `size` anyway.

    @property
    @abstractmethod
    def basis_matrix(self) -> Array:
        """The working columns times this matrix are the design in θ."""

    @property
    @abstractmethod
    def inverse_matrix(self) -> Array:
        """The matrix of `working_to_theta`."""

    @property
    @abstractmethod
    def jacobian(self) -> Array:
        """The Jacobian of the parameters with respect to θ."""

    @cached_property
    def identifiable(self) -> Array:
        """A mask of the coordinates that change predictions."""
        return np.arange(self.size) < self.rank

    @cached_property
    def scales(self) -> Array:
        """The column norms, with 1 for a zero column."""
        return np.where(self.column_norms > 0, self.column_norms, 1.0)

    def params_to_working(self, params: Array, level: float) -> Array:
        """Return the coefficients of the working columns, in extended precision, for predictions less `level`."""
        coefficients = params.astype(np.longdouble)
        if self.intercept is None:
            return coefficients
        index, value = self.intercept
        constant = coefficients[index] * value - level
        coefficients[index:-1] = coefficients[index + 1 :]
        coefficients[-1] = constant + self.shift.dot(coefficients[:-1])
        return coefficients

    def params_to_theta(self, params: Array) -> Array:
        """Return θ at `params`."""
        return self.working_to_theta(self.params_to_working(params, self.level))

    def step_to_theta(self, step: Array) -> Array:
        """Return the change of θ for a `step` in the parameters."""
        return self.working_to_theta(self.params_to_working(step, 0.0))

    def bound_prediction_rounding(self, params: Array) -> float:
        """Return a bound on √Σ w·(rounding error of a prediction)²."""
        return PREDICTION_ROUNDING * float(self.column_norms @ np.abs(params))


class Whitening(Scaling):
    """A dense scaling from a triangular factor. It makes any design orthonormal.

    `basis` maps θ to the coefficients of the working columns, and `inverse_basis` maps them back. A term of a null
    direction counts as zero below the share `null_tolerance` of the largest.
    """

    def __init__(
        self,
        shift: Array,
        level: float,
        intercept: tuple[int, float] | None,
        column_norms: Array,
        basis: Array,
        inverse_basis: Array,
        rank: int,
        condition: float,
        null_tolerance: float = 0.0,
        working_norms: Array | None = None,
    ) -> None:
        self.shift, self.level, self.intercept, self.column_norms = shift, level, intercept, column_norms
        self.size, self.rank, self.condition = len(basis), rank, condition
        self._basis, self._inverse_basis, self._null_tolerance = basis, inverse_basis, null_tolerance
        self._working_norms = working_norms
        self._identifiable_basis = basis if rank == self.size else basis * self.identifiable
        self._augmented_basis = self._identifiable_basis
        if intercept is None:
            self._augmented_basis = np.concatenate([self._identifiable_basis, np.zeros((1, self.size))])

    def to_coefficients(self, theta: Array) -> Array:
        return np.asarray(theta @ self._augmented_basis.T)

    def transform_gradient(self, sums: Array) -> Array:
        return np.asarray(sums @ self._augmented_basis)

    def transform_gram(self, products: Array) -> Array:
        return np.asarray(self._augmented_basis.T @ products @ self._augmented_basis)

    def transform_rows(self, matrix: TermMatrix) -> Array:
        return matrix.transform_affine(self.shift, self._augmented_basis[:-1], self._augmented_basis[-1])

    def theta_to_params(self, theta: Array) -> Array:
        values = self._uncenter(self._identifiable_basis.astype(np.longdouble).dot(theta), self.level)
        if self.rank < self.size:
            values += self.jacobian[:, self.rank :] @ theta[self.rank :]
        return values.astype(np.float64)

    def working_to_theta(self, coefficients: Array) -> Array:
        return np.asarray(self._inverse_basis.dot(coefficients), dtype=np.float64)

    @property
    def working_norms(self) -> Array:
        return np.linalg.norm(self._inverse_basis, axis=0) if self._working_norms is None else self._working_norms

    @property
    def basis_matrix(self) -> Array:
        return self._identifiable_basis

    @property
    def inverse_matrix(self) -> Array:
        return self._inverse_basis

    @cached_property
    def jacobian(self) -> Array:
        jacobian = self._uncenter(self._basis).copy()
        if self.rank < self.size:
            null_directions = jacobian[:, self.rank :]
            terms = np.abs(null_directions) * self.scales[:, None]
            null_directions[terms <= self._null_tolerance * terms.max(axis=0)] = 0
        return jacobian

    def _uncenter(self, coefficients: Array, level: float = 0.0) -> Array:
        """Return the parameters, given the `coefficients` of the working columns."""
        if self.intercept is None:
            return coefficients
        index, value = self.intercept
        params = coefficients.take(get_parameter_order(len(coefficients), index), 0)
        constant = coefficients[-1] - self.shift.dot(coefficients[:-1])
        params[index] = (constant + level) / value if level or value != 1 else constant
        return params


class DiagonalScaling(Scaling):
    """Divides each column by its positive norm, without centring. It stores only vectors.

    The design in θ is orthonormal, as the certificates assume, only if the columns are orthogonal.
    """

    def __init__(self, column_norms: Array) -> None:
        self.size = self.rank = len(column_norms)
        self.shift, self.level, self.intercept = np.zeros(self.size), 0.0, None
        self.column_norms, self.condition = column_norms, 1.0
        self._factors = 1 / column_norms

    def to_coefficients(self, theta: Array) -> Array:
        coefficients = np.zeros((*theta.shape[:-1], self.size + 1))
        coefficients[..., :-1] = theta * self._factors
        return coefficients

    def transform_gradient(self, sums: Array) -> Array:
        return np.asarray(sums[..., :-1] * self._factors)

    def transform_gram(self, products: Array) -> Array:
        return np.asarray(self._factors[:, None] * products[:-1, :-1] * self._factors)

    def transform_rows(self, matrix: TermMatrix) -> Array:
        return np.multiply(matrix.to_dense(), self._factors, order="C")

    def theta_to_params(self, theta: Array) -> Array:
        return np.asarray(theta * self._factors, dtype=np.float64)

    def working_to_theta(self, coefficients: Array) -> Array:
        return np.asarray(self.column_norms * coefficients, dtype=np.float64)

    @property
    def working_norms(self) -> Array:
        return self.column_norms

    @property
    def basis_matrix(self) -> Array:
        return np.diag(self._factors)

    @property
    def inverse_matrix(self) -> Array:
        return np.diag(self.column_norms)

    @property
    def jacobian(self) -> Array:
        return np.diag(self._factors)

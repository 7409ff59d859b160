"""The parameters of a linear problem: their constraints, and their map to θ across all outputs."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from steelyard.data.table import Array
from steelyard.design.coordinates import Coordinates
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.design.scaling import Scaling
from steelyard.expressions.constraints import ConstraintRow
from steelyard.tolerances import (
    EPS,
    MAX_FLOAT_CONDITION,
    MAX_NULL_DIRECTION_ROUNDING,
    MAX_PARAMETER_PROJECTION_CONDITION,
    ZERO_SLACK_RATIO,
)
lazy from steelyard.design.subspaces import normalize_rows


class ParameterSpace:
    """Every point is in `coordinates`, but the `constraints` argument is in the model's own parameters.

    With more than two classes, θ and the parameters have one segment for each class after the first.
    """

    def __init__(
        self, scaling: Scaling, coordinates: Coordinates, constraints: Sequence[ConstraintRow], output_count: int
    ) -> None:
        self.scaling = scaling
        self.coordinates = coordinates
        self.output_count = output_count
        self.size = scaling.size * output_count
        self.model_constraints = constraints
        self.constraints = coordinates.transform_constraints(constraints, self.size)
        self.float_constraints = LinearConstraints.from_rows(self.constraints, self.size)

    @property
    def is_well_conditioned(self) -> bool:
        """Whether the scaling is reliable: only columns that are known to be null are missing from its rank."""
        expected_rank = self.scaling.size - len(self.coordinates.null_errors)
        return self.scaling.rank == expected_rank and self.scaling.condition <= MAX_FLOAT_CONDITION

    @property
    def level_count(self) -> int:
        """The size of the diagonal block of every Hessian, or 0 if they are dense."""
        return self.scaling.level_count if self.output_count == 1 else 0

    @cached_property
    def identifiable(self) -> Array:
        """A mask of the coordinates of θ that change predictions."""
        return (
            self.scaling.identifiable
            if self.output_count == 1
            else np.tile(self.scaling.identifiable, self.output_count)
        )

    @cached_property
    def scales(self) -> Array:
        """The norm of each parameter's column, with 1 for a zero column."""
        return self.scaling.scales if self.output_count == 1 else np.tile(self.scaling.scales, self.output_count)

    @cached_property
    def jacobian(self) -> Array:
        """The Jacobian of the working parameters with respect to θ."""
        return (
            self.scaling.jacobian
            if self.output_count == 1
            else np.kron(np.eye(self.output_count), self.scaling.jacobian)
        )

    @cached_property
    def model_jacobian(self) -> Array:
        """The Jacobian of the model's own parameters with respect to θ."""
        if not self.coordinates.basis:
            return self.jacobian
        return np.kron(np.eye(self.output_count), self.coordinates.matrix @ self.scaling.jacobian)

    @cached_property
    def null_columns(self) -> list[int]:
        """The indices of the working parameters that change no prediction."""
        starts = range(0, self.size, self.scaling.size)
        return [start + index for start in starts for index in self.coordinates.null_errors]

    @cached_property
    def pivot_scales(self) -> Array:
        """The change in predictions per unit of each working parameter; ε for a null one."""
        scales = self.scales.copy()
        scales[self.null_columns] = EPS
        return scales

    @cached_property
    def model_scales(self) -> Array:
        """As `scales`, for the model's own parameters."""
        norms = self.coordinates.model_sizes
        return self.scales if norms is None else np.tile(np.where(norms > 0, norms, 1.0), self.output_count)

    def _map_outputs(self, transform: Callable[[Array], Array], values: Array) -> Array:
        if self.output_count == 1:
            return transform(values)
        return np.concatenate([transform(segment) for segment in values.reshape(self.output_count, -1)])

    def theta_to_params(self, theta: Array) -> Array:
        """Return the parameters at `theta`."""
        return self._map_outputs(self.scaling.theta_to_params, theta)

    def params_to_theta(self, params: Array) -> Array:
        """Return θ at `params`."""
        return self._map_outputs(self.scaling.params_to_theta, params)

    def step_to_theta(self, step: Array) -> Array:
        """Return the change of θ for a `step` in the parameters."""
        return self._map_outputs(self.scaling.step_to_theta, step)

    def bound_prediction_rounding(self, params: Array) -> float:
        """Return a bound on √Σ w·(rounding error of a prediction)²."""
        return sum(map(self.scaling.bound_prediction_rounding, params.reshape(self.output_count, -1)))

    def build_step_constraints(self, params: Array) -> LinearConstraints:
        """Return the constraints on a step in θ from `params`."""
        constraints = self.float_constraints
        if constraints.count == 0:
            return constraints
        matrix = constraints.matrix @ self.jacobian
        if not self.identifiable.all():  # A constraint that is invariant along a null direction must be exactly so.
            errors = MAX_NULL_DIRECTION_ROUNDING * (np.abs(constraints.matrix) @ np.abs(self.jacobian))
            matrix[(np.abs(matrix) <= errors) & ~self.identifiable] = 0
        slack = constraints.compute_slack(params)
        is_tight = np.abs(slack) <= ZERO_SLACK_RATIO * constraints.compute_tolerance(params)
        return LinearConstraints(matrix, np.where(is_tight, 0.0, slack), constraints.is_equality)

    def project_onto_constraints(self, params: Array, multipliers: Array) -> Array:
        """Project nearly feasible `params` onto the constraints that have non-zero `multipliers` or are violated."""
        constraints = self.float_constraints
        if constraints.count == 0:
            return params
        is_binding = multipliers != 0
        if self.scaling.condition > MAX_PARAMETER_PROJECTION_CONDITION:
            # Where columns nearly cancel, only the shortest step in θ preserves the predictions.
            is_enforced = is_binding | constraints.is_equality | constraints.find_violated(params)
            if is_enforced.any():
                rows, norms = normalize_rows(constraints.matrix[is_enforced] @ self.jacobian)
                step = np.linalg.lstsq(rows, constraints.compute_slack(params)[is_enforced] / norms)[0]
                params = params + self.jacobian @ step
        return constraints.project_point(params, is_binding, self.scales)

"""What the solver and the verifier of a fit under `cvar` or `worst_group` share."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from steelyard.certificates.bound import Bound
from steelyard.certificates.tail import evaluate_tail
from steelyard.data.table import Array, concatenate_blocks
from steelyard.design.coordinates import ExactVector, to_floats
from steelyard.errors import InputError
from steelyard.estimation.group_rows import GroupTable, build_partitions
from steelyard.execution.dataset import Dataset
from steelyard.execution.digest import hash_rows
from steelyard.execution.hashing import mix_bits
from steelyard.execution.key_index import find_key_indices
from steelyard.expressions.ast import Column, list_columns
from steelyard.i18n import _
from steelyard.models.build_problem import build_problem
from steelyard.models.specification import FitSpecification
from steelyard.objective.aggregates import TailMean
from steelyard.problems.linear_problem import LinearProblem
from steelyard.problems.tail import TailRecords
from steelyard.results.fit import Certificate
from steelyard.scoring.classes import MAX_LEVELS
from steelyard.scoring.tails import compute_group_keys
from steelyard.tolerances import TAIL_THRESHOLD_BAND
lazy from steelyard.problems.refinement import (
    build_preconditioned,
    build_recentered,
    build_with_exact_inputs,
    uses_rounding_as_regressor,
)

_MAX_CELLS = 200_000_000
_WEIGHTS_COLUMN = "(tail weights)"


class TailSetup:
    def __init__(self, specification: FitSpecification, dataset: Dataset) -> None:
        bound_objective = specification.bound_objective
        aggregator = bound_objective.objective.aggregator
        self._specification, self._dataset = specification, dataset
        if dataset.counts.positive_count * len(specification.model.params) > _MAX_CELLS:
            raise self._make_limit_error()
        block = concatenate_blocks(list(dataset.map_blocks(lambda block: block)))
        weights = block.get_weights()
        self._block = replace(block, rows=range(1, len(block) + 1), weights=None, denominators=None)
        self.records = (
            TailRecords(aggregator, weights, compute_group_keys(self._block, bound_objective.tail_columns))
            if isinstance(aggregator, TailMean)
            else TailRecords.for_maximum(weights)
        )
        if self.records.group_indices.max() >= MAX_LEVELS:
            raise self._make_limit_error()

    def _make_limit_error(self) -> InputError:
        return InputError(
            _(
                "A fit under {aggregate} takes at most {cells} rows × parameters, in {groups} groups. Select rows "
                "with where=, or merge groups.",
                aggregate=self._specification.bound_objective.objective.aggregate,
                cells=f"{_MAX_CELLS:,}",
                groups=f"{MAX_LEVELS:,}",
            )
        )

    @cached_property
    def original(self) -> LinearProblem:
        return build_problem(self._specification, self._dataset, self._specification.model.design)

    @cached_property
    def keys(self) -> Array:
        """What identifies a record in a `Reweighting`, in any row order: the hash of its group, or of its values."""
        if self.records.aggregator.columns:
            return self.records.keys
        scales = self.records.loss_scales
        return self._row_hashes if scales is None else self._row_hashes + mix_bits(scales.view(np.uint64))

    @cached_property
    def _row_hashes(self) -> Array:
        return hash_rows(self._block, self._dataset.request, self._dataset.use_jit)[0]

    @cached_property
    def _preconditioned(self) -> LinearProblem | None:
        return build_preconditioned(self.original)

    @cached_property
    def _with_exact_inputs(self) -> LinearProblem | None:
        return None if self._preconditioned is None else build_with_exact_inputs(self.original, self._preconditioned)

    def _list_exact_names(self) -> frozenset[str]:
        """Return the inputs whose rounding must not make the columns of the reweighted records dependent.

        The other records tell those columns apart, so the bound must hold for that rounding as data. The exceptions are
        the inputs of the dependences of all the records, which the result declares.
        """
        if self._specification.model.layout is not None:  # `PenalizedSetup` has its own test of dependence
            return frozenset()
        trees = self.original.design.columns
        dependent_trees = (trees[index] for index in self.list_rounded_dependent_columns())
        return frozenset(list_columns(*trees)[0]).difference(list_columns(*dependent_trees)[0])

    def list_rounded_dependent_columns(self) -> set[int]:
        """Return the indices of the columns that are dependent in all the records, but only to within rounding."""
        original = self.original
        coordinates = (original if original.is_well_conditioned else self._preconditioned or original).coordinates
        null_columns = (column for column, error in coordinates.null_errors.items() if error)
        return {index for column in null_columns for index in coordinates.basis[column]}

    def iter_problems(self, params: ExactVector) -> Iterator[tuple[LinearProblem, Array]]:
        """Yield the problem in rising precision, each with `params` in its coordinates."""
        if self.original.is_well_conditioned:
            yield self.original, to_floats(params)
        if (preconditioned := self._preconditioned) is None:
            return
        yield self._recenter(preconditioned, params)
        if self._with_exact_inputs is not None and not uses_rounding_as_regressor(preconditioned, params):
            yield self._recenter(self._with_exact_inputs, params)

    def recenter_problem(self, params: ExactVector) -> tuple[LinearProblem, Array] | None:
        """Return the preconditioned problem of `iter_problems`, if there is one."""
        return None if self._preconditioned is None else self._recenter(self._preconditioned, params)

    def _recenter(self, problem: LinearProblem, params: ExactVector) -> tuple[LinearProblem, Array]:
        if problem.output_count == 1:
            problem = build_recentered(self.original, problem, params)
        return problem, to_floats(problem.coordinates.point_to_working(params))

    def iter_upper_bounds(self, params: ExactVector) -> Iterator[tuple[Bound, Array]]:
        """Yield the total at `params` and each record's loss, in rising precision."""
        for problem, point in self.iter_problems(params):
            yield evaluate_tail(problem, self.records, point)

    def round_fractions(self, fractions: Array, cutoff: float, perturbation: float) -> Array:
        """Round fractions within `cutoff` of 0 or 1, and give records with the same key the same fraction."""
        fractions = np.where(fractions < cutoff * fractions.max(), 0, np.where(fractions > 1 - cutoff, 1, fractions))
        indices, weights = self._key_indices, self.records.weights
        means = np.bincount(indices, weights * fractions) / np.bincount(indices, weights)
        # Under Huber's loss the exact dual can leave the problem flat, where its bound is weak, unless it is perturbed.
        changes = perturbation * np.random.default_rng(0).random(len(means)) * (means < 1)
        return np.asarray((means * (1 - changes))[indices])

    @cached_property
    def _key_indices(self) -> Array:
        return np.unique(self.keys, return_inverse=True)[1]

    def add_fractions(self, certificate: Certificate, fractions: Array, losses: Array, upper: Bound) -> Certificate:
        """List the `fractions` that a threshold does not safely give. `losses` and `upper` are at the reported point.

        A safe distance is relative to the total and its error, since the threshold itself may be mere rounding.
        """
        if certificate.reweighting is None:
            return certificate
        records, threshold, is_listed = self.records, None, fractions > 0
        if not records.aggregator.columns:
            threshold = float(records.select_tail(losses)[0])
            errors = 2 * upper.error / (records.weights * records.max_factors)
            is_near = np.abs(losses - threshold) <= TAIL_THRESHOLD_BAND * upper.total / records.weights.sum() + errors
            is_listed = is_near | (fractions != (losses > threshold))
        pairs = sorted(zip(self.keys[is_listed].tolist(), fractions[is_listed].tolist(), strict=True))
        listed = {f"{key:016x}": fraction for key, fraction in pairs}
        return certificate._replace(reweighting=certificate.reweighting._replace(threshold=threshold, fractions=listed))

    def compute_factors(self, losses: Array, threshold: float | None, fractions: dict[str, float]) -> Array:
        """Expand the fields of a `Reweighting` to the factor of each record's weight."""
        is_above = np.zeros(len(losses), dtype=bool)
        if threshold is not None and not self.records.aggregator.columns:
            is_above = losses > threshold
        if not fractions:
            return np.asarray(is_above * self.records.max_factors)
        keys, values = zip(*sorted((int(key, 16), value) for key, value in fractions.items()), strict=True)
        indices = find_key_indices(np.array(keys, dtype=np.uint64), self.keys)
        return np.asarray(np.where(indices >= 0, np.array(values)[indices], is_above) * self.records.max_factors)

    def reweight_records(self, factors: Array) -> Dataset:
        """Return the records whose factor is positive, with their weights multiplied by it.

        Their order is canonical. They are often too few for the model, and rounding then decides its null directions.
        """
        dataset, indices = self._dataset, np.flatnonzero(factors > 0)
        weights = self.records.scale_losses(self.records.weights * factors)[indices]
        order = np.lexsort((weights, self._row_hashes[indices]))
        block = replace(self._block.take(indices[order]), rows=range(1, len(order) + 1))
        block.numbers[_WEIGHTS_COLUMN] = weights[order]
        table = GroupTable(dataset.table, build_partitions(block))
        table.exact_names = self._list_exact_names()
        return Dataset(table, dataset.request, Column(_WEIGHTS_COLUMN), {**dataset.options, "executor": None})

"""A nonlinear problem: the objective on all records and on a sample, in centred parameters."""

from dataclasses import replace

from steelyard.data.table import Array, Block
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.design.sampling import draw_stratified_indices
from steelyard.execution.dataset import Dataset
from steelyard.frozen import FrozenDataclass
from steelyard.problems.nonlinear.batch import RecordBatch
from steelyard.problems.nonlinear.centering import Centering, find_centering
from steelyard.problems.nonlinear.curve import CompiledCurve, derive_curve
from steelyard.problems.nonlinear.oscillations import wrap_phases
from steelyard.problems.nonlinear.surface import ObjectiveSurface

MAX_ROWS_IN_MEMORY = 1 << 15


class NonlinearProblem(FrozenDataclass):
    original: ObjectiveSurface  # all records, in the user's parameters
    full: ObjectiveSurface  # all records, in the centred parameters in which the problem is solved and checked
    sample: ObjectiveSurface  # the same object as `full`, unless there are too many records to keep in memory
    centering: Centering | None

    @classmethod
    def from_records(cls, curve: CompiledCurve, constraints: LinearConstraints, dataset: Dataset) -> NonlinearProblem:
        batch = _sample_records(curve, dataset)
        relative_range = float(batch.compute_relative_range()[0])
        if dataset.counts.positive_count > MAX_ROWS_IN_MEMORY:
            original = ObjectiveSurface(curve, constraints, dataset, relative_range, dataset.use_jit)
        else:
            batch = batch.select_rows(batch.compute_canonical_order())
            original = ObjectiveSurface(curve, constraints, batch, relative_range)
        return cls.from_surface(
            original, batch, find_centering(curve.tree, curve.params, batch.named_inputs, constraints)
        )

    @classmethod
    def from_surface(
        cls, original: ObjectiveSurface, sample_batch: RecordBatch, centering: Centering | None
    ) -> NonlinearProblem:
        full = original
        if centering is not None:
            curve = derive_curve(original.curve, centering.tree)
            sample_batch = curve.convert_batch(sample_batch)
            source = sample_batch if original.is_in_memory else original.source
            constraints = centering.center_constraints(original.constraints)
            full = replace(original, curve=curve, constraints=constraints, source=source)
        sample = full if full.is_in_memory else replace(full, source=sample_batch)
        return cls(original, full, sample, centering)

    def to_centered(self, points: Array) -> Array:
        return points if self.centering is None else self.centering.to_centered(points)

    def to_original(self, points: Array, has_start: Array) -> Array:
        """Also wrap each phase that has neither a start nor a constraint."""
        if self.centering is not None:
            points = self.centering.to_original(points)
        if not self.original.curve.oscillations:
            return points
        is_free = ~has_start & ~self.original.constraints.matrix.any(axis=0)
        return wrap_phases(self.original.curve.oscillations, points, is_free)

    def compute_magnitudes(self, original_points: Array) -> Array:
        """Return the magnitudes that set the rounding error of the centred parameters."""
        return abs(original_points) if self.centering is None else self.centering.compute_magnitudes(original_points)

    def transform_directions(self, centered_points: Array, directions: Array) -> Array:
        """Convert columns of `directions`, taken at `centered_points`, to the original parameters."""
        return directions if self.centering is None else self.centering.compute_jacobian(centered_points) @ directions


def _sample_records(curve: CompiledCurve, dataset: Dataset) -> RecordBatch:
    """Return every record, or a stratified sample of about `MAX_ROWS_IN_MEMORY`, with the weights as they are."""

    def sample_share(share: float) -> RecordBatch:
        def sample_block(block: Block) -> list[RecordBatch]:
            if share < 1:
                block = block.take(draw_stratified_indices(len(block), share, int(block.rows[0])))
            return [curve.read_batch(block)]

        return RecordBatch.concatenate(dataset.map_reduce(sample_block))

    table_size = dataset.table.row_count
    batch = sample_share(MAX_ROWS_IN_MEMORY / table_size)
    if table_size > MAX_ROWS_IN_MEMORY and dataset.counts.positive_count < table_size / 2:  # most rows were left out
        return sample_share(MAX_ROWS_IN_MEMORY / dataset.counts.positive_count)
    return batch

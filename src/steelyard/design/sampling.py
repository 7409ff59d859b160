"""Weighted samples of rows, from which solvers start. The first pass draws them, which saves a second pass."""

import math
from zlib import crc32

import numpy as np

from steelyard.data.table import Array, Block, concatenate_blocks
from steelyard.execution.dataset import Dataset
from steelyard.objective.losses.base import Loss

MIN_ROWS_FOR_SAMPLING = 20_000  # the row count from which saving a pass outweighs the cost of sampling


def choose_sample_size(loss: Loss, row_count: int, parameter_count: int) -> int:
    """A smooth loss takes its first Hessian from the sample. A piecewise-linear loss solves it exactly."""
    if loss.is_piecewise_linear:
        return choose_piecewise_sample_size(row_count, parameter_count)
    return max(min(row_count // 32, 30_000), 2_000, 25 * parameter_count)


def choose_piecewise_sample_size(row_count: int, parameter_count: int) -> int:
    """Return the subsample size for the preprocessing of Portnoy and Koenker (1997)."""
    return max(12 * parameter_count, int(0.7 * math.sqrt(parameter_count * row_count)))


def draw_stratified_indices(size: int, fraction: float, seed: int) -> Array:
    """Return about `fraction` of the indices below `size`, one per equal stratum, so sorted rows cause no bias."""
    draws = np.random.default_rng(seed).random(int(size * fraction) + 2)
    count = min(size, int(size * fraction + draws[-1]))
    edges = np.arange(count + 1) * size // max(count, 1)
    return np.asarray(edges[:-1] + (draws[:count] * (edges[1:] - edges[:-1])).astype(np.intp))


def sample_block(block: Block, fraction: float) -> list[Block]:
    """Return a stratified sample, as `take_sample` does.

    `fraction` is of the rows before filtering, since the number that remain is not yet known.
    """
    if not fraction:
        return []
    first_row, last_row = int(block.rows[0]), int(block.rows[-1])
    fraction = min(1.0, fraction * max(1.0, (last_row - first_row + 1) / len(block)))
    return take_sample(block, draw_stratified_indices(len(block), fraction, _compute_seed(block)), fraction)


def draw_independent_indices(block: Block, probabilities: Array) -> Array:
    """Select each row with its own probability."""
    return np.flatnonzero(np.random.default_rng(_compute_seed(block)).random(len(block)) < probabilities)


def _compute_seed(block: Block) -> int:
    """Row numbers restart in each file. Equal seeds would select the same rows from files that are copies."""
    return int(block.rows[0]) + (crc32((block.source or "").encode()) << 32)


def take_sample(block: Block, indices: Array, probabilities: Array | float) -> list[Block]:
    """Return the rows at `indices` with inverse-probability weights, as a list that is empty if there are none."""
    if not len(indices):
        return []
    sample = block.take(indices)
    sample.weights = sample.get_weights() / probabilities
    return [sample]


def sample_records(dataset: Dataset, share: float) -> Block:
    """Return a stratified sample of about `share` of the records as one block, with their weights as they are."""

    def sample_block(block: Block) -> list[Block]:
        return [block if share >= 1 else block.take(draw_stratified_indices(len(block), share, int(block.rows[0])))]

    return concatenate_blocks(dataset.map_reduce(sample_block))

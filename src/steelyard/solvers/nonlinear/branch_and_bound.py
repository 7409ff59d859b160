"""Best-first spatial branch and bound over the nonlinear parameters (Horst and Tuy 1996)."""

import time
from collections.abc import Callable
from itertools import count
from typing import Literal, NamedTuple

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.certificates.box_bound import bound_boxes
from steelyard.certificates.partition import LEAF, encode_partition
from steelyard.data.progress import track_progress
from steelyard.data.table import Array
from steelyard.errors import InterruptExit
from steelyard.i18n import _
from steelyard.problems.nonlinear.separable import Boxes, SeparableProblem
from steelyard.problems.nonlinear.surface import ObjectiveSurface

_ROUND_CELLS = 1 << 16  # boxes × rows that are bisected between two checks of the limits
_STALLED_DEPTH = 12  # bisections for each parameter, after which a bound of 0 suggests a singularity
_SINGULARITY_SAMPLE_SIZE = 16

type StopReason = Literal["closed", "node_limit", "time_limit", "interrupted", "singularity"]


class SearchLimits(NamedTuple):
    node_limit: int = 2_000_000
    time_limit: float = 60  # seconds
    returns_on_interrupt: bool = True


class SearchOutcome(NamedTuple):
    lower_bound: float
    partition: str
    reason: StopReason
    weakest_point: Array  # the nonlinear parameters at the centre of the box with the lowest bound


class _Leaves(NamedTuple):
    nodes: Array
    low: Array
    high: Array
    split_counts: Array  # by parameter
    lower: Array

    def select(self, indices: Array) -> _Leaves:
        return _Leaves(*(field[indices] for field in self))

    def concatenate(self, other: _Leaves) -> _Leaves:
        return _Leaves(*map(np.concatenate, zip(self, other, strict=True)))


class _Tree(NamedTuple):
    """Immutable, so that an interrupt leaves a consistent tree."""

    open_leaves: _Leaves
    closed_lower: float = np.inf  # the lowest bound of the other leaves
    node_count: int = 1
    bisections: tuple[Array, ...] = (np.zeros((3, 0), dtype=int),)  # rows of nodes, their axes and first children

    def close_leaves(self, target: float) -> _Tree:
        is_open = self.open_leaves.lower < target
        closed_lower = self.open_leaves.lower[~is_open].min(initial=self.closed_lower)
        return self._replace(open_leaves=self.open_leaves.select(is_open), closed_lower=closed_lower)


def run_branch_and_bound(
    problem: SeparableProblem, root: Boxes, target: float, improve: Callable[[Array], float], limits: SearchLimits
) -> SearchOutcome:
    """Bisect until every bound reaches `target`. `improve` descends from a better point, and returns the new target."""
    surface = ObjectiveSurface(problem.curve, problem.constraints, problem.batch)
    deadline = time.monotonic() + limits.time_limit
    root_lower = bound_boxes(problem, root, target).lower
    tree = _Tree(_Leaves(np.zeros(1, dtype=int), *root, np.zeros(root.low.shape, dtype=int), root_lower))
    reason: StopReason = "closed"
    best_total = np.inf  # of the points given to `improve`
    has_singularity = False
    try:
        for _round in track_progress(count(), None, _("Searching for the global optimum")):
            tree = tree.close_leaves(target)
            leaves = tree.open_leaves
            depths = leaves.split_counts.sum(axis=1)
            is_stalled = (leaves.lower == 0) & (depths >= _STALLED_DEPTH * root.low.shape[1])
            has_singularity = has_singularity or _has_singularity(problem, leaves.select(is_stalled))
            divisible = np.flatnonzero(_find_divisible_sides(leaves).any(axis=1) & ~(is_stalled & has_singularity))
            if not len(divisible):
                reason = "singularity" if len(leaves.nodes) else "closed"
                break
            round_size = min(_ROUND_CELLS // problem.batch.row_count, int(limits.node_limit - tree.node_count) // 2)
            if round_size < 1 or time.monotonic() > deadline:
                reason = "node_limit" if round_size < 1 else "time_limit"
                break
            # The larger box goes first among equal bounds, so that a singularity does not take the whole search.
            order = np.lexsort([depths[divisible], leaves.lower[divisible]])
            tree, points = _bisect_leaves(problem, tree, divisible[order[:round_size]], target)
            totals = surface.compute_totals(points)
            if totals.min() < min(target, best_total):
                best_total = float(totals.min())
                target = improve(points[totals.argmin()])
    except KeyboardInterrupt, InterruptExit:
        if not limits.returns_on_interrupt:
            raise
        reason = "interrupted" if len(tree.open_leaves.nodes) else "closed"

    axes, first_children = np.full((2, tree.node_count), LEAF)
    nodes, bisected_axes, children = np.hstack(tree.bisections)
    axes[nodes], first_children[nodes] = bisected_axes, children
    leaves = tree.open_leaves
    weakest = Boxes(leaves.low, leaves.high).select(leaves.lower.argsort()[:1])
    lower_bound = float(leaves.lower.min(initial=tree.closed_lower))
    return SearchOutcome(lower_bound, encode_partition(axes, first_children), reason, np.mean(weakest, axis=0).ravel())


def _bisect_leaves(problem: SeparableProblem, tree: _Tree, indices: Array, target: float) -> tuple[_Tree, Array]:
    """Return the tree with these leaves replaced by their bounded halves, and a candidate point in each half."""
    parents = tree.open_leaves.select(indices)
    axes = _choose_axes(problem, parents)
    boxes = Boxes(parents.low, parents.high).bisect(axes)
    bounds = bound_boxes(problem, boxes, target)
    nodes = tree.node_count + np.arange(2 * len(axes))
    split_counts = (parents.split_counts + np.eye(boxes.low.shape[1], dtype=int)[axes]).repeat(2, axis=0)
    others = tree.open_leaves.select(np.delete(np.arange(len(tree.open_leaves.nodes)), indices))
    leaves = others.concatenate(_Leaves(nodes, *boxes, split_counts, bounds.lower))
    bisections = (*tree.bisections, np.array([parents.nodes, axes, nodes[::2]]))
    return _Tree(leaves, tree.closed_lower, tree.node_count + len(nodes), bisections), bounds.points


def _has_singularity(problem: SeparableProblem, leaves: _Leaves) -> bool:
    """Whether even a single point has no bound, so that no bisection can close the gap."""
    sample = leaves.select(np.arange(len(leaves.nodes))[:_SINGULARITY_SAMPLE_SIZE])
    points = sample.low + (sample.high - sample.low) * 0.37  # the centre could lie on a singularity that has a bound
    return bool(len(points) and (bound_boxes(problem, Boxes(points, points), np.inf).lower == 0).any())


def _find_divisible_sides(leaves: _Leaves) -> Array:
    is_resolved = leaves.high - leaves.low > tolerances.BOX_RESOLUTION * np.maximum(-leaves.low, leaves.high)
    return np.asarray(is_resolved & (leaves.split_counts < tolerances.MAX_BISECTIONS))


@np.errstate(all="ignore")
def _choose_axes(problem: SeparableProblem, leaves: _Leaves) -> Array:
    """Choose the parameter along which the columns and the offset change most, relative to their size."""
    center = leaves.low / 2 + leaves.high / 2

    def evaluate_columns(nonlinear: Array) -> Array:
        return problem.curve.evaluate_linear_terms(problem.batch, problem.join_parameters(nonlinear, 0.0))

    at_center = evaluate_columns(center)
    changes = np.zeros_like(center)
    for axis, is_axis in enumerate(np.eye(center.shape[1], dtype=bool)):
        for face in (leaves.low, leaves.high):
            at_face = evaluate_columns(np.where(is_axis, face, center))
            sizes = np.maximum(np.abs(at_face), np.abs(at_center)).sum(axis=2) + tolerances.UNDERFLOW_BOUND
            changes[:, axis] += np.fmin(np.abs(at_face - at_center).sum(axis=2) / sizes, 0.5).max(axis=1)
    # The weight breaks ties, and stops a parameter from being neglected where the samples miss its effect.
    lags = leaves.split_counts - leaves.split_counts.min(axis=1, keepdims=True)
    scores = (changes + 1e-4 * changes.max(axis=1, keepdims=True) + 1e-300) * 0.95**lags
    return np.asarray(np.where(_find_divisible_sides(leaves), scores, -1).argmax(axis=1))

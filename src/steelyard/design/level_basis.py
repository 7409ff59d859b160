"""A basis of the cells of absorbed categories: a spanning forest, generalised to any number of categories.

Each level but the roots has a cell whose other levels, its parents, come earlier. That system is triangular, so
substitution finds a flow on those cells with any given sums by level, except at the roots. With two categories a root's
sum then holds by itself. With more, some roots may need further cells, as in structured Gaussian elimination (LaMacchia
and Odlyzko 1990). Random vectors modulo two primes find those (Freivalds 1977), and miss one with a probability
near 2⁻⁶⁰.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design import level_kernels as kernels
from steelyard.design.level_graph import WeightedGraph, sort_by_level
from steelyard.design.level_kernels import get_kernel
from steelyard.tolerances import EPS

_PRIMES = (2**31 - 1, 2**31 - 19)  # A product of two residues fits in 64 bits.
_MAX_PATH_COUNT = 2**32  # so that sums of residues along the paths do too
_BUCKET_COUNT = 64  # A bucket holds the costs between two powers of 2.
# A level becomes a root if the cheapest node costs this many buckets more. Early roots keep all later flows small, and
# the penalty grows with their number, since each may need a pivot.
_MIN_ROOT_PENALTY, _MAX_ROOT_PENALTY, _ROOTS_PER_PENALTY = 7, 16, 16
_MIN_CANDIDATES = 32
_MAX_EXPANSION_VALUES = 1 << 25
_MAX_ELIMINATION_STEPS = 2e9


class LevelBasis(NamedTuple):
    nodes: Array  # children first
    parents: Array  # a row for each category but one
    weights: Array  # of the cell of each node
    path_counts: Array | float = 1.0  # from each level to the roots; a bound on each coefficient of its flow
    # The roots that need further cells. For a unit sum at each, bounds on its flow's norm and largest |flow|/weight.
    pivots: Array = np.zeros(0, np.intp)
    pivot_norms: Array = np.zeros(0)
    pivot_maxima: Array = np.zeros(0)
    null_effects: Array | None = None  # a random vector that sums to 0 in every cell; None with two categories
    is_complete: bool = True  # false if the limits on time or memory stopped the search for pivots

    @property
    def rank(self) -> int:
        return len(self.nodes) + len(self.pivots)


def find_level_basis(weighted: WeightedGraph) -> LevelBasis:
    """Use only the cells of positive weight, and prefer heavy ones."""
    graph = weighted.graph
    if not graph.is_bipartite:
        cell_levels = np.column_stack([graph.first_codes, *(graph.codes + np.uint32(graph.first_count))])
        cell_levels, weights = (
            cell_levels.compress(weighted.weights > 0, axis=0),
            weighted.weights[weighted.weights > 0],
        )
        if not graph.use_jit:  # Ties decide the basis, and under very unequal weights that decides the proof.
            by_level = np.lexsort((weights, *cell_levels.T))
            cell_levels, weights = cell_levels[by_level], weights[by_level]
        basis, costs = _triangularize(weighted, cell_levels, weights)
        return _add_pivots(basis, cell_levels, weights, costs, graph.use_jit)
    edges, edge_count, components = weighted.forest
    by_weight = np.argsort(-graph.split_by_category(weighted.level_weights)[1])
    states, order = np.zeros((graph.level_count, 3), np.uint32), np.empty((3, edge_count), np.uint32)
    states[graph.first_count + by_weight[np.unique(components[by_weight], return_index=True)[1]], 0] = 2
    get_kernel(kernels.order_forest, graph.use_jit)(edges, graph.first_count, states, order)
    return LevelBasis(order[0], order[1:2], weighted.weights[order[2]])


def _triangularize(weighted: WeightedGraph, cell_levels: Array, weights: Array) -> tuple[LevelBasis, Array]:
    """Return the triangular part, and the cost of each level."""
    graph, (cell_count, category_count) = weighted.graph, cell_levels.shape
    counts = np.bincount(cell_levels.ravel(), minlength=graph.level_count)
    incident_cells = np.empty(cell_levels.size, np.uint32)
    starts = np.cumulative_sum(counts, dtype=np.uint32, include_initial=True)
    cells = np.arange(cell_count, dtype=np.uint32).repeat(category_count)
    sort_by_level(cell_levels.ravel(), cells, starts, incident_cells, cells[:0], graph.use_jit)
    costs, order = np.full(graph.level_count, -1.0), np.empty((2, graph.level_count), np.uint32)
    node_count = get_kernel(_order_levels, graph.use_jit)(
        cell_levels,
        np.sqrt(weights.max() / weights),
        starts,
        incident_cells,
        graph.first_count + np.argsort(-graph.split_by_category(weighted.level_weights)[1]),
        costs,
        np.full((graph.level_count, 2), _BUCKET_COUNT, np.uint8),
        np.full((_BUCKET_COUNT, 2), -1),
        np.empty((2 * min(cell_levels.size, _BUCKET_COUNT * graph.level_count), 3), np.int64),
        order,
    )
    nodes, cells = order[:, :node_count][:, ::-1].copy()
    levels = cell_levels[cells]
    parents = levels[levels != nodes[:, None]].reshape(node_count, -1).T.copy()
    path_counts = np.ones(graph.level_count)
    path_counts[nodes] = 0.0
    get_kernel(kernels.propagate_values, graph.use_jit)(nodes, parents, path_counts, 1)
    return LevelBasis(nodes, parents, weights[cells], path_counts), costs.clip(0.0)


def _order_levels(
    cell_levels: Array,
    cell_costs: Array,
    starts: Array,
    incident_cells: Array,
    root_candidates: Array,
    costs: Array,
    buckets: Array,
    heads: Array,
    queue: Array,
    order: Array,
) -> int:
    """Knuth's (1977) shortest paths in a hypergraph, with a bucket queue. Write the nodes and their cells to `order`.

    A level's cost is its cell's plus its parents', and is −1 until it is reached. Only a level outside the first two
    categories becomes a root within a component, so there are no more pivots than such levels. `buckets` and `heads`
    have a column for nodes and one for roots. A row of `queue` is a level, its cell, and the next entry of its bucket.
    """
    node_count = root_count = entry_count = candidate = 0
    node_bucket = root_bucket = _BUCKET_COUNT
    category_count = cell_levels.shape[1]
    while True:
        while node_bucket < _BUCKET_COUNT and heads[node_bucket, 0] < 0:
            node_bucket += 1
        while root_bucket < _BUCKET_COUNT and heads[root_bucket, 1] < 0:
            root_bucket += 1
        penalty = _MIN_ROOT_PENALTY + root_count // _ROOTS_PER_PENALTY
        is_node = node_bucket < _BUCKET_COUNT and (node_bucket <= root_bucket + penalty)
        is_node &= node_bucket <= root_bucket + _MAX_ROOT_PENALTY
        if is_node or root_bucket < _BUCKET_COUNT:
            bucket, column = (node_bucket, 0) if is_node else (root_bucket, 1)
            entry = heads[bucket, column]
            level, own_cell, heads[bucket, column] = queue[entry, 0], queue[entry, 1], queue[entry, 2]
        elif candidate < len(root_candidates):
            level, own_cell = root_candidates[candidate], 0
            candidate += 1
        else:
            return node_count
        if costs[level] >= 0:
            continue
        costs[level] = 0.0
        root_count += 0 if is_node or root_bucket == _BUCKET_COUNT else 1
        if is_node:
            order[0, node_count], order[1, node_count], cost = level, own_cell, cell_costs[own_cell]
            node_count += 1
            for category in range(category_count):
                cost += costs[cell_levels[own_cell, category]]
            costs[level] = cost
        for index in range(starts[level], starts[level + 1]):
            cell, open_count, last_open, cost = incident_cells[index], 0, 0, 1.0  # cancels the −1 of one open level
            for category in range(category_count):
                level_cost = costs[cell_levels[cell, category]]
                open_count += level_cost < 0
                last_open, cost = category if level_cost < 0 else last_open, cost + level_cost
            if open_count == 0 or (open_count > 1 and costs[cell_levels[cell, 0]] + costs[cell_levels[cell, 1]] == -2):
                continue
            target = cell_levels[cell, last_open]
            for column in range(0 if open_count == 1 else 1, 2 if last_open > 1 else 1):
                exponent: Any = (np.float64(cell_costs[cell] + (0.0 if column else cost)).view(np.int64) >> 52) - 1023
                bucket = exponent if 0 <= exponent < _BUCKET_COUNT else _BUCKET_COUNT - 1
                if bucket < buckets[target, column]:
                    queue[entry_count, 0], queue[entry_count, 1] = target, cell
                    queue[entry_count, 2], heads[bucket, column] = heads[bucket, column], entry_count
                    buckets[target, column] = bucket
                    entry_count += 1
                    node_bucket = bucket if column == 0 and bucket < node_bucket else node_bucket
                    root_bucket = bucket if column == 1 and bucket < root_bucket else root_bucket


def _add_pivots(basis: LevelBasis, cell_levels: Array, weights: Array, costs: Array, use_jit: bool) -> LevelBasis:
    """Add cells until every vector that sums to 0 in the chosen cells does so in all."""
    if np.max(basis.path_counts) * cell_levels.shape[1] > _MAX_PATH_COUNT:
        return basis._replace(is_complete=False)
    rng, propagate = np.random.default_rng(0), get_kernel(kernels.propagate_values, use_jit)
    is_root = np.ones(len(costs), bool)
    is_root[basis.nodes] = False
    chosen, pivots = np.zeros(0, np.intp), np.zeros(0, np.intp)
    expansion = _expand_cells(basis, cell_levels[chosen], weights[chosen], use_jit)
    for prime in _PRIMES:
        cells, levels = np.arange(len(weights)), cell_levels
        while expansion is not None:
            pivots, echelon = _reduce_rows(expansion.remainders.astype(np.int64), prime)
            values = is_root * rng.integers(prime, size=len(costs))
            values[expansion.roots[pivots]] = 0
            values[expansion.roots[pivots]] = -(echelon * values[expansion.roots] % prime).sum(axis=1) % prime
            propagate(basis.nodes, basis.parents, values, -1)
            residues = np.asarray(reduce(np.add, map(values.take, levels.T)) % prime)
            if not len(violated := np.flatnonzero(residues)):
                break
            cells, levels, residues = cells[violated], levels.take(violated, axis=0), residues[violated]
            # Prefer cheap cells, at random so that they differ. Those with equal residues are redundant.
            keys = reduce(np.add, map(costs.take, levels.T)) + np.sqrt(weights.max() / weights[cells])
            count = min(len(cells), max(_MIN_CANDIDATES, len(chosen)))
            cheapest = np.argpartition(keys**4 * rng.random(len(cells)), count - 1)[:count]
            chosen = np.append(chosen, cells[cheapest[np.unique(residues[cheapest], return_index=True)[1]]])
            expansion = _expand_cells(basis, cell_levels[chosen], weights[chosen], use_jit)
    if expansion is None:
        return basis._replace(is_complete=False)

    # A right inverse gives the flows for any sums at the pivots. Its defect and its rounding add a little of each flow.
    root_weights = np.sqrt(expansion.weights)[:, None]
    flows = expansion.flows / root_weights
    scales = np.linalg.norm(flows, axis=0)
    matrix = expansion.remainders[:, pivots]
    inverse = np.linalg.pinv(matrix / scales[:, None]) / scales
    rounding = EPS * (len(chosen) + 4) * np.abs(inverse)
    defect = (np.abs(inverse @ matrix - np.eye(len(pivots))) + rounding @ np.abs(matrix)).sum(axis=1).max(initial=0.0)
    pivot_flows = flows @ inverse.T
    norms = np.linalg.norm(pivot_flows, axis=0) + rounding @ scales
    maxima = np.abs(pivot_flows / root_weights).max(axis=0, initial=0.0)
    maxima += rounding @ np.abs(flows / root_weights).max(axis=0, initial=0.0)
    norms, maxima = (bounds + 2 * defect * bounds.max(initial=0.0) for bounds in (norms, maxima))
    null_effects = is_root * rng.uniform(1, 2, len(costs))
    null_effects[expansion.roots[pivots]] -= inverse @ (expansion.remainders @ null_effects[expansion.roots])
    propagate(basis.nodes, basis.parents, null_effects, -1)
    return basis._replace(
        pivots=expansion.roots[pivots],
        pivot_norms=norms,
        pivot_maxima=maxima,
        null_effects=null_effects,
        is_complete=bool(defect < 0.5),
    )


class _Expansion(NamedTuple):
    """A unit flow on each of some cells, with the flows on the triangular part that cancel it at every node."""

    roots: Array  # those that the flows reach
    remainders: Array  # the sums at those roots, which are integers; a row for each cell
    flows: Array  # a column for each cell, and a row for each cell that carries some flow, but for its sign
    weights: Array  # of those rows


def _expand_cells(basis: LevelBasis, cell_levels: Array, weights: Array, use_jit: bool) -> _Expansion | None:
    """Return None if the result, or its row reduction, would exceed the limits."""
    accumulate, path_counts = get_kernel(kernels.accumulate_flows, use_jit), np.zeros(np.size(basis.path_counts))
    path_counts[cell_levels] = 1.0
    accumulate(basis.nodes, basis.parents, np.zeros((len(path_counts), 0)), path_counts)
    ancestors, is_used = np.flatnonzero(path_counts), path_counts[basis.nodes] > 0
    indices = (np.cumsum(path_counts > 0) - 1).astype(np.uint32)
    nodes, parents = indices[basis.nodes[is_used]], indices[basis.parents.compress(is_used, axis=1)]
    roots, cell_count = np.setdiff1d(np.arange(len(ancestors)), nodes), len(weights)
    elimination_steps = cell_count * len(roots) * min(cell_count, len(roots))
    if cell_count * len(ancestors) > _MAX_EXPANSION_VALUES or elimination_steps > _MAX_ELIMINATION_STEPS:
        return None
    flows = np.zeros((len(ancestors), cell_count))
    flows[indices[cell_levels], np.arange(cell_count)[:, None]] = 1.0
    accumulate(nodes, parents, flows, np.zeros(len(flows)))
    all_flows = np.vstack([flows[nodes], np.eye(cell_count)])
    return _Expansion(ancestors[roots], flows[roots].T, all_flows, np.append(basis.weights[is_used], weights))


def _reduce_rows(matrix: Array, prime: int) -> tuple[Array, Array]:
    """Return the pivot columns and the non-zero rows of a reduced row echelon form modulo `prime`."""
    matrix, pivots = np.ascontiguousarray(matrix % prime), dict[int, int]()
    for index, row in enumerate(matrix):
        if len(columns := np.flatnonzero(row)):
            pivots[index] = column = columns[-1]
            normalized, others = row * pow(int(row[column]), -1, prime) % prime, np.flatnonzero(matrix[:, column])
            matrix[others] = (matrix[others] - matrix[others, column, None] * normalized) % prime
            matrix[index] = normalized
    return np.array(list(pivots.values()), np.intp), matrix[list(pivots)]

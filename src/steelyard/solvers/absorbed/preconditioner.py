"""An approximate Cholesky factor of the Schur complement, which is a graph Laplacian (Kyng and Sachdeva 2016).

Eliminating a node joins its neighbours in a clique, of which only a random tree is kept. Unlike a diagonal, this
preconditioner does not degrade with weak connections or unequal weights.
"""

from typing import NamedTuple

import numpy as np

from steelyard.data.table import Array
from steelyard.design.level_graph import WeightedGraph, invert_positive
from steelyard.design.level_kernels import LANE_COUNT, get_kernel

_UNIFORM_COUNT = 1 << 16
_MIN_SCHUR_EIGENVALUE = 1e-14  # relative to the weights of the levels; below it, an eigenvalue is rounding error


class LaplacianFactor(NamedTuple):
    """The columns of the factor, in the order of elimination. The last node of each component has an empty column."""

    order: Array
    starts: Array
    neighbors: Array
    shares: Array
    pivots: Array
    use_jit: bool

    def solve(self, right_sides: Array) -> Array:
        """Return the solution for each row of `right_sides`."""
        solutions, substitute = right_sides.take(self.order, axis=1), get_kernel(_substitute, self.use_jit)
        for solution in solutions:
            substitute(self.starts, self.neighbors, self.shares, self.pivots, solution)
        result = np.empty_like(solutions)
        result[:, self.order] = solutions
        return result


def factorize_schur(weighted: WeightedGraph) -> LaplacianFactor:
    """Eliminate the first category, and then the levels of the second by increasing number of cells. Ignore others."""
    graph, rng = weighted.graph, np.random.default_rng(0)
    is_linking = (graph.cell_counts > 1)[graph.first_codes] & (weighted.weights > 0)
    codes = graph.codes[0][is_linking]
    order = np.argsort(np.bincount(codes, minlength=graph.second_count) + rng.random(graph.second_count))
    starts, neighbors, shares, pivots = get_kernel(_eliminate_nodes, graph.use_jit)(
        graph.first_codes[is_linking],
        graph.first_count + np.argsort(order)[codes],
        weighted.weights[is_linking],
        graph.first_count,
        graph.second_count,
        rng.random(_UNIFORM_COUNT),
    )
    return LaplacianFactor(order, starts, neighbors, shares, pivots, graph.use_jit)


def _eliminate_nodes(
    sources: Array, targets: Array, weights: Array, first_count: int, second_count: int, uniforms: Array
) -> tuple[Array, Array, Array, Array]:
    """Each edge is in the linked list of its lower node. A new edge reuses the slot of one that was eliminated."""
    node_count, draw_count = first_count + second_count, 0
    heads, links, slot_by_node = np.full(node_count, -1), np.empty(len(sources), np.int64), np.full(node_count, -1)
    for edge in range(len(sources)):
        links[edge], heads[sources[edge]] = heads[sources[edge]], edge
    starts, pivots = np.zeros(second_count + 1, np.int64), np.zeros(second_count)
    neighbors, shares = [np.int64(0)], [0.0]  # the first entries only declare the types
    slots, sums = np.empty(second_count, np.int64), np.zeros(second_count + 1)
    for node in range(node_count):
        edge, degree = heads[node], 0
        while edge >= 0:  # merge parallel edges
            if slot_by_node[targets[edge]] >= 0:
                weights[slot_by_node[targets[edge]]] += weights[edge]
            else:
                slot_by_node[targets[edge]] = slots[degree] = edge
                degree += 1
            edge = links[edge]
        gap = degree
        while gap > 1:  # Shell's sort by decreasing weight, which compiles much faster than `argsort`
            gap = (gap + 1) // 3 if gap > 4 else 1
            for end in range(gap, degree):
                index, edge = end, slots[end]
                while index >= gap and weights[slots[index - gap]] < weights[edge]:
                    slots[index], index = slots[index - gap], index - gap
                slots[index] = edge
        for index in range(degree):
            slot_by_node[targets[slots[index]]] = -1
            sums[index + 1] = sums[index] + weights[slots[index]]
        if node >= first_count:
            for edge in slots[:degree]:
                neighbors.append(targets[edge] - first_count)
                shares.append(weights[edge] / sums[degree])
            starts[node - first_count + 1], pivots[node - first_count] = len(shares) - 1, sums[degree]
        for index in range(degree - 1, 0, -1):  # join each neighbour to a heavier one, drawn by weight
            draw, low, high = uniforms[draw_count % len(uniforms)] * sums[index], 0, index
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if sums[middle] <= draw else (low, middle)
            edge, draw_count = slots[index], draw_count + 1
            source, target = min(targets[edge], targets[slots[low]]), max(targets[edge], targets[slots[low]])
            targets[edge], weights[edge] = target, weights[edge] * (sums[index] / sums[degree])
            links[edge], heads[source] = heads[source], edge
    return starts, np.array(neighbors)[1:], np.array(shares)[1:], pivots


def _substitute(starts: Array, neighbors: Array, shares: Array, pivots: Array, values: Array) -> None:
    for node in range(len(pivots)):
        value = values[node]
        for entry in range(starts[node], starts[node + 1]):
            values[neighbors[entry]] += shares[entry] * value
    for node in range(len(pivots) - 1, -1, -1):
        value = values[node] / pivots[node] if pivots[node] > 0 else 0.0
        for entry in range(starts[node], starts[node + 1]):
            value += shares[entry] * values[neighbors[entry]]
        values[node] = value


def invert_schur(weighted: WeightedGraph) -> Array:
    """Return R such that R·Rᵀ is a generalised inverse of the Schur complement of all the other categories.

    With a third category and very unequal weights, the sparse preconditioners hide the error of the light records.
    """
    count = weighted.graph.other_count
    scales = np.sqrt(invert_positive(weighted.level_weights[weighted.graph.first_count :]))
    lanes = (np.eye(count, LANE_COUNT, -start) for start in range(0, count, LANE_COUNT))
    matrix = np.hstack([*map(weighted.eliminate_first, lanes)])[:, :count]
    eigenvalues, eigenvectors = np.linalg.eigh(matrix * scales * scales[:, None])
    is_kept = eigenvalues > _MIN_SCHUR_EIGENVALUE
    return np.asarray(eigenvectors[:, is_kept] * scales[:, None] / np.sqrt(eigenvalues[is_kept]))

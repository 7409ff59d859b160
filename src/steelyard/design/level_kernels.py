"""Loops over the codes of absorbed categories. `get_kernel` compiles them for large data.

Codes are unsigned, which spares the check for a negative index. Callers allocate every array, since each allocation in
a kernel adds to its compile time.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from steelyard.data.table import Array
lazy from steelyard.jit.decorators import kernel

LANE_COUNT = 4
_WEIGHT_BUCKET_RATIO = 16.0


@cache
def get_kernel(function: Callable[..., Any], use_jit: bool = True) -> Callable[..., Any]:
    return kernel(function) if use_jit else function


def merge_cells(starts: Array, slots: Array, latest_cells: Array, codes: Array, row_counts: Array, ends: Array) -> None:
    """Replace each code in `slots` with its cell. `latest_cells` starts at −1, and `ends` is filled for each level."""
    cell_count = np.int64(0)
    for level in range(len(ends)):
        first_cell = cell_count
        for slot in range(starts[level], starts[level + 1]):  # with no branch, which would be unpredictable
            code, row_counts[np.uint32(cell_count)] = slots[np.uint32(slot)], 0
            latest = np.int64(latest_cells[code])
            is_new = np.int64(latest < first_cell)
            cell = np.uint32(latest + is_new * (cell_count - latest))
            cell_count += is_new
            latest_cells[code] = slots[np.uint32(slot)] = cell
            codes[cell] = code
            row_counts[cell] += 1
        ends[level] = cell_count


def sum_cell_weights(starts: Array, codes: Array, weights: Array, first_weights: Array, sums: Array) -> None:
    """Fill `first_weights`, and the first two of three columns of `sums`: the others' weights and Schur diagonal."""
    for level in range(len(first_weights)):
        total = 0.0
        for cell in range(starts[level], starts[level + 1]):
            total += weights[np.uint32(cell)]
            for category in range(len(codes)):
                sums[codes[category, np.uint32(cell)], 2] += weights[np.uint32(cell)]
        first_weights[level], inverse = total, 1 / total if total > 0 else 0.0
        for category in range(len(codes)):
            for cell in range(starts[level], starts[level + 1]):
                code = codes[category, np.uint32(cell)]
                weight, sums[code, 2] = sums[code, 2], 0.0
                sums[code, 0] += weight
                sums[code, 1] += weight * ((total - weight) * inverse)


def choose_forest_cells(starts: Array, codes: Array, weights: Array, parents: Array, edges: Array) -> int:
    """Find a spanning forest of nearly maximum weight, by Kruskal's (1956) algorithm on buckets of weights.

    Write each edge's first level, second level and cell to the rows of `edges`, and return the number of edges.
    `parents` starts as the identity on the second category, and ends with a representative of each level's component.
    """
    edge_count, upper = 0, 0.0
    for level in range(len(starts) - 1):
        heaviest, max_weight = np.uint32(0), 0.0
        for cell in range(starts[level], starts[level + 1]):
            weight = weights[np.uint32(cell)]
            heaviest = np.uint32(cell) if weight > max_weight else heaviest
            max_weight = weight if weight > max_weight else max_weight
        if max_weight > 0:
            edges[0, edge_count], edges[1, edge_count], edges[2, edge_count] = level, codes[heaviest], heaviest
            edge_count, upper = edge_count + 1, max_weight if max_weight > upper else upper
    weighted_level_count = edge_count
    while upper > 0:
        lower, upper = upper / _WEIGHT_BUCKET_RATIO if upper < np.inf else 1.0, 0.0
        for edge in range(weighted_level_count):
            if edge_count == weighted_level_count + len(parents) - 1:
                break
            level = edges[0, edge]
            for cell in range(starts[level], starts[level + 1]):
                left, right = edges[1, edge], codes[np.uint32(cell)]
                if parents[left] == parents[right]:
                    continue
                if not weights[cell] > lower:
                    upper = weights[cell] if weights[cell] > upper else upper
                    continue
                while parents[left] != left:
                    parents[left] = parents[parents[left]]
                    left = parents[left]
                while parents[right] != right:
                    parents[right] = parents[parents[right]]
                    right = parents[right]
                if left != right:
                    parents[left] = parents[right] = left if left < right else right
                    edges[0, edge_count], edges[1, edge_count], edges[2, edge_count] = level, codes[cell], cell
                    edge_count += 1
    for code in range(len(parents)):  # a parent precedes its children
        parents[code] = parents[parents[code]]
    return edge_count


def order_forest(edges: Array, first_count: int, states: Array, order: Array) -> None:
    """Remove leaves until only roots remain. Write each one, its parent and its cell to the rows of `order`.

    A row of `states` has a node's degree, which starts above 1 for a root, and the XORs of its neighbours and cells.
    """
    for edge in range(order.shape[1]):
        node, neighbor = np.uint32(edges[0, edge]), np.uint32(edges[1, edge] + first_count)
        for _end in range(2):
            states[node, 0] += 1
            states[node, 1] ^= neighbor
            states[node, 2] ^= edges[2, edge]
            node, neighbor = neighbor, node
    count = 0
    for start in range(len(states)):
        node = np.uint32(start)
        while states[node, 0] == 1:
            parent, cell = states[node, 1], states[node, 2]
            order[0, count], order[1, count], order[2, count] = node, parent, cell
            states[node, 0], count = 0, count + 1
            states[parent, 0] -= 1
            states[parent, 1] ^= node
            states[parent, 2] ^= cell
            node = parent


def accumulate_flows(nodes: Array, parents: Array, flows: Array, errors: Array) -> None:
    """Subtract the flow of each node from its parents', and add its error, from the leaves upwards."""
    for index in range(len(nodes)):
        node = nodes[index]
        for position in range(len(parents)):
            parent = parents[position, index]
            errors[parent] += errors[node]
            for column in range(flows.shape[1]):
                flows[parent, column] -= flows[node, column]


def propagate_values(nodes: Array, parents: Array, values: Array, factor: int) -> None:
    """From the roots downwards, set the value of each node to `factor` times the sum of its parents' values."""
    for index in range(len(nodes) - 1, -1, -1):
        for position in range(len(parents)):
            values[nodes[index]] += factor * values[parents[position, index]]

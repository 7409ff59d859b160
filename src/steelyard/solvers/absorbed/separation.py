"""Find the rows that the absorbed categories predict perfectly, whose effects therefore diverge."""

from itertools import cycle

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse import csgraph

from steelyard.data.table import Array
from steelyard.design.level_graph import LevelGraph
from steelyard.problems.absorbed import AbsorbedProblem

_MAX_DIRECTION = 2**38  # `AbsorbedEffects` saves no larger integer


def find_recession_directions(problem: AbsorbedProblem) -> list[Array] | None:
    """Return an integer for each level of each category, or None if no separated row is found.

    With two categories, that finds all such rows. With more, it finds those that the first category separates together
    with one other, in turn.
    """
    graph = problem.graph
    if not problem.recession_signs.any():
        return None
    directions, is_active, idle_count = np.zeros(graph.level_count, np.int64), np.ones(problem.row_count, bool), 0
    for category in cycle(range(1, len(graph.codes) + 1)):
        if (step := _order_levels(problem, is_active, category)).any():
            changes = problem.compute_row_changes(graph.split_by_category(step))
            # The earlier directions must outweigh this one on the rows that they separate.
            combined = directions * (1.0 + np.abs(changes[~is_active]).max(initial=0)) + step
            if np.abs(combined).max() > _MAX_DIRECTION:
                break
            directions, is_active, idle_count = combined.astype(np.int64), is_active & (changes == 0), 0
        if (idle_count := idle_count + 1) == len(graph.codes):
            break
    return graph.split_by_category(directions)[: len(problem.categories)] if directions.any() else None


def _order_levels(problem: AbsorbedProblem, is_active: Array, category: int) -> Array:
    """A row with a minimum ties its first level to its level of `category`, and any other row orders them.

    The separated rows are those between the strongly connected components of that graph (Eriksson, Fienberg, Rinaldo
    and Sullivant 2006). The levels that ties connect are contracted first, which often leaves few arcs.
    """
    graph, signs = problem.graph, problem.recession_signs
    has_upper_limit, has_lower_limit = np.zeros((2, graph.codes.shape[1]), bool)
    has_upper_limit[graph.row_cells.compress(is_active & (signs <= 0))] = True
    has_lower_limit[graph.row_cells.compress(is_active & (signs >= 0))] = True
    groups = label_components(graph, has_upper_limit & has_lower_limit, category)
    first, second = groups.take(graph.first_codes), groups[graph.first_count :].take(graph.get_codes(category))
    cells = np.flatnonzero((has_upper_limit ^ has_lower_limit) & (first != second))
    tails, heads = np.where(has_upper_limit[cells], [first[cells], second[cells]], [second[cells], first[cells]])
    arcs = sparse.coo_array((np.ones(len(tails)), (tails, heads)), shape=(groups.max() + 1,) * 2).tocsr()
    # SciPy numbers the strong components in reverse topological order. The certificate checks the result.
    labels = csgraph.connected_components(arcs, connection="strong")[1]
    directions, is_separated = np.zeros(graph.level_count, np.int64), labels[tails] != labels[heads]
    if not is_separated.any():
        return directions

    # In each connected component, the effects of the largest strong component stay finite.
    components = csgraph.connected_components(arcs, directed=False)[1][groups]
    ranks = np.searchsorted(np.unique(labels[[tails[is_separated], heads[is_separated]]]), labels)[groups]
    priorities = np.bincount(labels[groups])[labels[groups]]
    if len(problem.categories) == 1:
        priorities[-1] = len(groups)  # the constant that stands for a second category
    by_priority = np.argsort(-priorities, kind="stable")
    references = by_priority[np.unique(components[by_priority], return_index=True)[1]]
    first_part, second_part = np.split(ranks[references][components] - ranks, [graph.first_count])
    tables = graph.split_by_category(directions)
    tables[0][:], tables[category][:] = first_part, -second_part
    return directions


def label_components(graph: LevelGraph, is_edge: Array, category: int = 1) -> Array:
    """Return the index of the connected component of each level of the first category, and then of `category`."""
    edges, edge_count, components = graph.find_forest(1.0 * is_edge, category)
    representatives = np.append(len(components) + np.arange(graph.first_count), components)
    representatives[edges[0, :edge_count]] = components[edges[1, :edge_count]]
    return np.asarray(np.cumsum(np.bincount(representatives) > 0)[representatives] - 1)

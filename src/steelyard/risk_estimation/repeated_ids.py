"""Treat the rows that share an `id`, as in repeated cross-validation, as one cluster."""

from dataclasses import replace

import numpy as np

from steelyard.data.table import Array, Block
from steelyard.errors import InputError
from steelyard.execution.hashing import mix_bits
from steelyard.i18n import _
from steelyard.inference.dependence import Dependence, KeyFunction, LabelKey
from steelyard.objective.bound_objective import BoundObjective


def cluster_repeated_ids(dependence: Dependence, id_column: str, bound_objective: BoundObjective) -> Dependence:
    """Return `dependence`, clustered by `id_column` if any id is repeated and no cluster column is given."""
    id_key, cluster_key = LabelKey(id_column), dependence.cluster
    dataset = bound_objective.open_dataset(id_key.request | dependence.request).without_digest()

    def count_distinct_keys(get_keys: KeyFunction) -> int:
        keys = np.sort(np.concatenate([np.empty(0, np.uint64), *dataset.map_blocks(get_keys)]))
        return int(np.count_nonzero(keys[1:] != keys[:-1])) + (len(keys) > 0)

    id_count = count_distinct_keys(id_key)
    if id_count == dataset.counts.positive_count:
        return dependence
    if cluster_key is None:
        return replace(dependence, cluster=id_key)

    def hash_id_and_cluster(block: Block) -> Array:
        return np.asarray(mix_bits(id_key(block)) + cluster_key(block))

    if count_distinct_keys(hash_id_and_cluster) > id_count:
        raise InputError(
            _(
                "Rows that share a value of {id} lie in different clusters of {cluster}, so those clusters are not "
                "independent. Omit cluster= to cluster by id, or omit id= if these rows are different records.",
                id=id_column,
                cluster=cluster_key.column,
            )
        )
    return dependence

"""Closures can be sent to workers whatever their module imports lazily."""

import pickle

from steelyard.execution.digest_kernels import finalize_hashes
from steelyard.execution.pickling import pickle_task

MODULE_SOURCE = """
lazy import json
lazy from fractions import Fraction
lazy from module_that_is_not_installed import Table

def create_task(denominator):
    def task(numerator: Table) -> Table:
        return json.dumps(str(Fraction(numerator, denominator)))
    return task
"""


def test_closure_with_unresolved_lazy_imports_round_trips():
    namespace = {"__name__": "steelyard.example"}
    exec(MODULE_SOURCE, namespace)
    task = pickle.loads(pickle_task(namespace["create_task"](4)))
    assert task(2) == '"1/2"'


def test_module_level_kernel_is_pickled_by_reference():
    pickled = pickle_task(finalize_hashes)
    assert len(pickled) < 200
    assert pickle.loads(pickled) is finalize_hashes

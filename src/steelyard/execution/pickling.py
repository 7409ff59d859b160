"""Serialise a task, which may be a closure, for another process."""

import io
import operator
import pkgutil
import sys
from types import FunctionType, LazyImportType
from typing import Any

import cloudpickle


class _TaskPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Extends cloudpickle to the lazy imports (PEP 810) and deferred annotations (PEP 649) of closures."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, LazyImportType):
            return operator.getitem, ((value.resolve(),), 0)
        if _is_module_level_kernel(value):
            # Numba would pickle the code, and the worker would compile it again instead of loading its cache.
            return pkgutil.resolve_name, (f"{value.__module__}:{value.__name__}",)
        if isinstance(value, FunctionType) and _is_own_closure(value):
            # cloudpickle evaluates annotations, which would import modules that the task does not use.
            value.__annotations__ = {}
        return super().reducer_override(value)


def _is_module_level_kernel(value: Any) -> bool:
    if type(value).__name__ != "CPUDispatcher" or not value.__module__.startswith("steelyard."):
        return False
    return getattr(sys.modules.get(value.__module__), value.__name__, None) is value


def _is_own_closure(function: FunctionType) -> bool:
    return "<locals>" in function.__qualname__ and str(function.__module__).startswith("steelyard.")


def pickle_task(task: object) -> bytes:
    """Return bytes that `pickle.loads` restores."""
    buffer = io.BytesIO()
    _TaskPickler(buffer).dump(task)
    return buffer.getvalue()

"""The registry of result kinds, and late binding of the operations that higher layers implement.

A result class registers by setting `kind`. Its `_operations` table maps an operation name to a function reference
(`"steelyard.package.module:function"`), which is imported on the first call. So this package imports no higher layer,
and a call loads only the modules that it needs.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any
lazy import pkgutil
lazy from pathlib import Path

_RESULT_CLASSES: dict[str, Any] = {}


def register_result_class(kind: str, result_class: type) -> None:
    _RESULT_CLASSES.setdefault(kind, result_class)


def find_result_class(kind: str) -> Any:
    """Return the class registered for `kind`, or None. The module named after the kind is imported first."""
    modules = [module.name for module in pkgutil.iter_modules([Path(__file__).parent], f"{__package__}.")]
    for module in sorted(modules, key=lambda module: module != f"{__package__}.{kind}"):
        if kind in _RESULT_CLASSES:
            break
        import_module(module)
    return _RESULT_CLASSES.get(kind)


@cache
def resolve_operation(reference: str) -> Callable[..., Any]:
    function: Callable[..., Any] = pkgutil.resolve_name(reference)
    return function

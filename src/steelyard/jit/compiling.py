"""Make the Python formulas of a loss callable from kernels."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from numba.extending import register_jitable

from steelyard.jit.decorators import COMMON_OPTIONS
from steelyard.jit.vector_math import OVERLOADS


@cache
def register_formula(function: Callable[..., Any]) -> tuple[Any, ...]:
    """Register `function` and the functions that it calls with Numba, and return a cache key of their bytecode.

    The kernel must capture the key: Numba's cache is invalidated by a kernel's closure variables, but not by changes
    to the source file of a function that it calls.
    """
    if function in OVERLOADS:
        return ()
    register_jitable(forceinline=True, **COMMON_OPTIONS)(function)
    code = function.__code__
    callees = filter(inspect.isfunction, map(function.__globals__.get, code.co_names))
    return code.co_code, code.co_names, code.co_consts, *map(register_formula, callees)

"""The Numba compilation options that all kernels share."""

from collections.abc import Callable
from typing import Any, cast

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

from steelyard.forking import hold_during_fork
from steelyard.jit.cache import enable_optional_cache

hold_during_fork(global_compiler_lock)

# Nothing is called through a C function pointer, and those wrappers take a tenth of the compilation time.
COMMON_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL, and its machine code is cached on disk if possible."""
    dispatcher = numba.njit(nogil=True, **COMMON_OPTIONS)(function)
    if not numba.config.DISABLE_JIT:
        enable_optional_cache(dispatcher)
    return cast(Function, dispatcher)


def jitable[Function: Callable[..., Any]](function: Function) -> Function:
    """Make a function callable from kernels. It has no Python wrapper, so it compiles faster than a kernel."""
    return cast(Function, register_jitable(**COMMON_OPTIONS, fastmath=False)(function))


def jitable_fastmath[Function: Callable[..., Any]](function: Function) -> Function:
    """As `jitable`, but allow reassociation and fused multiply-add, so that reductions can be vectorised."""
    return cast(Function, register_jitable(**COMMON_OPTIONS, fastmath={"reassoc", "contract"})(function))


@jitable_fastmath
def add_reassociated(total: float, term: float) -> float:
    """Add to an accumulator with reassociation allowed, in a loop whose other arithmetic must stay strict."""
    return total + term

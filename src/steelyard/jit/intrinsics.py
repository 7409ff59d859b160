"""LLVM operations that Numba does not expose. LLVM lowers each one for the host processor."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

CACHE_LINE_BYTES = 64
FLOAT_BYTES = 8


def _build_pointer_cast(value_type: Any) -> Any:
    """Return an intrinsic that casts an integer address to a pointer to `value_type`."""

    def define_cast(_typing_context: Any, address: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return numba.types.CPointer(value_type)(address), generate_code

    return intrinsic(define_cast)


def _define_prefetch(_typing_context: Any, address: Any) -> Any:
    """Start loading a cache line without waiting for it. An invalid address does not fault."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer_type, flag_type = ir.IntType(8).as_pointer(), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer_type, flag_type, flag_type, flag_type])
        read_access, level_2_locality, data_cache = flag_type(0), flag_type(2), flag_type(1)
        builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0"),
            [builder.inttoptr(arguments[0], pointer_type), read_access, level_2_locality, data_cache],
        )

    return numba.void(address), generate_code


cast_to_pointer = _build_pointer_cast(numba.float64)
cast_to_int32_pointer, cast_to_uint64_pointer = _build_pointer_cast(numba.int32), _build_pointer_cast(numba.uint64)
prefetch = intrinsic(_define_prefetch)

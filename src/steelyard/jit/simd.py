"""Vectors of float64 or uint64, for use in kernels: as wide as the processor's registers, or of four lanes.

LLVM's loop vectoriser prefers 256 bits on processors that have 512, and skips any loop that contains a prefetch.
"""

import operator
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

_TRIPLE, _CPU_NAME, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
LANE_COUNT = 8 if "+avx512f" in _FEATURES else 4 if "+avx" in _FEATURES else 2
REGISTER_COUNT = 16 if _TRIPLE.startswith("x86") and LANE_COUNT < 8 else 32


class _VectorType(numba.types.Type):  # type: ignore[misc]
    def __init__(self, lane_count: int, dtype: Any) -> None:
        super().__init__(f"Vector{lane_count}({dtype})")
        self.dtype = dtype
        self.llvm_type = ir.VectorType(ir.DoubleType() if dtype == numba.float64 else ir.IntType(64), lane_count)


_VECTOR, _BITS = _VectorType(LANE_COUNT, numba.float64), _VectorType(LANE_COUNT, numba.uint64)
_FOUR_LANES = _VectorType(4, numba.float64)
register_model(_VectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, numba_type.llvm_type)
)


def _get_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, indices: Any, lane_count: int) -> Any:
    """Generate a pointer to the `lane_count` values that start at `array[indices]`."""
    structure = context.make_array(array_type)(context, builder, array)
    pointer = cgutils.get_item_pointer(context, builder, array_type, structure, indices)
    return builder.bitcast(pointer, _VectorType(lane_count, array_type.dtype).llvm_type.as_pointer())


def _select_lanes(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))


def _interleave_lanes(builder: Any, first: Any, second: Any) -> list[Any]:
    """Return the even lanes of two vectors, interleaved, and then the odd lanes."""
    lanes = [lane + lane % 2 * (LANE_COUNT - 1) for lane in range(LANE_COUNT)]
    return [_select_lanes(builder, first, second, [lane + parity for lane in lanes]) for parity in (0, 1)]


def _broadcast_value(builder: Any, value: Any, lane_count: int = LANE_COUNT) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, lane_count)(None), value, ir.IntType(32)(0))
    return _select_lanes(builder, vector, vector, [0] * lane_count)


def _define_load(_typing_context: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Load the vector that starts at `matrix[row, column]`. The matrix is C-contiguous."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load(
            _get_vector_pointer(context, builder, matrix, arguments[0], arguments[1:], LANE_COUNT), align=8
        )

    return _VectorType(LANE_COUNT, matrix.dtype)(matrix, numba.intp, numba.intp), generate_code


def _define_masked_load(_typing_context: Any, matrix: Any, row: Any, column: Any) -> Any:
    """As `load_vector`, but the lanes beyond the last column are zero, and their memory is not read."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer = _get_vector_pointer(context, builder, matrix, arguments[0], arguments[1:], LANE_COUNT)
        width = builder.extract_value(context.make_array(matrix)(context, builder, arguments[0]).shape, 1)
        remaining_count = _broadcast_value(builder, builder.sub(width, arguments[2]))
        mask = builder.icmp_signed("<", remaining_count.type(list(range(LANE_COUNT))), remaining_count)
        operands = [pointer, ir.IntType(32)(8), mask, _VECTOR.llvm_type(None)]
        function_type = ir.FunctionType(_VECTOR.llvm_type, [operand.type for operand in operands])
        name = f"llvm.masked.load.v{LANE_COUNT}f64.p0"
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)

    return _VECTOR(matrix, numba.intp, numba.intp), generate_code


def _define_transposed_load(_typing_context: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return the columns of the square that starts at `matrix[row, column]`. The matrix is C-contiguous.

    A shuffle across 128 bits is slow on some processors, so the loads put each pair of values in its final position.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def load_pairs(row_offsets: range, column_offset: int) -> Any:
            if (half := len(row_offsets) // 2) == 0:
                offsets = zip(arguments[1:], (row_offsets[0], column_offset), strict=True)
                indices = [builder.add(index, index.type(offset)) for index, offset in offsets]
                return builder.load(_get_vector_pointer(context, builder, matrix, arguments[0], indices, 2), align=8)
            halves = load_pairs(row_offsets[:half], column_offset), load_pairs(row_offsets[half:], column_offset)
            return _select_lanes(builder, *halves, range(4 * half))

        columns = []
        for column_offset in range(0, LANE_COUNT, 2):
            even, odd = (load_pairs(range(parity, LANE_COUNT, 2), column_offset) for parity in (0, 1))
            columns += _interleave_lanes(builder, even, odd)
        return context.make_tuple(builder, signature.return_type, columns)

    return numba.types.UniTuple(_VECTOR, LANE_COUNT)(matrix, numba.intp, numba.intp), generate_code


def _define_store(_typing_context: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer = _get_vector_pointer(context, builder, matrix, arguments[0], arguments[1:3], LANE_COUNT)
        builder.store(arguments[3], pointer, align=8)

    return numba.void(matrix, numba.intp, numba.intp, vector), generate_code


def _define_broadcast(_typing_context: Any, value: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _broadcast_value(builder, arguments[0])

    return _VECTOR(numba.float64), generate_code


def _define_view_bits(_typing_context: Any, vector: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], _BITS.llvm_type)

    return _BITS(_VECTOR), generate_code


def _define_add_sums(_typing_context: Any, matrix: Any, row: Any, column: Any, vectors: Any) -> Any:
    """Add the horizontal sums of four vectors to `matrix[row, column : column + 4]`. They share their shuffles."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        def sum_pair(first: Any, second: Any) -> Any:
            """Only whole halves move across the vector, since any other such shuffle is slow."""
            sums = builder.fadd(*_interleave_lanes(builder, first, second))
            while (half := sums.type.count // 2) > 1:
                sums = builder.fadd(*(_select_lanes(builder, sums, sums, range(i, i + half)) for i in (0, half)))
            return sums

        a, b, c, d = cgutils.unpack_tuple(builder, arguments[3])
        sums = _select_lanes(builder, sum_pair(a, b), sum_pair(c, d), range(4))
        pointer = _get_vector_pointer(context, builder, matrix, arguments[0], arguments[1:3], 4)
        builder.store(builder.fadd(builder.load(pointer, align=8), sums), pointer, align=8)

    return numba.void(matrix, numba.intp, numba.intp, vectors), generate_code


def _get_row_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.gep(builder.bitcast(data, _FOUR_LANES.llvm_type.as_pointer()), [arguments[1]])


def _define_row_load(_typing_context: Any, table: Any, row: Any) -> Any:
    """Return a row of `table`, which is C-contiguous and is read as if it had four columns."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_row_pointer(context, builder, signature, arguments), align=8)

    return _FOUR_LANES(table, numba.intp), generate_code


def _define_row_store(_typing_context: Any, table: Any, row: Any, lanes: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _get_row_pointer(context, builder, signature, arguments), align=8)

    return numba.void(table, numba.intp, _FOUR_LANES), generate_code


def _define_pack(_typing_context: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector = _FOUR_LANES.llvm_type(None)
        for lane, value in enumerate(arguments):
            vector = builder.insert_element(vector, value, ir.IntType(32)(lane))
        return vector

    return _FOUR_LANES(*[numba.float64] * 4), generate_code


def _overload_operator(python_operator: Any, float_instruction: str | None, integer_instruction: str) -> None:
    """One operand may also be a scalar of the vector's element type, which is then broadcast."""

    def find_result_type(left: Any, right: Any) -> Any:
        vector = left if isinstance(left, _VectorType) else right
        is_valid = isinstance(vector, _VectorType) and {left, right} <= {vector, vector.dtype}
        return vector if is_valid and (float_instruction or vector == _BITS) else None

    def define_operation(_typing_context: Any, left: Any, right: Any) -> Any:
        def generate_code(_context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            operands = [
                value if value_type == vector else _broadcast_value(builder, value, vector.llvm_type.count)
                for value_type, value in zip(signature.args, arguments, strict=True)
            ]
            if vector == _BITS:
                return getattr(builder, integer_instruction)(*operands)
            return getattr(builder, float_instruction or "")(*operands, flags=["contract"])

        vector = find_result_type(left, right)
        return vector and (vector(left, right), generate_code)

    operation = intrinsic(define_operation)
    overload(python_operator)(
        lambda left, right: (lambda left, right: operation(left, right)) if find_result_type(left, right) else None
    )


_overload_operator(operator.add, "fadd", "add")
_overload_operator(operator.sub, "fsub", "sub")
_overload_operator(operator.mul, "fmul", "mul")
_overload_operator(operator.xor, None, "xor")
_overload_operator(operator.lshift, None, "shl")
_overload_operator(operator.rshift, None, "lshr")
load_vector = intrinsic(_define_load)
load_masked_vector = intrinsic(_define_masked_load)
load_transposed = intrinsic(_define_transposed_load)
store_vector = intrinsic(_define_store)
broadcast = intrinsic(_define_broadcast)
view_bits = intrinsic(_define_view_bits)
add_horizontal_sums = intrinsic(_define_add_sums)
load_lanes = intrinsic(_define_row_load)
store_lanes = intrinsic(_define_row_store)
pack_lanes = intrinsic(_define_pack)

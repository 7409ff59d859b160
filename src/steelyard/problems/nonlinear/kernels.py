"""Weighted inner products of a tape's outputs on long blocks.

One compiled interpreter serves every equation. It runs arithmetic, exp, log and powers with a parameter as the
exponent on a tile of rows that stays in the cache. Other functions are left to NumPy.
"""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from steelyard.data.table import Array
from steelyard.expressions.common_subexpressions import DECREMENT_POWER, Instruction, Tape
from steelyard.expressions.evaluate import CHAIN
from steelyard.jit import elementary
from steelyard.jit.arrays import allocate_aligned
from steelyard.jit.decorators import jitable, jitable_fastmath, kernel
from steelyard.jit.intrinsics import FLOAT_BYTES, cast_to_pointer
from steelyard.jit.vector_math import MIN_NORMAL, compute_normal_log

_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _CHAIN, _NEGATE, _EXP, _LOG, _POWER, _DECREMENT_POWER = range(10)
_OPCODES = {
    op: opcode for opcode, op in enumerate(("+", "-", "*", "/", CHAIN, "neg", "exp", "log", "**", DECREMENT_POWER))
}
_PLAIN_OPCODES = {_CHAIN: _MULTIPLY, _DECREMENT_POWER: _DIVIDE}
_UFUNCS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "neg": np.negative, "**": np.power}
_TILE_ROWS = 544  # not 512: registers a power of two apart would compete for the same cache sets
_thread_state = threading.local()


@jitable_fastmath
def _compute_dot(left: Any, right: Any, weights: Any, is_weighted: bool, row_count: int) -> float:
    total = 0.0
    if is_weighted:
        for row in range(row_count):
            total += left[row] * right[row] * weights[row]
    else:
        for row in range(row_count):
            total += left[row] * right[row]
    return total


@jitable
def _replace_invalid_powers(base: Any, exponent: Any, out: Any, row_count: int) -> None:
    """Recompute each NaN in `out`, which arises where the base is zero, negative or infinite."""
    nan_count = 0
    for row in range(row_count):
        nan_count += np.isnan(out[row])
    for row in range(row_count if nan_count else 0):
        if np.isnan(out[row]):
            out[row] = np.power(base[row], exponent[row])


@jitable
def _compute_logarithms(values: Any, out: Any, row_count: int) -> None:
    """Special values are rare, and testing for them inside the vectorised logarithm would add half to its time."""
    special_count = 0
    for row in range(row_count):
        out[row] = compute_normal_log(values[row], 0.0)
    for row in range(row_count):
        special_count += not (values[row] >= MIN_NORMAL) & (values[row] < np.inf)
    for row in range(row_count if special_count else 0):
        if not MIN_NORMAL <= values[row] < np.inf:
            out[row] = np.log(values[row])


@jitable
def _execute_instruction(opcode: int, left: Any, right: Any, last: Any, out: Any, row_count: int) -> None:
    """The operands are pointers. For a power, `last` holds the logarithm of the base."""
    if opcode == _ADD:
        for row in range(row_count):
            out[row] = left[row] + right[row]
    elif opcode == _SUBTRACT:
        for row in range(row_count):
            out[row] = left[row] - right[row]
    elif opcode == _MULTIPLY:
        for row in range(row_count):
            out[row] = left[row] * right[row]
    elif opcode == _CHAIN:
        for row in range(row_count):
            out[row] = 0.0 if (left[row] == 0) | (right[row] == 0) else left[row] * right[row]
    elif opcode == _NEGATE:
        for row in range(row_count):
            out[row] = -left[row]
    elif opcode == _EXP:
        for row in range(row_count):
            out[row] = elementary.exp(left[row])
    elif opcode == _LOG:
        _compute_logarithms(left, out, row_count)
    elif opcode == _POWER:
        for row in range(row_count):
            out[row] = elementary.exp(right[row] * last[row])
        _replace_invalid_powers(left, right, out, row_count)
    else:
        for row in range(row_count):
            out[row] = left[row] / right[row]
        if opcode == _DECREMENT_POWER:
            _replace_invalid_powers(right, last, out, row_count)


@kernel
def _run_program(
    sums: Array, addresses: Array, column_slots: Array, program: Array, pairs: Array, total_row_count: int
) -> None:
    """`addresses` has an entry for each slot, and last that of the weights, or 0. Those of columns advance by tile."""
    is_weighted = addresses[-1] != 0
    for start in range(0, total_row_count, _TILE_ROWS):
        row_count, weights = (
            min(_TILE_ROWS, total_row_count - start),
            cast_to_pointer(addresses[-1] + FLOAT_BYTES * start),
        )
        for index in range(len(program)):
            left, right = cast_to_pointer(addresses[program[index, 1]]), cast_to_pointer(addresses[program[index, 2]])
            last, out = cast_to_pointer(addresses[program[index, 3]]), cast_to_pointer(addresses[program[index, 4]])
            _execute_instruction(program[index, 0], left, right, last, out, row_count)
        for index in range(len(pairs)):
            left, right = cast_to_pointer(addresses[pairs[index, 0]]), cast_to_pointer(addresses[pairs[index, 1]])
            sums[index] += _compute_dot(left, right, weights, is_weighted, row_count)
        for slot in column_slots:
            addresses[slot] += FLOAT_BYTES * _TILE_ROWS


class InnerProductProgram:
    """Computes Σ weight·a·b for pairs of a tape's outputs. Its leaves are parameters, and then columns."""

    def __init__(self, tape: Tape, parameter_count: int, column_count: int, pairs: Sequence[tuple[int, int]]) -> None:
        self._tape, leaf_count = tape, parameter_count + column_count
        values = tape.initialize_slots([0.0] * parameter_count + [None] * column_count)
        self._scalar_slots = [slot for slot, value in enumerate(values) if value is not None]
        self._scalar_instructions: list[Instruction] = []
        self._numpy_instructions: list[Instruction] = []
        instructions = [_replace_square(instruction, values) for instruction in tape.instructions]
        numpy_slots, interpreted = _find_numpy_slots(instructions, parameter_count), []
        for instruction in instructions:
            if set(instruction.operand_slots).issubset(self._scalar_slots):
                self._scalar_slots.append(instruction.result_slot)
                self._scalar_instructions.append(instruction)
            elif instruction.result_slot in numpy_slots:
                self._numpy_instructions.append(instruction)
            else:
                interpreted.append(instruction)
        numpy_results = [instruction.result_slot for instruction in self._numpy_instructions]
        self._column_slots = np.array([*range(parameter_count, leaf_count), *numpy_results], dtype=np.intp)
        interpreted, output_slots, signs = _remove_output_negations(interpreted, tape.output_slots)
        slot_pairs = np.array(output_slots, dtype=np.intp)[np.array(pairs)]
        self._pairs, self._pair_indices = np.unique(slot_pairs, axis=0, return_inverse=True)
        self._signs = signs[np.array(pairs)].prod(axis=1)
        self._program = _encode_instructions(interpreted, len(values))
        # Each replaced opcode differs only where the plain one gives NaN, which then reaches a sum.
        self._plain_program: Array | None = self._program.copy()
        self._plain_program[:, 0] = [_PLAIN_OPCODES.get(opcode, opcode) for opcode in self._program[:, 0].tolist()]
        self._registers = _allocate_registers(self._program, self._scalar_slots, output_slots, 2 * len(values))

    def compute_products(self, point: Array, columns: Sequence[Array], weights: Array | None) -> Array:
        row_count = len(columns[0])
        values = self._tape.initialize_slots([*point, *(np.ascontiguousarray(column, float) for column in columns)])
        for _op, function, operand_slots, result_slot, _dead_slots in self._scalar_instructions:
            values[result_slot] = np.float64(function(*(values[slot] for slot in operand_slots)))
        buffers = _get_scratch_buffer(len(self._numpy_instructions), row_count)
        for (op, function, operand_slots, result_slot, _dead_slots), out in zip(
            self._numpy_instructions, buffers, strict=True
        ):
            operands, function, values[result_slot] = (
                [values[slot] for slot in operand_slots],
                _UFUNCS.get(op, function),
                out,
            )
            if isinstance(function, np.ufunc) or op == DECREMENT_POWER:
                function(*operands, out=out)
            else:
                out[:] = function(*operands)

        registers = allocate_aligned((self._registers.max() + 1) * _TILE_ROWS).reshape(-1, _TILE_ROWS)
        registers[: len(self._scalar_slots)] = np.array([values[slot] for slot in self._scalar_slots])[:, None]
        addresses = registers.ctypes.data + registers.strides[0] * self._registers
        addresses[self._column_slots] = [values[slot].ctypes.data for slot in self._column_slots]
        weights = None if weights is None else np.ascontiguousarray(weights, float)
        addresses[-1] = 0 if weights is None else weights.ctypes.data

        def run_program(program: Array) -> Array:
            sums = np.zeros(len(self._pairs))
            _run_program(sums, addresses.copy(), self._column_slots, program, self._pairs, row_count)
            return np.asarray(sums[self._pair_indices] * self._signs)

        if (program := self._plain_program) is not None and not np.isnan(sums := run_program(program)).any():
            return sums
        if not np.isnan(sums := run_program(self._program)).any():  # Otherwise the cause is a trial point.
            self._plain_program = None  # Rows such as blanks are usually in every block.
        return sums


def _replace_square(instruction: Instruction, values: list[Any]) -> Instruction:
    """Replace a power whose exponent is the literal 2 by a product, which has an opcode."""
    if instruction.op != "**" or values[instruction.operand_slots[1]] != 2:
        return instruction
    return instruction._replace(op="*", function=np.multiply, operand_slots=instruction.operand_slots[:1] * 2)


def _remove_output_negations(
    instructions: list[Instruction], output_slots: list[int]
) -> tuple[list[Instruction], list[int], Array]:
    """Return the instructions that remain, and the slot and sign of each output. A sum takes its sign at no cost."""
    read_slots = {slot for instruction in instructions for slot in instruction.operand_slots}
    operands = {
        one.result_slot: one.operand_slots[0]
        for one in instructions
        if one.op == "neg" and one.result_slot not in read_slots
    }
    signs = np.array([-1.0 if slot in operands else 1.0 for slot in output_slots])
    remaining = [instruction for instruction in instructions if instruction.result_slot not in operands]
    return remaining, [operands.get(slot, slot) for slot in output_slots], signs


def _find_numpy_slots(instructions: list[Instruction], parameter_count: int) -> set[int]:
    """Return the slots of the functions that have no opcode, and of everything that they depend on."""
    slots: set[int] = set()
    for instruction in reversed(instructions):
        # exp(p·log x) has the error of a relative change of 3 ulps in p, which `CURVE_ROUNDING` allows for a parameter.
        is_other_power = instruction.op == "**" and instruction.operand_slots[1] >= parameter_count
        if instruction.op not in _OPCODES or is_other_power or instruction.result_slot in slots:
            slots.update((instruction.result_slot, *instruction.operand_slots))
    return slots


def _encode_instructions(instructions: list[Instruction], slot_count: int) -> Array:
    """Return rows of an opcode, three operand slots and a result slot.

    A power shares the logarithm of its base with its derivatives. If none needs it, it gets slot `slot_count` + base.
    """
    log_slots = {one.operand_slots[0]: one.result_slot for one in instructions if one.op == "log"}
    rows: dict[int, tuple[int, ...]] = {}  # by result slot
    for op, _function, operand_slots, result_slot, _dead_slots in instructions:
        if op == "**":
            base = operand_slots[0]
            log_slot = log_slots.get(base, slot_count + base)
            rows[log_slot], operand_slots = (_LOG, base, base, base, log_slot), (*operand_slots, log_slot)
        rows[result_slot] = _OPCODES[op], *(operand_slots * 3)[:3], result_slot
    return np.array([*rows.values()], dtype=np.intp).reshape(-1, 5)


def _allocate_registers(program: Array, scalar_slots: list[int], output_slots: list[int], slot_count: int) -> Array:
    """Return the register of each slot, and one more entry. Scalars come first, and results reuse dead registers."""
    registers, register_count = np.zeros(slot_count + 1, dtype=np.intp), len(scalar_slots)
    registers[scalar_slots] = range(register_count)
    rows = program.tolist()
    free_registers: list[int] = []
    last_readers = {slot: index for index, row in enumerate(rows) for slot in row[1:4]}
    temporary_slots = {row[4] for row in rows}.difference(output_slots)
    for index, (_opcode, *operand_slots, result_slot) in enumerate(rows):
        if not free_registers:
            free_registers.append(register_count)
            register_count += 1
        registers[result_slot] = free_registers.pop()
        dead_slots = (slot for slot in temporary_slots.intersection(operand_slots) if last_readers[slot] == index)
        free_registers += [registers[slot] for slot in dead_slots]
    return registers


def _get_scratch_buffer(column_count: int, row_count: int) -> Array:
    """Each thread reuses one buffer, since fresh memory for every block would cost more than the arithmetic."""
    size = column_count * row_count
    if len(getattr(_thread_state, "buffer", ())) <= size:
        _thread_state.buffer = allocate_aligned(size + 1)
    return np.asarray(_thread_state.buffer[:size].reshape(column_count, row_count))

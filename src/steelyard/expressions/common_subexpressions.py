"""Common subexpression elimination: several trees as one straight-line program."""

import operator
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from steelyard.expressions.ast import Call, Node, NumberLiteral
from steelyard.expressions.evaluate import FLOAT, PREDICATES, Function

DECREMENT_POWER = "decrement_power"


def _decrement_power(power: Any, base: Any, exponent: Any, out: Any = None) -> Any:
    """Return base**exponent by one division, given `power` = base**(exponent + 1)."""
    value = np.divide(power, base, out=out)
    if np.isnan(np.min(value, initial=0)):  # where the base is zero or infinite
        value = np.asarray(value)
        np.power(base, exponent, out=value, where=np.isnan(value))
    return value


def _evaluate_test(op: str, *args: Any) -> Any:
    return PREDICATES[op](*args) * 1.0


_FUNCTIONS: Mapping[str, Function] = {
    **FLOAT.functions,
    "+": operator.add,
    "-": operator.sub,
    DECREMENT_POWER: _decrement_power,
}


class Instruction(NamedTuple):
    op: str
    function: Function
    operand_slots: tuple[int, ...]
    result_slot: int
    dead_slots: list[int]  # those that no later instruction reads


class Tape:
    """Called with a value for each of `leaves`, it returns the value of each of `trees`. Arrays broadcast."""

    def __init__(self, trees: Sequence[Node], leaves: Sequence[Node]) -> None:
        self.instructions: list[Instruction] = []
        self._initial_values: list[Any] = [None] * len(leaves)
        self._slots: dict[Any, int] = {leaf: slot for slot, leaf in enumerate(leaves)}
        self._power_slots: dict[tuple[int, int], int] = {}
        slots_by_id: dict[int, int] = {}  # hashing a tree with shared subtrees would take exponential time
        self.output_slots = [self._compile(tree, slots_by_id) for tree in trees]
        # Freeing a value after its last use lets the next one reuse memory that is still in the cache.
        last_readers = {slot: instruction for instruction in self.instructions for slot in instruction.operand_slots}
        for slot in last_readers.keys() - set(self.output_slots):
            last_readers[slot].dead_slots.append(slot)

    def _compile(self, node: Node, slots_by_id: dict[int, int]) -> int:
        """Emit the instructions for `node`, and return the slot of its value."""
        if not isinstance(node, Call):
            if isinstance(node, NumberLiteral) and node not in self._slots:
                self._slots[node] = len(self._initial_values)
                self._initial_values.append(FLOAT.number(node.value))
            return self._slots[node]
        if id(node) not in slots_by_id:
            if node.op == "+":
                slot = self._compile_sum(node, slots_by_id)
            elif node.op == "**":
                slot = self._compile_power(node, slots_by_id)
            else:
                slot = self._emit(node.op, tuple(self._compile(arg, slots_by_id) for arg in node.args))
            slots_by_id[id(node)] = slot
        return slots_by_id[id(node)]

    def _compile_sum(self, node: Call, slots_by_id: dict[int, int]) -> int:
        slot = self._compile(node.args[0], slots_by_id)
        for term in node.args[1:]:
            if isinstance(term, Call) and term.op == "neg":
                slot = self._emit("-", (slot, self._compile(term.args[0], slots_by_id)))
            else:
                slot = self._emit("+", (slot, self._compile(term, slots_by_id)))
        return slot

    def _compile_power(self, node: Call, slots_by_id: dict[int, int]) -> int:
        """The derivatives of u**h need u**(h - 1), which is cheaper to get from u**h by division."""
        base, exponent = (self._compile(arg, slots_by_id) for arg in node.args)
        higher_power = None
        match node.args[1]:
            case Call("+", (higher_exponent, NumberLiteral(-1))):
                higher_power = self._power_slots.get((base, self._compile(higher_exponent, slots_by_id)))
        if higher_power is None:
            slot = self._emit("**", (base, exponent))
        else:
            slot = self._emit(DECREMENT_POWER, (higher_power, base, exponent))
        self._power_slots[base, exponent] = slot
        return slot

    def _emit(self, op: str, operand_slots: tuple[int, ...]) -> int:
        key = op, operand_slots
        if key not in self._slots:
            function = partial(_evaluate_test, op) if op in PREDICATES else _FUNCTIONS[op]
            self._slots[key] = len(self._initial_values)
            self.instructions.append(Instruction(op, function, operand_slots, self._slots[key], []))
            self._initial_values.append(None)
        return self._slots[key]

    def initialize_slots(self, leaves: Sequence[Any]) -> list[Any]:
        """Return the leaves and the constants, with None in the slot of each instruction's result."""
        return [*leaves, *self._initial_values[len(leaves) :]]

    def __call__(self, *leaves: Any) -> list[Any]:
        values = self.initialize_slots(leaves)
        for _op, function, operand_slots, result_slot, dead_slots in self.instructions:
            values[result_slot] = function(*[values[slot] for slot in operand_slots])
            for slot in dead_slots:
                values[slot] = None
        return [values[slot] for slot in self.output_slots]

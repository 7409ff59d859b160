"""Dimensional analysis: insert conversions, reject incompatible operands and infer the units of parameters."""

from collections.abc import Collection, Iterator, Mapping

from steelyard.errors import InputError
from steelyard.expressions.ast import (
    COMPARISONS,
    ZERO,
    Call,
    Column,
    Node,
    NumberLiteral,
    Parameter,
    is_constant,
    make_call,
    make_product,
    make_sum,
    walk_nodes,
)
from steelyard.expressions.evaluate import NO_ROWS, evaluate
from steelyard.expressions.printer import format_expression
from steelyard.expressions.units import (
    Unit,
    format_unit,
    get_conversion,
    get_difference_unit,
    get_unit_registry,
    have_same_dimension,
    parse_unit,
)
from steelyard.i18n import _

_UNIT_PRESERVING_OPERATORS = ("+", "neg", "abs", "min", "max", "where")
_MAX_EXPONENT = 100
_FREE = object()  # the unit of a node that can take any, because it contains a parameter whose unit is not yet inferred


def infer_unit(tree: Node, column_units: Mapping[str, str]) -> str | None:
    """Return the unit that the columns give an expression, or None if they give it none."""
    if not any(isinstance(node, Column) and node.name in column_units for node in walk_nodes(tree)):
        return None
    unit = _UnitChecker(column_units).infer_fixed(tree)
    if unit is None:
        return None
    return format_unit(unit) or None


def convert_to_unit(tree: Node, unit: str | None, column_units: Mapping[str, str]) -> tuple[Node, dict[str, Unit]]:
    """Return the tree converted to `unit` (for None, to its own unit), and the inferred units of its parameters."""
    if not column_units:
        return tree, {}
    checker = _UnitChecker(column_units)
    converted = checker.convert_to_own_unit(tree) if unit is None else checker.convert(tree, parse_unit(unit))
    return converted, checker.parameter_units


def find_unknown_unit_parameters(tree: Node, columns_with_units: Collection[str]) -> set[str]:
    """Return the parameters whose unit depends on a column with no declared unit.

    The unit inferred for such a parameter assumes that the column is a pure number.
    """
    names: set[str] = set()
    scopes: list[tuple[Node, ...]] = [(term,) for term in _split_sum(tree)]
    while scopes:
        leaves = [leaf for node in scopes.pop() for leaf in _walk_unit_leaves(node)]
        if any(isinstance(leaf, Column) and leaf.name not in columns_with_units for leaf in leaves):
            names.update(leaf.name for leaf in leaves if isinstance(leaf, Parameter))
        # The arguments of a function such as exp, or of a comparison, affect only one another.
        scopes += [leaf.args for leaf in leaves if isinstance(leaf, Call)]
    return names


def _split_sum(node: Node) -> list[Node]:
    if isinstance(node, Call) and node.op in ("+", "neg"):
        return [term for arg in node.args for term in _split_sum(arg)]
    return [node]


def _walk_unit_leaves(node: Node) -> Iterator[Node]:
    """Descend through the operators that propagate units, and yield the nodes at which that stops."""
    if isinstance(node, Call) and node.op in (*_UNIT_PRESERVING_OPERATORS, "*", "/", "**", "sqrt"):
        for arg in node.args:
            yield from _walk_unit_leaves(arg)
    else:
        yield node


class _UnitChecker:
    """Bidirectional checking: `infer` computes a unit bottom-up, and `convert` imposes one top-down."""

    def __init__(self, column_units: Mapping[str, str]) -> None:
        self._column_units = {name: parse_unit(text) for name, text in column_units.items()}
        self._dimensionless = get_unit_registry().dimensionless
        self.parameter_units: dict[str, Unit] = {}

    def infer(self, node: Node) -> Unit:
        """Return the node's unit, `_FREE`, or None if nothing in it has a unit."""
        match node:
            case Column(name):
                return self._column_units.get(name)
            case Parameter(name):
                return self.parameter_units.get(name, _FREE)
            case Call(op) if op in _UNIT_PRESERVING_OPERATORS:
                units = [unit for unit in map(self.infer, _get_value_operands(node)) if unit is not None]
                return next((unit for unit in units if unit is not _FREE), _FREE if units else None)
            case Call("*" | "/" as op, args):
                left, right = map(self.infer, args)
                if left is _FREE or right is _FREE:
                    return _FREE
                if left is None and right is None:
                    return None
                left, right = self._as_factor(left), self._as_factor(right)
                return left * right if op == "*" else left / right
            case Call(_, args) if _is_constant_power(node):
                base_unit = self.infer(args[0])
                if base_unit is None or base_unit is _FREE:
                    return base_unit
                return get_difference_unit(base_unit) ** _evaluate_exponent(node)
        return None

    def infer_fixed(self, node: Node) -> Unit:
        """Return the node's unit, or None if it takes whichever unit its context requires."""
        unit = self.infer(node)
        return None if unit is _FREE else unit

    def convert(self, node: Node, target: Unit) -> Node:
        """Return a tree that gives the node's value in `target`, and assign units to the free parameters in it."""
        if isinstance(node, Parameter):
            self.parameter_units.setdefault(node.name, target)
        if not isinstance(node, Call):
            return _apply_conversion(node, self.infer_fixed(node), target)
        if node.op in _UNIT_PRESERVING_OPERATORS:
            return self._convert_operands(node, target)
        if node.op in COMPARISONS:
            common_unit = self.infer_fixed(Call("+", node.args))
            return self._convert_operands(node, self._dimensionless if common_unit is None else common_unit)
        if node.op in ("*", "/"):
            return self._convert_product(node, target)
        if _is_constant_power(node):
            return self._convert_power(node, target)
        return Call(node.op, tuple(map(self.convert_to_own_unit, node.args)))

    def convert_to_own_unit(self, node: Node) -> Node:
        unit = self.infer_fixed(node)
        return self.convert(node, self._dimensionless if unit is None else unit)

    def _as_factor(self, unit: Unit) -> Unit:
        return self._dimensionless if unit is None else get_difference_unit(unit)

    def _convert_operands(self, node: Call, target: Unit) -> Node:
        """Convert operands that must have the same unit."""
        operands = _get_value_operands(node)
        constant = next((operand for operand in operands if is_constant(operand) and operand != ZERO), None)
        other_unit = self._find_different_scale(node, target)
        if constant is not None and other_unit is not None:
            raise InputError(
                _(
                    "In {text}, the number {number} could be in {one} or in {other}. Give both columns the same "
                    "unit, or move the number into a column of its own.",
                    text=format_expression(node),
                    number=format_expression(constant),
                    one=format_unit(other_unit),
                    other=format_unit(target),
                )
            )
        conditions = [self.convert_to_own_unit(node.args[0])] if node.op == "where" else []
        return make_call(node.op, *conditions, *(self.convert(operand, target) for operand in operands))

    def _find_different_scale(self, node: Call, target: Unit) -> Unit:
        """Return an operand's unit in which a constant would mean something else than in `target`, or None."""
        for unit in map(self.infer_fixed, _get_value_operands(node)):
            if unit is not None and have_same_dimension(unit, target):
                factor, offset = get_conversion(unit, target)
                # An increment of 1 is the same in K and in °C, but a limit of 1 is not.
                if factor != 1 or (offset != 0 and node.op != "+"):
                    return unit
        return None

    def _convert_power(self, node: Call, target: Unit) -> Node:
        base = node.args[0]
        unit, base_unit = self.infer_fixed(node), self.infer_fixed(base)
        if base_unit is None:
            base_unit = get_difference_unit(target) ** (1 / (_evaluate_exponent(node) or 1))
        return _apply_conversion(make_call(node.op, self.convert(base, base_unit), *node.args[1:]), unit, target)

    def _convert_product(self, node: Call, target: Unit) -> Node:
        if any(self.infer(arg) is _FREE for arg in node.args):
            return self._solve_free_factor(node, get_difference_unit(target))
        if self._needs_offset(node, target):  # convert each temperature before it is scaled
            factors = (
                self.convert_to_own_unit(arg) if self.infer(arg) is None else self.convert(arg, target)
                for arg in node.args
            )
            return make_call(node.op, *factors)
        unit = self.infer_fixed(node)
        converted = make_call(node.op, *map(self.convert_to_own_unit, node.args))
        if unit is not None and not have_same_dimension(unit, target) and _has_constant_factor(node):
            return converted  # the constant supplies the missing unit
        return _apply_conversion(converted, unit, get_difference_unit(target))

    def _solve_free_factor(self, node: Call, target: Unit) -> Node:
        """Give the first free operand of a product or quotient the unit that makes the result's unit `target`."""
        left, right = node.args
        if self.infer(left) is _FREE:
            converted_right = self.convert_to_own_unit(right)
            right_unit = self._as_factor(self.infer_fixed(right))
            left_unit = target / right_unit if node.op == "*" else target * right_unit
            return make_call(node.op, self.convert(left, left_unit), converted_right)
        converted_left = self.convert_to_own_unit(left)
        left_unit = self._as_factor(self.infer_fixed(left))
        right_unit = target / left_unit if node.op == "*" else left_unit / target
        return make_call(node.op, converted_left, self.convert(right, right_unit))

    def _needs_offset(self, node: Node, target: Unit) -> bool:
        """Return whether the node is a linear combination with a temperature whose zero differs from `target`'s."""
        match node:
            case Column(name) if name in self._column_units:
                unit = self._column_units[name]
                return have_same_dimension(unit, target) and get_conversion(unit, target)[1] != 0
            case Call(op) if op in _UNIT_PRESERVING_OPERATORS:
                return any(self._needs_offset(operand, target) for operand in _get_value_operands(node))
            case Call("*" | "/", (left, right)) if self.infer(right) is None:
                return self._needs_offset(left, target)
            case Call("*", (left, right)) if self.infer(left) is None:
                return self._needs_offset(right, target)
        return False


def _apply_conversion(node: Node, source: Unit, target: Unit) -> Node:
    if source is None:
        return node
    if not have_same_dimension(source, target):
        raise InputError(
            _(
                "{text} is in {own}, where {wanted} is needed: unlike things cannot be added or compared. "
                "Check the units.",
                text=format_expression(node),
                own=format_unit(source) or "1",
                wanted=format_unit(target) or "1",
            )
        )
    factor, offset = get_conversion(source, target)
    return make_sum([make_product(NumberLiteral(factor), node), NumberLiteral(offset)])


def _get_value_operands(node: Call) -> tuple[Node, ...]:
    """Return the arguments, except the condition of `where`."""
    return node.args[1:] if node.op == "where" else node.args


def _is_constant_power(node: Call) -> bool:
    return node.op == "sqrt" or (node.op == "**" and is_constant(node.args[1]))


def _evaluate_exponent(power: Call) -> float:
    if power.op == "sqrt":
        return 0.5
    exponent = float(evaluate(power.args[1], NO_ROWS))
    if not abs(exponent) <= _MAX_EXPONENT:
        raise InputError(_("A unit cannot be raised to the power {power}.", power=format_expression(power.args[1])))
    return exponent


def _has_constant_factor(node: Node) -> bool:
    if is_constant(node):
        return True
    return isinstance(node, Call) and node.op in ("*", "/", "neg") and any(map(_has_constant_factor, node.args))

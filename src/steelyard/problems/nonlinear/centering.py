"""Reparameterise an equation about an origin inside the data.

On an input far from zero, such as a year or a timestamp, the parameters of `a*exp(k*x)` or `sin(w*x + p)` are nearly
collinear, and their derivatives may overflow. Wherever other parameters can absorb a shift of x, the equation is
rewritten in x − origin. The change of parameters is smooth and invertible, so it preserves local minima.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

import steelyard.tolerances as tolerances
from steelyard.data.table import Array
from steelyard.design.linear_constraints import LinearConstraints
from steelyard.expressions.ast import (
    COMPARISONS,
    ONE,
    ZERO,
    Call,
    Column,
    Node,
    NumberLiteral,
    Parameter,
    list_names,
    make_call,
    make_negation,
    make_product,
    make_sum,
    replace_nodes,
    walk_nodes,
)
from steelyard.expressions.derivative import differentiate_tree
from steelyard.expressions.evaluate import NO_ROWS, evaluate
from steelyard.expressions.linear import extract_linear_form
from steelyard.frozen import FrozenDataclass

# An input is centred when its distance from 0 exceeds this multiple of its range. Below that, the offset costs the
# Jacobian about one digit of conditioning.
_MIN_OFFSET_RATIO = 5

type _Factor = tuple[Node, int]  # a factor of a product, and its exponent: 1 or -1


class Centering(FrozenDataclass):
    """An equation in centred inputs, and the maps between its parameters and the original ones."""

    tree: Node
    params: tuple[str, ...]
    origins: Mapping[str, float]  # by input name
    original_trees: tuple[Node, ...]  # each original parameter, in terms of the centred ones
    centered_trees: tuple[Node, ...]  # the inverse map

    def _evaluate(self, trees: Sequence[Node], points: Array) -> Array:
        values = dict(zip(self.params, points.T, strict=True))
        return np.stack([np.broadcast_to(evaluate(tree, NO_ROWS, values), points.shape[:-1]) for tree in trees], -1)

    def to_original(self, points: Array) -> Array:
        return self._evaluate(self.original_trees, points)

    def to_centered(self, points: Array) -> Array:
        return self._evaluate(self.centered_trees, points)

    def compute_jacobian(self, points: Array) -> Array:
        """Return ∂original/∂centred at centred `points`, with a row for each original parameter."""
        columns = [[differentiate_tree(tree, name) for tree in self.original_trees] for name in self.params]
        return np.stack([self._evaluate(column, points) for column in columns], axis=-1)

    def compute_magnitudes(self, original_points: Array) -> Array:
        """Return Σⱼ |∂centredᵢ/∂originalⱼ|·|originalⱼ|, which sets the rounding error of each centred parameter."""
        centered = self.to_centered(original_points)
        multipliers = 1 + tolerances.CENTERING_DIFFERENCE_STEP * np.eye(len(self.params))
        changes = [np.abs(self.to_centered(original_points * row) - centered) for row in multipliers]
        return np.asarray(np.sum(changes, axis=0) / tolerances.CENTERING_DIFFERENCE_STEP)

    def center_constraints(self, constraints: LinearConstraints) -> LinearConstraints:
        """Constrained parameters are only ever translated by a constant, or scaled under a bound of zero."""
        offsets = self.to_centered(np.zeros(len(self.params)))
        offsets = np.where(np.isfinite(offsets) & constraints.matrix.any(axis=0), offsets, 0.0)
        return constraints._replace(bound=constraints.bound + constraints.matrix @ offsets)


class _Shift(NamedTuple):
    """An input, its origin, and the leaves that stand for input − origin and input/origin during the rewriting."""

    column: Column
    origin: NumberLiteral
    difference: Column
    ratio: Column

    def apply(self, node: Node) -> Node:
        return _substitute(node, {self.column: self.difference})


class _Rewrite(NamedTuple):
    """A replacement for one node, whose value is unchanged if the parameters change as given."""

    replacement: Node
    to_original: dict[Node, Node]
    to_centered: dict[Node, Node]
    occurrences: Counter[Node]  # of the changed parameters, that the rewrite accounts for
    preserves_constraints: bool = False
    preserves_sign: bool = False
    divides_by_parameter: bool = False  # the change is then not invertible where that parameter is 0


def find_centering(
    tree: Node,
    params: tuple[str, ...],
    inputs: Mapping[str, Array],
    constraints: LinearConstraints,
    absorbers: Collection[str] | None = None,
) -> Centering | None:
    """Centre each of `inputs` that is far from zero, wherever `tree` absorbs the shift. Return None if none is.

    With `absorbers`, only those parameters change, and the change maps the feasible set exactly onto itself.
    """
    is_allowed = partial(_is_allowed_rewrite, params, constraints, absorbers)
    parameters = tuple(map(Parameter, params))
    original_trees: tuple[Node, ...] = parameters
    centered_trees: tuple[Node, ...] = parameters
    origins: dict[str, float] = {}
    definitions: dict[Node, Node] = {}
    for name, values in inputs.items():
        lowest, highest = float(values.min()), float(values.max())
        if not 0 < _MIN_OFFSET_RATIO * (highest - lowest) < min(abs(lowest), abs(highest)):
            continue
        shift = _Shift(Column(name), NumberLiteral(Fraction(lowest)), Column(f"{name}-"), Column(f"{name}/"))
        definitions[shift.difference] = make_sum([shift.column, make_negation(shift.origin)])
        definitions[shift.ratio] = make_call("/", shift.column, shift.origin)
        while (step := _rewrite_once(tree, shift, is_allowed)) is not None:
            tree, rewrite = step
            origins[name] = lowest
            original_trees = tuple(_substitute(node, rewrite.to_original) for node in original_trees)
            previous: dict[Node, Node] = dict(zip(parameters, centered_trees, strict=True))
            centered_trees = tuple(_substitute(rewrite.to_centered.get(leaf, leaf), previous) for leaf in parameters)
    if not origins:
        return None
    return Centering(_substitute(tree, definitions), params, origins, original_trees, centered_trees)


def get_coefficient(node: Node, leaf: Column | Parameter) -> Node | None:
    """Return the slope of `node` in `leaf`, if `node` is affine in it and the slope depends on no input."""
    variable = Parameter("")
    form = extract_linear_form(_substitute(node, {leaf: variable}), {variable.name})
    slope = None if form is None else form.coefficients.get(variable.name)
    return None if slope is None or list_names(slope, Column) else slope


def count_parameters(node: Node) -> Counter[Node]:
    return Counter(leaf for leaf in walk_nodes(node) if isinstance(leaf, Parameter))


def _substitute(node: Node, replacements: Mapping[Node, Node]) -> Node:
    return replace_nodes(node, replacements.get)


def _rewrite_once(tree: Node, shift: _Shift, is_allowed: Callable[[_Rewrite], bool]) -> tuple[Node, _Rewrite] | None:
    """Apply the innermost change of parameters that accounts for every occurrence of those it changes."""
    candidates = [
        (node, rewrite)
        for node in reversed(list(walk_nodes(tree)))
        if isinstance(node, Call) and shift.column.name in list_names(node, Column)
        for rule in (_absorb_in_offset, _absorb_in_threshold, _absorb_in_scale, _absorb_in_rotation)
        for rewrite in rule(node, shift)
    ]
    counts = count_parameters(tree)
    for _node, rewrite in candidates:
        matching = [(node, other) for node, other in candidates if other.to_original == rewrite.to_original]
        # Nested sums give the same rewrite, and must not count one occurrence twice.
        nodes = {node for node, _other in matching}
        matching = [(node, other) for node, other in matching if nodes.intersection(walk_nodes(node)) == {node}]
        covered = sum((other.occurrences for _node, other in matching), Counter[Node]())
        is_complete = all(covered[leaf] == counts[leaf] for leaf in rewrite.to_original)
        if is_complete and is_allowed(rewrite):
            return _substitute(tree, {node: other.replacement for node, other in matching}), rewrite
    return None


def _is_allowed_rewrite(
    params: tuple[str, ...], constraints: LinearConstraints, absorbers: Collection[str] | None, rewrite: _Rewrite
) -> bool:
    """Whether the constraints stay linear or, with `absorbers`, unchanged."""
    if absorbers is not None and (
        rewrite.divides_by_parameter or rewrite.to_original.keys() - map(Parameter, absorbers)
    ):
        return False
    is_changed = np.array([Parameter(name) in rewrite.to_original for name in params])
    affected = constraints.matrix[:, is_changed].any(axis=1)
    if (rewrite.preserves_constraints and absorbers is None) or not affected.any():
        return True
    is_sign_constraint = (np.count_nonzero(constraints.matrix, axis=1) == 1) & (constraints.bound == 0)
    return rewrite.preserves_sign and bool(is_sign_constraint[affected].all())


def _absorb_in_offset(node: Call, shift: _Shift) -> Iterator[_Rewrite]:
    """α·x + β·p = α·(x − origin) + β·(p + α·origin/β). A comparison counts as the difference of its sides."""
    if node.op == "+":
        terms = list(node.args)
    elif node.op in COMPARISONS:
        terms = [node.args[0], make_negation(node.args[1])]
    else:
        return
    slopes = [get_coefficient(term, shift.column) for term in terms]
    if all(slope is None for slope in slopes):
        return
    args = tuple(arg if slope is None else shift.apply(arg) for arg, slope in zip(node.args, slopes, strict=True))
    excess = make_product(make_sum(slope for slope in slopes if slope is not None), shift.origin)
    for name in list_names(node, Parameter):
        parameter = Parameter(name)
        if (coefficient := get_coefficient(make_sum(terms), parameter)) is None:
            continue
        offset: Node = make_call("/", excess, coefficient)
        is_constant = not list_names(offset, Parameter)
        if is_constant:  # fold it, so that x - c and x < c give equal rewrites
            offset = NumberLiteral(Fraction(float(evaluate(offset, NO_ROWS))))
        yield _Rewrite(
            Call(node.op, args),
            {parameter: make_sum([parameter, make_negation(offset)])},
            {parameter: make_sum([parameter, offset])},
            Counter({parameter: count_parameters(node)[parameter]}),
            preserves_constraints=is_constant,
            divides_by_parameter=bool(list_names(coefficient, Parameter)),
        )


def _absorb_in_threshold(node: Call, shift: _Shift) -> Iterator[_Rewrite]:
    """min(x, c) = min(x − origin, c − origin) − (x − origin) + x, whose last term an intercept can absorb next."""
    if node.op not in ("min", "max") or len(node.args) != 2 or shift.column not in node.args:
        return
    for parameter in node.args:
        if isinstance(parameter, Parameter):
            yield _Rewrite(
                make_sum([shift.apply(node), make_negation(shift.difference), shift.column]),
                {parameter: make_sum([parameter, shift.origin])},
                {parameter: make_sum([parameter, make_negation(shift.origin)])},
                Counter([parameter]),
                preserves_constraints=True,
            )


def _absorb_in_scale(node: Call, shift: _Shift) -> Iterator[_Rewrite]:
    """a·exp(k·x) = (a·exp(k·origin))·exp(k·(x − origin)), and likewise for a·bˣ and a·xᵇ."""
    if node.op not in ("*", "/"):
        return
    factors = _split_factors(node)
    for index, (factor, exponent) in enumerate(factors):
        if (split := _split_exponential(factor, shift)) is None:
            continue
        centered_factor, log_scale = split
        replacement = _join_factors([*factors[:index], (centered_factor, exponent), *factors[index + 1 :]])
        for absorber, absorber_exponent in factors:
            names = {
                name for name in list_names(absorber, Parameter) if extract_linear_form(absorber, {name}) is not None
            }
            form = extract_linear_form(absorber, names)
            if not names or form is None or form.offset != ZERO:
                continue
            signed = log_scale if exponent == absorber_exponent else make_negation(log_scale)
            leaves: list[Node] = [Parameter(name) for name in names]
            counts = count_parameters(absorber)
            yield _Rewrite(
                replacement,
                {leaf: make_product(leaf, make_call("exp", make_negation(signed))) for leaf in leaves},
                {leaf: make_product(leaf, make_call("exp", signed)) for leaf in leaves},
                Counter({leaf: counts[leaf] for leaf in leaves}),
                preserves_sign=True,
            )


def _split_exponential(factor: Node, shift: _Shift) -> tuple[Node, Node] | None:
    """Return the factor in centred form, and the logarithm of the constant that this divides it by."""
    match factor:
        case Call("exp", (exponent,)) if (slope := get_coefficient(exponent, shift.column)) is not None:
            return shift.apply(factor), make_product(slope, shift.origin)
        case Call("**", (base, exponent)) if base == shift.column and not list_names(exponent, Column):
            if shift.origin.value > 0:
                return make_call("**", shift.ratio, exponent), make_product(exponent, make_call("log", shift.origin))
        case Call("**", (base, exponent)) if not list_names(base, Column):
            if (slope := get_coefficient(exponent, shift.column)) is not None:
                return shift.apply(factor), make_product(make_product(slope, shift.origin), make_call("log", base))
    return None


def _absorb_in_rotation(node: Call, shift: _Shift) -> Iterator[_Rewrite]:
    """In a·sin(w·x) + b·cos(w·x), a shift of x rotates (a, b) by the angle w·origin."""
    if node.op != "+":
        return
    harmonics: dict[tuple[str, Node], tuple[int, Parameter]] = {}
    for index, term in enumerate(node.args):
        match _split_factors(term):
            case [(Parameter() as amplitude, 1), (Call("sin" | "cos" as op, (argument,)), 1)]:
                harmonics[op, argument] = index, amplitude
    for (function, argument), (sine_index, sine) in harmonics.items():
        slope = get_coefficient(argument, shift.column)
        if function != "sin" or slope is None or ("cos", argument) not in harmonics:
            continue
        cosine_index, cosine = harmonics["cos", argument]
        if sine == cosine:
            continue
        args = [shift.apply(arg) if index in (sine_index, cosine_index) else arg for index, arg in enumerate(node.args)]
        angle = make_product(slope, shift.origin)
        yield _Rewrite(
            Call("+", tuple(args)),
            _rotate_pair(sine, cosine, make_negation(angle)),
            _rotate_pair(sine, cosine, angle),
            Counter([sine, cosine]),
        )


def _rotate_pair(first: Node, second: Node, angle: Node) -> dict[Node, Node]:
    cosine, sine = make_call("cos", angle), make_call("sin", angle)
    return {
        first: make_sum([make_product(first, cosine), make_negation(make_product(second, sine))]),
        second: make_sum([make_product(first, sine), make_product(second, cosine)]),
    }


def _split_factors(node: Node, exponent: int = 1) -> list[_Factor]:
    match node:
        case Call("*" | "/" as op, (left, right)):
            return _split_factors(left, exponent) + _split_factors(right, exponent if op == "*" else -exponent)
        case Call("neg", (operand,)):
            return [(make_negation(ONE), 1), *_split_factors(operand, exponent)]
    return [(node, exponent)]


def _join_factors(factors: Sequence[_Factor]) -> Node:
    result: Node = ONE
    for factor, exponent in factors:
        result = make_product(result, factor) if exponent == 1 else make_call("/", result, factor)
    return result

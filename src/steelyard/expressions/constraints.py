"""Parse constraints into exact linear rows over the parameters."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import ClassVar, NamedTuple

from steelyard.errors import InputError, suggest_choices
from steelyard.expressions.ast import Call, Name, Node, Parameter, make_call, make_sum, replace_nodes, walk_nodes
from steelyard.expressions.linear import extract_linear_form
from steelyard.expressions.name_resolution import find_name, resolve_names
from steelyard.expressions.parser import parse_expression, split_expressions
from steelyard.expressions.printer import format_expression
from steelyard.i18n import _
lazy from steelyard.expressions.constraint_units import ParameterUnits
lazy from steelyard.expressions.rational import evaluate_constant

MAX_ROWS = 10_000
_MONOTONE_SIGNS = {"increasing": -1, "decreasing": 1}


class ConstraintRow(NamedTuple):
    """Σ coefficient·parameter ≤ bound, or = bound if `is_equality`."""

    coefficients: dict[int, Fraction]  # by parameter index
    bound: Fraction
    is_equality: bool
    constraint_index: int  # the index of the constraint text that produced this row


def list_fixed_indices(rows: Iterable[ConstraintRow]) -> list[int]:
    """Return the index of the parameter in each equality that has only one."""
    return [min(row.coefficients) for row in rows if row.is_equality and len(row.coefficients) == 1]


class _EmptySchema:
    column_names: ClassVar[tuple[str, ...]] = ()
    matrices: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def get_column_kind(self, name: str) -> str:
        return "number"

    def suggest_column(self, name: str) -> str:
        return ""


def list_constraints(subject_to: str | Iterable[str]) -> list[str]:
    """Normalise the `subject_to` argument to a list. One text may hold several, as in `a >= 0, b >= 0`."""
    if not isinstance(subject_to, Iterable):
        raise InputError(_('subject_to takes a list of constraints, such as ["a >= 0"].'))
    texts = [subject_to] if isinstance(subject_to, str) else subject_to
    return [item for text in texts for item in split_expressions(text)]


def read_constraints(
    texts: Sequence[str],
    params: Sequence[str],
    units: ParameterUnits | None = None,
    list_increments: Callable[[Call], Iterable[Mapping[str, Fraction]]] | None = None,
) -> list[ConstraintRow]:
    """Return one row per comparison and block member. With `units`, check and convert the units of each row.

    `list_increments` gives the linear forms that `increasing(term)` makes non-negative.
    """
    indices = {name: index for index, name in enumerate(params)} if texts else {}
    rows: list[ConstraintRow] = []
    for source, text in enumerate(texts):
        node = parse_expression(text)
        if list_increments and isinstance(node, Call) and node.op in _MONOTONE_SIGNS and node.args:
            for form in list_increments(node):
                by_index = {indices[name]: _MONOTONE_SIGNS[node.op] * value for name, value in form.items()}
                rows.append(ConstraintRow(by_index, Fraction(0), False, source))
                _check_row_count(len(rows))
            continue
        for op, left, right in _split_comparisons(node, text):
            is_lower = op == ">="
            difference = make_call("+", left, make_call("neg", right))
            for coefficients, bound, scaled_names in _extract_rows(difference, indices, text):
                if units is not None:
                    coefficients, bound = units.convert_constraint(coefficients, bound, scaled_names, text)
                by_index = {indices[name]: -value if is_lower else value for name, value in coefficients.items()}
                rows.append(ConstraintRow(by_index, -bound if is_lower else bound, op in ("==", "="), source))
            _check_row_count(max(len(rows), len(texts)))
    return rows


def _check_row_count(count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(_("There are more constraints than the limit of {limit}.", limit=MAX_ROWS))


def evaluate_number(node: Node) -> Fraction:
    """Evaluate a parsed expression that contains only numbers."""
    return evaluate_constant(resolve_names(node, _EmptySchema()))


def read_parameter_expression(text: str, params: Collection[str]) -> Node:
    """Parse any function of the parameters, which are named as in a constraint."""
    tree, *others = _expand_blocks(parse_expression(text), params, text)
    if others:
        raise InputError(_("{text} uses a block of parameters. Name one of them, or use sum().", text=text))
    return resolve_names(tree, _EmptySchema())


def _split_comparisons(node: Node, text: str) -> list[tuple[str, Node, Node]]:
    match node:
        case Call("and", operands):
            return [comparison for operand in operands for comparison in _split_comparisons(operand, text)]
        case Call("<=" | ">=" | "==" | "=" as op, (left, right)):
            return [(op, left, right)]
        case Call("<" | ">" as op):
            raise InputError(
                _(
                    "The constraint {text} is a strict inequality, so the minimum may not be attained. "
                    "Write {op}= instead.",
                    text=text,
                    op=op,
                )
            )
    raise InputError(_("The constraint {text} needs <=, >= or ==, as in a >= 0.", text=text))


def _bind_parameters(tree: Node, params: Collection[str], text: str) -> tuple[Node, list[dict[str, str]]]:
    """Bind names to parameters. A block such as X, outside sum(), is bound as one parameter.

    Also return the substitutions that replace the blocks by their first members, their second members, and so on.
    """
    blocks: dict[str, list[str]] = {}

    def bind(node: Node) -> Node | None:
        if isinstance(node, Call):
            return _bind_call(node, params, text)
        if not isinstance(node, Name) or (node.name == "pi" and "pi" not in params):
            return None
        if node.name not in params and (members := _list_block_members(node.name, params)):
            blocks[node.name] = members
            return Parameter(node.name)
        name = find_name(node.name, params)
        if name is None:
            hint = suggest_choices(node.name, params)
            raise InputError(_("In {text}, {name} is not a parameter. {hint}", text=text, name=node.name, hint=hint))
        return Parameter(name)

    template = replace_nodes(tree, bind)
    if not blocks:
        return template, [{}]
    if len({len(members) for members in blocks.values()}) > 1:
        raise InputError(_("In {text}, the blocks of parameters differ in size.", text=text))
    return template, [dict(zip(blocks, members, strict=True)) for members in zip(*blocks.values(), strict=True)]


def _expand_blocks(tree: Node, params: Collection[str], text: str) -> list[Node]:
    """Bind names to parameters, and return one tree for each member of the blocks."""
    template, substitutions = _bind_parameters(tree, params, text)
    return [_rename_parameters(template, names) for names in substitutions]


def _rename_parameters(tree: Node, names: Mapping[str, str]) -> Node:
    return replace_nodes(
        tree, lambda node: Parameter(names.get(node.name, node.name)) if isinstance(node, Parameter) else None
    )


def _bind_call(node: Call, params: Collection[str], text: str) -> Node | None:
    """Expand sum(), and bind a formula term such as log(x), x1:x2 or I(x*z) to the parameter named after it."""
    if node.op == "sum":
        if any(isinstance(inner, Call) and inner.op == "sum" for arg in node.args for inner in walk_nodes(arg)):
            raise InputError(_("In {text}, one sum() is nested inside another. Add the sums instead.", text=text))
        return make_sum(member for arg in node.args for member in _expand_blocks(arg, params, text))
    if node.op == "I" and (name := format_expression(node.args[0])) in params:
        return Parameter(name)
    if node.op != "+" and (name := format_expression(node)) in params:
        return Parameter(name)
    return None


def _list_block_members(block: str, params: Collection[str]) -> list[str]:
    """Return the parameters named block[…]. Interactions such as g[a]:x count only if there is no main effect."""
    members = [name for name in params if name.startswith(f"{block}[")]
    main_effects = [name for name in members if not name.partition("]")[2].startswith(":")]
    return main_effects or members


def _extract_rows(
    difference: Node, params: Collection[str], text: str
) -> Iterator[tuple[Mapping[str, Fraction], Fraction, set[str]]]:
    """Write `difference` as Σ coefficient·parameter − bound, for each member of its blocks.

    Yield the nonzero coefficients, the bound, and the parameters that are multiplied by a number.
    """
    template, substitutions = _bind_parameters(difference, params, text)
    names = {node.name for node in walk_nodes(template) if isinstance(node, Parameter)}
    form = extract_linear_form(resolve_names(template, _EmptySchema()), names)
    if form is None or not form.coefficients:
        raise InputError(_("The constraint {text} must be linear in the parameters, as in a + 2*b <= 1.", text=text))
    constants = {tree: evaluate_constant(tree) for tree in set(form.coefficients.values())}  # those of a sum repeat
    values = {name: constants[tree] for name, tree in form.coefficients.items()}
    bound, scaled_names = -evaluate_constant(form.offset), set(_find_scaled_parameters(template))
    for members in substitutions:
        sums: dict[str, Fraction] = {}
        for name, value in values.items():
            member = members.get(name, name)
            sums[member] = sums[member] + value if member in sums else value
        coefficients = {name: value for name, value in sums.items() if value}
        if not coefficients:
            raise InputError(_("The parameters cancel out of the constraint {text}. Check it.", text=text))
        yield coefficients, bound, {members.get(name, name) for name in scaled_names}


def _find_scaled_parameters(node: Node, is_factor: bool = False) -> Iterator[str]:
    """Yield the parameters that are themselves multiplied or divided by a number, as a is in 2*a + b."""
    if isinstance(node, Parameter) and is_factor:
        yield node.name
    elif isinstance(node, Call):
        has_factors = node.op in ("*", "/") or (node.op == "neg" and is_factor)
        for arg in node.args:
            yield from _find_scaled_parameters(arg, has_factors)

"""Expand the right side of `y ~ …` into terms, in the notation of Wilkinson and Rogers (1973)."""

from collections.abc import Collection, Iterable, Mapping
from itertools import combinations, islice
from typing import ClassVar, NamedTuple

from steelyard.errors import InputError
from steelyard.expressions.ast import (
    ONE,
    ZERO,
    Call,
    Column,
    Name,
    Node,
    NumberLiteral,
    StringLiteral,
    list_names,
    list_summands,
    make_call,
    make_sum,
)
from steelyard.expressions.block_products import BLOCK_SUFFIX
from steelyard.expressions.date_parts import DATE_PART_LABELS
from steelyard.expressions.name_resolution import TableSchema, find_name, resolve_column, resolve_names
from steelyard.expressions.printer import format_expression
from steelyard.i18n import _

MAX_PARAMETERS = 2_000  # without a penalty
MAX_TERMS = 25_000
MAX_PENALIZED_PARAMETERS = 5_000_000
MAX_SPLINE_PARAMETERS = 100
_MAX_CROSSINGS_SHOWN = 10


class Factor(NamedTuple):
    name: str
    tree: Node | None  # None for a categorical column


type FactorProduct = tuple[Factor, ...]  # one term of the model; the intercept is the empty product


class Spline(NamedTuple):
    argument: Node
    column_names: list[str]


class Formula(NamedTuple):
    """A factor that comes from `splines` or `date_parts` is a placeholder: no column of the table has its name."""

    terms: list[FactorProduct]
    offset: Node
    references: Mapping[str, str] = {}  # the reference level of a category, where it is not the first
    splines: Mapping[str, Spline] = {}
    date_parts: Mapping[str, Call] = {}

    @property
    def input_trees(self) -> list[Node]:
        """The numeric expressions that are evaluated on the table."""
        placeholders = {name for spline in self.splines.values() for name in spline.column_names}
        factors = (factor for term in self.terms for factor in term if factor.name not in placeholders)
        arguments = (spline.argument for spline in self.splines.values())
        return [self.offset, *(tree for _name, tree in factors if tree), *arguments, *self.date_parts.values()]

    @property
    def categorical_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(factor.name for term in self.terms for factor in term if factor.tree is None))


def check_parameter_count(count: int, limit: int = MAX_PARAMETERS) -> None:
    if count > limit:
        raise InputError(
            _(
                "The model has more parameters than the limit of {limit}, or with a penalty {terms} terms and {count} "
                "parameters in blocks and categories. Leave out terms, or merge rare categories.",
                limit=MAX_PARAMETERS,
                terms=MAX_TERMS,
                count=MAX_PENALIZED_PARAMETERS,
            )
        )


def check_powers(node: Node) -> None:
    """Reject a term such as (a + b)^2, which is a power here but a crossing in R and patsy."""
    match node:
        case Call("**", (Call("+", summands), NumberLiteral(exponent))) if exponent.denominator == 1 and exponent > 1:
            terms = [summand for summand in summands if list_names(summand)]
            if len(terms) > 1:
                # R ignores a term that is only removed.
                terms = [term for term in terms if not (isinstance(term, Call) and term.op == "neg")] or terms
                crossings = combinations(terms, min(int(exponent), len(terms)))
                shown = [
                    format_expression(Call("*", factors)) for factors in islice(crossings, _MAX_CROSSINGS_SHOWN + 1)
                ]
                if len(shown) > _MAX_CROSSINGS_SHOWN:
                    shown[-1] = "…"
                raise InputError(
                    _(
                        "In a formula, {text} is ambiguous. Write {crossing} for the terms and their interactions, "
                        "or I({text}) for the power.",
                        text=f"({format_expression(node.args[0])})^{exponent}",
                        crossing=" + ".join(shown),
                    )
                )
        case Call("+" | "neg" | "*" | ":" | "/", operands):
            for operand in operands:
                check_powers(operand)


def read_formula(
    right: Node, schema: TableSchema, reserved_columns: Collection[str], whole_blocks: Collection[str] = ()
) -> Formula:
    """Return the terms, ordered by degree, and the offset. "." excludes `reserved_columns`.

    Each of `whole_blocks` is one factor, and not one for each of its columns.
    """
    summands = list_summands(right)
    term_nodes, offsets = [], []
    for summand in summands:
        match summand:
            case Call("offset", (argument,)):
                offsets.append(resolve_names(argument, schema))
            case _:
                term_nodes.append(summand)
    intercept: FactorProduct = ()
    expander = FormulaExpander(schema, reserved_columns, whole_blocks)
    terms = expander.expand_sum([intercept], term_nodes)
    names = {factor.name for term in terms for factor in term}
    return Formula(
        sorted(terms, key=len),
        make_sum(offsets),
        expander.references,
        {name: spline for name, spline in expander.splines.items() if spline.column_names[0] in names},
        {name: tree for name, tree in expander.date_parts.items() if name in names},
    )


def list_spline_columns(name: str, count: int) -> list[str]:
    return [f"{name}[{index + 1}]" for index in range(count)]


def read_level(node: Node) -> str:
    """Return the level that quoted text or a number names."""
    if isinstance(node, StringLiteral):
        return node.text
    if list_names(node):
        raise InputError(_('Write the level {level} in quotes, as in "{level}".', level=format_expression(node)))
    return format_expression(node)


class FormulaExpander:
    """Expands syntax trees to lists of terms, dispatching operators and special functions to `FORMULA_TERMS`."""

    def __init__(
        self, schema: TableSchema, reserved_columns: Collection[str], whole_blocks: Collection[str] = ()
    ) -> None:
        self.schema = schema
        self._whole_blocks = whole_blocks
        self._reserved_columns = reserved_columns
        self.references: dict[str, str] = {}
        self.splines: dict[str, Spline] = {}
        self.date_parts: dict[str, Call] = {}

    def expand(self, node: Node) -> list[FactorProduct]:
        match node:
            case Name(name):
                return [(self._make_column_factor(column),) for column in self._list_columns(name)]
            case NumberLiteral() if node == ONE:
                return [()]
            case NumberLiteral() | Call("neg"):
                raise _make_arithmetic_error(node)
            case Call("+", summands):
                if ZERO in summands or make_call("neg", ONE) in summands:
                    raise _make_arithmetic_error(node)  # (x - 1) more likely means a shift than no intercept
                return self.expand_sum([], summands)
            case Call("or", (Name() | NumberLiteral() | Call("+"), Name())):
                raise InputError(
                    _(
                        "Random effects, as in (1 | g), are not supported. Write C(g) for an effect per group, or "
                        "I({text}) for a test.",
                        text=format_expression(node),
                    )
                )
            case Call(op):
                for formula_term in FORMULA_TERMS:
                    if op in formula_term.operators:
                        return formula_term.expand(node, self)
        return [(self.make_numeric_factor(node),)]

    def expand_sum(self, terms: list[FactorProduct], summands: Iterable[Node]) -> list[FactorProduct]:
        """Add each summand's terms to `terms`, or remove them if it is negated. "+ 0" means "- 1"."""
        for summand in summands:
            is_removal = False
            if isinstance(summand, Call) and summand.op == "neg":
                summand, is_removal = summand.args[0], True
            if summand == ZERO:
                summand, is_removal = ONE, not is_removal
            if is_removal:
                removed = set(map(frozenset, self.expand(summand)))
                terms = [term for term in terms if frozenset(term) not in removed]
            else:
                terms += self.expand(summand)
                if len(terms) > 2 * MAX_TERMS:  # bounds memory without deduplicating at every step
                    terms = _deduplicate(terms)
        return _deduplicate(terms)

    def expand_operands(self, node: Call) -> tuple[list[FactorProduct], list[FactorProduct]]:
        """Expand both sides of a binary operator, neither of which may be a number."""
        if any(isinstance(arg, NumberLiteral) for arg in node.args):
            raise _make_arithmetic_error(node)
        return self.expand(node.args[0]), self.expand(node.args[1])

    def make_numeric_factor(self, node: Node) -> Factor:
        tree = resolve_names(node, self.schema)
        return Factor(format_expression(tree), tree)

    def _list_columns(self, name: str) -> Iterable[str]:
        if name == ".":
            block_by_column = {column: block for block in self._whole_blocks for column in self.schema.matrices[block]}
            columns = (column for column in self.schema.column_names if column not in self._reserved_columns)
            return dict.fromkeys(block_by_column.get(column, column) for column in columns)
        if name not in self.schema.column_names and (block := find_name(name, self.schema.matrices)):
            return [block] if block in self._whole_blocks else self.schema.matrices[block]
        return [resolve_column(name, self.schema)]

    def _make_column_factor(self, name: str) -> Factor:
        if name in self._whole_blocks:
            return Factor(name + BLOCK_SUFFIX, Column(name))
        return Factor(name, None if self.schema.get_column_kind(name) == "text" else Column(name))


class FormulaTerm:
    """An operator or function with a special meaning in a formula. List an instance in `FORMULA_TERMS`."""

    operators: ClassVar[tuple[str, ...]]
    # For the table in the docs and the law tests. In `example`, x, z and t are numbers, k is 1 or 2, g is a or b,
    # and d is a Monday or a Tuesday.
    meaning: ClassVar[str]
    example: ClassVar[str]
    example_parameters: ClassVar[tuple[str, ...]]  # those of `y ~ example`, after the intercept

    def expand(self, node: Call, expander: FormulaExpander) -> list[FactorProduct]:
        raise NotImplementedError


class ArithmeticTerm(FormulaTerm):
    operators = ("I",)
    meaning = "Arithmetic."
    example = "I(x*z)"
    example_parameters = ("x*z",)

    def expand(self, node: Call, expander: FormulaExpander) -> list[FactorProduct]:
        if len(node.args) != 1:
            raise InputError(
                _("In {text}, {name} needs {count} argument(s).", text=format_expression(node), name=node.op, count=1)
            )
        return [(expander.make_numeric_factor(node.args[0]),)]


class AsCategoryTerm(FormulaTerm):
    operators = ("C", "factor")
    meaning = "A column as categories. `ref` is optional, and sets the reference level. `factor` is the same."
    example = "C(k, ref=2)"
    example_parameters = ("k[1]",)

    def expand(self, node: Call, expander: FormulaExpander) -> list[FactorProduct]:
        match node.args:
            case (Name(name),):
                return [(Factor(resolve_column(name, expander.schema), None),)]
            case (Call(op) as date_part,) if op in DATE_PART_LABELS:
                return expander.expand(date_part)
            case (category, Call("=", (Name("ref"), level))):
                terms, reference = self.expand(make_call(node.op, category), expander), read_level(level)
                if expander.references.setdefault(name := terms[0][0].name, reference) != reference:
                    raise InputError(_("{name} has two reference levels. Give it one.", name=name))
                return terms
        raise InputError(
            _('In {text}, C takes the name of one column, as in C(g) or C(g, ref="b").', text=format_expression(node))
        )


class SplineTerm(FormulaTerm):
    operators = ("spline",)
    meaning = "A natural cubic spline with that many parameters, linear beyond its ends."
    example = "spline(x, 2)"
    example_parameters = ("spline(x, 2)[1]", "spline(x, 2)[2]")

    def expand(self, node: Call, expander: FormulaExpander) -> list[FactorProduct]:
        match node.args:
            case (argument, NumberLiteral(count) | Call("=", (Name("df"), NumberLiteral(count)))) if (
                count.denominator == 1 and 1 <= count <= MAX_SPLINE_PARAMETERS
            ):
                argument_name, tree = expander.make_numeric_factor(argument)
                assert tree is not None
                name = f"spline({argument_name}, {count})"
                expander.splines[name] = spline = Spline(tree, list_spline_columns(name, int(count)))
                return [(Factor(column, Column(column)),) for column in spline.column_names]
        raise InputError(
            _(
                "In {text}, spline takes a column and a parameter count from 1 to {limit}, as in spline(x, 5).",
                text=format_expression(node),
                limit=MAX_SPLINE_PARAMETERS,
            )
        )


class DatePartTerm(FormulaTerm):
    operators = tuple(DATE_PART_LABELS)
    meaning = "The day of the week, as categories. Likewise `month(d)`."
    example = "weekday(d)"
    example_parameters = ("weekday(d)[Tue]",)

    def expand(self, node: Call, expander: FormulaExpander) -> list[FactorProduct]:
        name, tree = expander.make_numeric_factor(node)
        assert isinstance(tree, Call)
        expander.date_parts[name] = tree
        return [(Factor(name, None),)]


class InteractionTerm(FormulaTerm):
    operators = (":",)
    meaning = "An interaction."
    example = "x:g"
    example_parameters = ("x:g[a]", "x:g[b]")

    def expand(self, node: Call, expander: FormulaExpander) -> list[FactorProduct]:
        return _interact(*expander.expand_operands(node))


class CrossingTerm(FormulaTerm):
    operators = ("*",)
    meaning = "Crossing: `x + g + x:g`."
    example = "x*g"
    example_parameters = ("x", "g[b]", "x:g[b]")

    def expand(self, node: Call, expander: FormulaExpander) -> list[FactorProduct]:
        left, right = expander.expand_operands(node)
        return _deduplicate(left + right + _interact(left, right))


class NestingTerm(FormulaTerm):
    operators = ("/",)
    meaning = "Nesting: `g + g:x`."
    example = "g/x"
    example_parameters = ("g[b]", "g[a]:x", "g[b]:x")

    def expand(self, node: Call, expander: FormulaExpander) -> list[FactorProduct]:
        left, right = expander.expand_operands(node)
        outer_factors = tuple(dict.fromkeys(factor for term in left for factor in term))
        if all(factor.tree is not None for factor in outer_factors):
            raise _make_arithmetic_error(node)
        return _deduplicate(left + _interact([outer_factors], right))


class OffsetTerm(FormulaTerm):
    operators = ("offset",)
    meaning = "Added with a coefficient of 1."
    example = "offset(log(t))"
    example_parameters = ()

    def expand(self, node: Call, expander: FormulaExpander) -> list[FactorProduct]:
        # A valid offset is a top-level summand, which read_formula has already extracted.
        raise InputError(_("An offset is added as a term of its own, as in y ~ x + offset(log(t))."))


FORMULA_TERMS: list[FormulaTerm] = [
    ArithmeticTerm(),
    AsCategoryTerm(),
    SplineTerm(),
    DatePartTerm(),
    InteractionTerm(),
    CrossingTerm(),
    NestingTerm(),
    OffsetTerm(),
]


def _deduplicate(terms: Iterable[FactorProduct]) -> list[FactorProduct]:
    """Keep the first of any terms with the same set of factors."""
    terms_by_factors: dict[frozenset[Factor], FactorProduct] = {}
    for term in terms:
        terms_by_factors.setdefault(frozenset(term), term)
        check_parameter_count(len(terms_by_factors), MAX_TERMS)
    return list(terms_by_factors.values())


def _interact(left: list[FactorProduct], right: list[FactorProduct]) -> list[FactorProduct]:
    return _deduplicate(tuple(dict.fromkeys(first + second)) for first in left for second in right)


def _make_arithmetic_error(node: Node) -> InputError:
    return InputError(
        _(
            "In a formula, {text} is not arithmetic. Write I({text}), or an equation with =.",
            text=format_expression(node),
        )
    )

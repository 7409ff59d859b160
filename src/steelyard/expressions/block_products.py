"""Terms with one parameter for each column of a block or each level of a category, which need no tree for each.

A predictor holds such a term as a parameter named like `X[]`, times the block or times the indicator of any one level.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any
lazy from hashlib import blake2b

import numpy as np

from steelyard.errors import InputError
from steelyard.expressions.ast import (
    ZERO,
    Call,
    Column,
    LabelTest,
    Node,
    NumberLiteral,
    list_names,
    make_product,
    make_sum,
    replace_nodes,
)
from steelyard.expressions.evaluate import Arithmetic, ColumnSource, SpecialForm, evaluate
from steelyard.expressions.level_index import LevelIndex
from steelyard.i18n import _

BLOCK_SUFFIX = "[]"


class _BlockProduct(SpecialForm):
    coefficients: Any
    origin: Any  # of each column of a block, or None
    level_index: LevelIndex

    @cached_property
    def _padded_coefficients(self) -> Any:
        return np.append(self.coefficients, 0.0)

    def evaluate(self, arguments: tuple[Node, ...], rows: ColumnSource, arithmetic: Arithmetic) -> Any:
        (factor,) = arguments
        if not isinstance(arithmetic.number(Fraction(0)), np.floating):
            raise make_inexact_block_error()
        if isinstance(factor, LabelTest):  # an unseen level has the code −1, and no effect
            return self._padded_coefficients.take(self.level_index.encode(rows.labels[factor.name]))
        matrix = evaluate(factor, rows)
        if matrix.shape[1:] != self.coefficients.shape:
            raise InputError(
                _(
                    "{name} must be a block of {count} columns, as it was in the fit.",
                    name=list_names(factor, Column)[0],
                    count=len(self.coefficients),
                )
            )
        if self.origin is None:
            return matrix @ self.coefficients
        shifted = np.flatnonzero(self.origin)
        # Subtracting a dense array makes sparse columns dense.
        centered = matrix[:, shifted] - np.tile(self.origin[shifted], (matrix.shape[0], 1))
        return matrix @ (self.coefficients * (self.origin == 0)) + centered @ self.coefficients[shifted]

    def expand(self, factor: Node) -> Node:
        labels = self.level_index.levels

        def get_column(index: int) -> Node:
            if isinstance(factor, LabelTest):
                return LabelTest(factor.name, labels[index])
            column = replace_nodes(
                factor, lambda node: Column(f"{node.name}[{index}]") if type(node) is Column else None
            )
            return column if self.origin is None else make_sum([column, NumberLiteral(-Fraction(self.origin[index]))])

        return make_sum(
            make_product(NumberLiteral(Fraction(self.coefficients[index])), get_column(index))
            for index in np.flatnonzero(self.coefficients).tolist()
        )


def make_inexact_block_error() -> InputError:
    return InputError(_("exact=True cannot evaluate a penalised fit with a wide block or category. Leave it out."))


def make_block_product(
    factor: Node, coefficients: Sequence[float], labels: Sequence[str] | LevelIndex = (), origin: Sequence[float] = ()
) -> Node:
    """Return the tree of Σ column·coefficient, over the columns of a block or the indicators of `labels`.

    `origin` is subtracted from the columns of a block first.
    """
    values = np.array(coefficients, dtype=np.float64)
    index = labels if isinstance(labels, LevelIndex) else LevelIndex(labels)
    # Trees are compared by the text of their operators.
    operator = _BlockProduct(
        "dot_"
        + blake2b(np.append(values, origin).tobytes() + "\0".join(index.levels).encode(errors="replace")).hexdigest()
    )
    operator.coefficients, operator.level_index = values, index
    operator.origin = np.array(origin) if any(origin) else None
    return Call(operator, (factor,))


def expand_block_products(tree: Node) -> Node:
    """Write each block product out as the sum of its non-zero terms."""

    def expand(node: Node) -> Node | None:
        return node.op.expand(node.args[0]) if isinstance(node, Call) and isinstance(node.op, _BlockProduct) else None

    return replace_nodes(tree, expand)


def extract_level_tables(tree: Node, min_level_count: int) -> tuple[Node, dict[str, Any]]:
    """Replace each product over at least `min_level_count` levels with a test of a label, the key of its table."""
    tables = {}

    def extract(node: Node) -> Node | None:
        match node:
            case Call(_BlockProduct() as op, (LabelTest(name),)) if len(op.coefficients) >= min_level_count:
                tables[str(op)] = dict(zip(op.level_index.levels, op.coefficients.tolist(), strict=True))
                return LabelTest(name, str(op))
        return None

    return replace_nodes(tree, extract), tables


def insert_level_tables(tree: Node, tables: Mapping[str, Mapping[str, float]]) -> Node:
    """Invert `extract_level_tables`."""

    def insert(node: Node) -> Node | None:
        if not isinstance(node, LabelTest) or node.label not in tables:
            return None
        return make_block_product(node, list(tables[node.label].values()), list(tables[node.label]))

    return replace_nodes(tree, insert)


def remove_block_products(tree: Node) -> Node:
    """Replace each block product with 0."""
    return replace_nodes(tree, lambda node: ZERO if isinstance(getattr(node, "op", None), _BlockProduct) else None)

"""Forecast distributions: quantiles, ensemble members, or the parameters of a normal distribution."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import field
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from steelyard.data.table import Array, Block, Table, format_label
from steelyard.errors import InputError
from steelyard.execution.dataset import evaluate_finite_rows, should_use_jit
from steelyard.expressions.ast import Call, Column, Node, NumberLiteral, make_call, make_sum
from steelyard.expressions.name_resolution import find_name
from steelyard.expressions.parser import parse_expression
from steelyard.expressions.printer import format_expression
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.losses.base import Loss
from steelyard.objective.losses.probabilistic import Pinball, compute_ensemble_crps, compute_normal_crps
from steelyard.scoring.group_column import split_keys
from steelyard.tolerances import PREDICTION_UNDERFLOW
lazy from steelyard.execution.exact import evaluate_exact_rows
lazy from steelyard.expressions.rational import EXACT, make_irrational_error

_HALF = Fraction(1, 2)
_LEVEL_DIGITS = 9  # so that 0.1 matches (1 - 0.8)/2 in floating point
_NORMAL_PARAMETERS = ("mean", "sd")
_NORMAL_CALL = re.compile(r"\s*normal\s*[(（]", re.IGNORECASE)
# The columns of statsforecast and neuralforecast: M-lo-80, M-hi-80, M-q-10 and M-median.
_QUANTILE_COLUMN = re.compile(r"(?P<model>.+)-(?:(?P<side>lo|hi|q)-(?P<percent>\d{1,2}(?:\.\d{1,9})?)|median)")


class ForecastColumns(FrozenDataclass):
    """The columns of one forecaster, from which each loss selects those that it needs."""

    points: dict[str, str] = field(default_factory=dict)  # by "point", "mean", "median", or "column" in a wide table
    quantiles: dict[Fraction, str] = field(default_factory=dict)
    members: list[str] = field(default_factory=list)

    def simplify(self) -> ForecastColumns | str:
        """Return the column of a forecast that is only one point forecast."""
        return self if self.quantiles or self.members or len(self.points) > 1 else next(iter(self.points.values()))

    def select_for(self, loss: Loss, name: str) -> Any:
        if loss.is_distribution:
            return (self.quantiles if isinstance(loss, Pinball) else self.members) or self
        level = parse_level(loss.level) if loss.functional == "quantile" else _HALF
        points = {"quantile": self.quantiles.get(level or _HALF), **self.points}
        preference = ["point", "mean", "median", "quantile"]
        if loss.functional == "quantile":
            preference = ["point", "median", "quantile", "mean"] if level == _HALF else ["quantile", "point"]
        if column := next(filter(None, map(points.get, ["column", *preference])), None):
            return column
        raise InputError(_("{name} has no point forecast for this loss. Use pinball, interval or crps.", name=name))


class Distribution(FrozenDataclass):
    """It references no data, so it can be sent to workers."""

    form: Literal["quantiles", "ensemble", "normal"]
    trees: tuple[Node, ...]
    levels: tuple[Fraction, ...] = ()  # of the quantiles, in ascending order
    matrix: str | None = None  # the 2-D array whose columns are exactly the members
    use_jit: bool = False

    @property
    def component_names(self) -> list[str]:
        """The keys of the mapping that `read_distribution` converts to this distribution again."""
        if self.form == "ensemble":
            return [f"member {number}" for number in range(1, len(self.trees) + 1)]
        return list(_NORMAL_PARAMETERS) if self.form == "normal" else [str(float(level)) for level in self.levels]

    def build_center(self) -> Node:
        """Return the point forecast that ledgers and plots show: the mean, or that of the most central quantiles."""
        trees = list(self.trees[:1] if self.form == "normal" else self.trees)
        if self.levels:
            distances = [abs(level - _HALF) for level in self.levels]
            trees = [tree for tree, distance in zip(trees, distances, strict=True) if distance == min(distances)]
        return trees[0] if len(trees) == 1 else make_call("/", make_sum(trees), NumberLiteral(Fraction(len(trees))))

    def evaluate_components(self, block: Block, exact: bool = False) -> list[Array]:
        if exact:
            return [evaluate_exact_rows(tree, block) for tree in self.trees]
        return [evaluate_finite_rows(tree, block, max_underflow=PREDICTION_UNDERFLOW) for tree in self.trees]

    def compute_losses(self, loss: Loss, actual: Array, block: Block, exact: bool = False) -> Array:
        convert = EXACT.number if exact else float
        if self.matrix in block.matrices:
            return compute_ensemble_crps(actual, block.matrices[self.matrix], convert, self.use_jit)
        components = self.evaluate_components(block, exact)
        if isinstance(loss, Pinball):
            return loss.evaluate_quantiles(actual, components, self.levels, convert)
        if self.form == "ensemble":
            return compute_ensemble_crps(actual, np.array(components).T, convert, self.use_jit and not exact)
        if exact:
            raise make_irrational_error("normal(mean, sd)")
        mean, sd = components
        loss.check_domain(sd >= 0, sd, block, _("a standard deviation of 0 or more"))
        return compute_normal_crps(actual, mean, sd)


def parse_level(level: Any) -> Fraction | None:
    """Return a quantile level, or None if `level` is not a number strictly between 0 and 1."""
    try:
        value = round(Fraction(format_label(level)[:40] if "/" in str(level) else float(level)), _LEVEL_DIGITS)
    except TypeError, ValueError, ArithmeticError:
        return None
    return value if 0 < value < 1 else None


def group_quantile_columns(column_names: Iterable[str]) -> dict[str, dict[Fraction, str]]:
    """Return the columns that are named like M-lo-80, by model and then by level."""
    columns_by_model: dict[str, dict[Fraction, str]] = {}
    for match in filter(None, map(_QUANTILE_COLUMN.fullmatch, column_names)):
        share = Fraction(match["percent"] or 50) / 100
        if level := parse_level({"lo": (1 - share) / 2, "hi": (1 + share) / 2}.get(match["side"], share)):
            columns_by_model.setdefault(match["model"], {})[level] = match[0]
    return columns_by_model


def read_distribution(candidate: Any, name: str, bound_objective: BoundObjective, unit: str | None) -> Distribution:
    """Convert a mapping, a list of members or a text. The numbers are converted to `unit`."""
    loss, table = bound_objective.loss, bound_objective.table

    def resolve_components(components: Mapping[Any, Any]) -> tuple[Node, ...]:
        trees = (bound_objective.resolve_expression(value, f"{name}: {key}") for key, value in components.items())
        return tuple(bound_objective.convert_to_unit(tree, unit)[0] for tree in trees)

    if isinstance(loss, Pinball):
        quantiles = _select_quantiles(candidate, name, loss, table)
        components = {float(level): value for level, value in quantiles.items()}
        return Distribution("quantiles", resolve_components(components), tuple(quantiles))
    if isinstance(candidate, str):
        candidate = _parse_crps_text(candidate, table)
    if isinstance(candidate, Mapping) and candidate.keys() == set(_NORMAL_PARAMETERS):
        return Distribution("normal", resolve_components({key: candidate[key] for key in _NORMAL_PARAMETERS}))
    if isinstance(candidate, list | tuple) and all(isinstance(member, str) for member in candidate):
        candidate = dict(enumerate(candidate))
    if not isinstance(candidate, Mapping) or not candidate or any(map(parse_level, candidate)):
        raise InputError(
            _(
                'For crps, {name} must be ensemble members, as a block, a list or "m*", or else "normal(mean, sd)". '
                "For quantiles use pinball, and for a point forecast mae.",
                name=name,
            )
        )
    trees = resolve_components(candidate)
    matrices = (block for block, columns in table.matrices.items() if trees == tuple(map(Column, columns)))
    return Distribution(
        "ensemble", trees, matrix=next(matrices, None), use_jit=should_use_jit(table.row_count * len(trees))
    )


def _parse_crps_text(text: str, table: Table) -> Any:
    """Return the members in "a, b, c" or "m*", the parameters in "normal(mean, sd)", or else None."""
    if _NORMAL_CALL.match(text) and isinstance(call := parse_expression(text), Call):
        arguments = list(map(format_expression, call.args))
        is_normal = str(call.op).lower() == "normal" and len(arguments) == len(_NORMAL_PARAMETERS)
        return dict(zip(_NORMAL_PARAMETERS, arguments, strict=True)) if is_normal else None
    if text.endswith("*"):
        return [name for name in table.column_names if name.startswith(text[:-1])]
    members = split_keys(text)
    return members if len(members) > 1 else None


def _select_quantiles(candidate: Any, name: str, loss: Pinball, table: Table) -> dict[Fraction, Any]:
    """Return the quantiles that `loss` reads, in ascending order of their levels."""
    if isinstance(candidate, str):
        columns_by_model = group_quantile_columns(table.column_names)
        candidate = columns_by_model.get(find_name(candidate, columns_by_model) or "")
    by_level: dict[Any, Any] = {}
    if isinstance(candidate, Mapping):
        by_level = {parse_level(level): value for level, value in candidate.items()}
    if not by_level or None in by_level or len(by_level) < len(candidate):
        raise InputError(
            _(
                '{name} must give quantiles: a mapping of distinct levels such as {{0.1: "q10", 0.9: "q90"}}, columns '
                "such as M-lo-80 and M-hi-80, or a long table with key=. For one column, use quantile(q).",
                name=name,
            )
        )
    levels: list[Any] = list(map(parse_level, loss.required_levels)) or sorted(by_level)
    if not by_level.keys() >= set(levels):
        raise InputError(
            _(
                "The interval needs the levels {required}, but {name} has {levels}. Choose an interval that it has.",
                required=format_levels(loss.required_levels),
                name=name,
                levels=format_levels(sorted(by_level)),
            )
        )
    return {level: by_level[level] for level in levels}


def format_levels(levels: Iterable[Fraction]) -> str:
    return format_list((f"{float(level):g}" for level in levels), 25)


def check_same_levels(distributions: Mapping[str, Distribution]) -> None:
    """A mean over other levels is another objective, so such candidates cannot be ranked."""
    name_by_levels = {distribution.levels: name for name, distribution in distributions.items()}
    if len(name_by_levels) > 1:
        raise InputError(
            _(
                "The candidates have different quantile levels: {levels}. Give each the same levels, or use interval.",
                levels="; ".join(
                    f"{name}: {format_levels(levels)}" for levels, name in list(name_by_levels.items())[:2]
                ),
            )
        )

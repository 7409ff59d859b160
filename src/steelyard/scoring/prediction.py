"""One representation for a candidate's predictions: a column, expression, array, class probabilities or a result."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np

from steelyard.data.columns import detect_library
from steelyard.data.table import Array, Block, ColumnRequest, Table, format_label
from steelyard.errors import InputError
from steelyard.execution.dataset import build_request, check_finite, evaluate_finite_rows
from steelyard.expressions.ast import Call, Column, Node, make_call, make_sum, walk_nodes
from steelyard.expressions.block_products import expand_block_products, extract_level_tables, insert_level_tables
from steelyard.expressions.evaluate import SpecialForm
from steelyard.expressions.name_resolution import find_name, read_expression
from steelyard.expressions.parser import parse_expression
from steelyard.expressions.printer import format_expression
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list
from steelyard.objective.bound_objective import WEIGHTS_COLUMN, BoundObjective
from steelyard.objective.links import LINKS
from steelyard.objective.losses.classification import LabelLoss
from steelyard.objective.series_weights import SERIES_COLUMNS
from steelyard.results.result import BaseResult
from steelyard.scoring.classes import find_levels, sort_levels
from steelyard.scoring.distributions import Distribution, ForecastColumns, read_distribution
from steelyard.tolerances import PREDICTION_UNDERFLOW
lazy from steelyard.design.linear_terms import LinearTerms, split_linear_terms
lazy from steelyard.expressions.group_switch import expand_group_switches
lazy from steelyard.expressions.precise import make_precise
lazy from steelyard.results.score import Score
lazy from steelyard.results.threshold import Threshold

INFINITE_ETA = 10**100  # represents an infinite linear predictor in a tree, whose values must be finite
_PRECISE_PREFIX = "precise("  # marks a saved expression whose terms cancel beyond float64
_TABLES_PREFIX = "tables("  # marks the JSON of an expression and its effects by level, which would be too long as terms
_MIN_TABULATED_LEVELS = 500


class Prediction(FrozenDataclass):
    name: str
    trees: tuple[Node, ...]  # one linear predictor, or one per class
    classes: tuple[str, ...] = ()
    link: str | None = None  # a key of LINKS; "logit" with classes is the multinomial logit
    positive: str | None = None  # the label whose probability is predicted
    validator: Callable[[Block], None] | None = None  # raises InputError for rows that cannot be predicted
    validator_request: ColumnRequest = ColumnRequest()  # the columns that the validator reads
    distribution: Distribution | None = None  # the whole forecast, of which `trees` is then only the center
    use_jit: bool = False

    @property
    def request(self) -> ColumnRequest:
        return build_request(*(self.distribution or self).trees) | self.validator_request

    @cached_property
    def linear_terms(self) -> list[LinearTerms | None]:
        """For each tree, the terms that are evaluated as one matrix product, if any."""
        return [split_linear_terms(tree) if self.use_jit else None for tree in self.trees]

    @cached_property
    def remainders(self) -> list[Node]:
        """Each tree without its `linear_terms`."""
        pairs = zip(self.trees, self.linear_terms, strict=True)
        return [tree if terms is None else terms.design.offset for tree, terms in pairs]

    @property
    def _is_softmax(self) -> bool:
        return self.link == "logit" and bool(self.classes)

    def evaluate_linear(self, block: Block) -> Array:
        """Evaluate the linear predictor. With classes, return a classes × records array."""
        if self.validator is not None:
            self.validator(block)
        description = _("The prediction {name}", name=self.name)
        predictors = []
        for remainder, terms in zip(self.remainders, self.linear_terms, strict=True):
            values = evaluate_finite_rows(remainder, block, description=description, max_underflow=PREDICTION_UNDERFLOW)
            if terms is not None:
                values = values + terms.multiply(block)
                check_finite(values, block, description)
            predictors.append(values)
        return np.array(predictors) if self.classes else predictors[0]

    def evaluate_mean(self, block: Block) -> Array:
        """Evaluate the prediction on the scale of the outcome. With classes, return probabilities."""
        eta = self.evaluate_linear(block)
        if self._is_softmax:
            exponentials = np.exp(eta - eta.max(axis=0))
            return np.asarray(exponentials / exponentials.sum(axis=0))
        return LINKS[self.link].invert(eta)

    def build_mean_trees(self) -> tuple[Node, ...]:
        """Return the expressions of the prediction on the scale of the outcome."""
        if self._is_softmax:
            exponentials = [make_call("exp", tree) for tree in self.trees]
            return tuple(make_call("/", exponential, make_sum(exponentials)) for exponential in exponentials)
        return tuple(LINKS[self.link].invert_expression(tree) for tree in self.trees)

    def serialize(self) -> str | dict[str, str]:
        """Return the text of the expression, or of each class's, for a saved result."""
        if self.distribution is not None:
            return dict(
                zip(self.distribution.component_names, map(_serialize_tree, self.distribution.trees), strict=True)
            )
        texts = list(map(_serialize_tree, self.build_mean_trees()))
        return dict(zip(self.classes, texts, strict=True)) if self.classes else texts[0]


def _serialize_tree(tree: Node) -> str:
    if isinstance(tree, Column):
        return tree.name
    tree, tables = extract_level_tables(expand_group_switches(tree), _MIN_TABULATED_LEVELS)
    tree = expand_block_products(tree)
    is_precise = any(isinstance(node, Call) and isinstance(node.op, SpecialForm) for node in walk_nodes(tree))
    text = f"{_PRECISE_PREFIX}{format_expression(tree)})" if is_precise else format_expression(tree)
    return f"{_TABLES_PREFIX}{json.dumps([text, tables])})" if tables else text


def restore_marked_trees(saved: Any, table: Table) -> Any:
    """Replace each text of a saved prediction that is precise or has tables with its tree. Others are unchanged."""
    if isinstance(saved, Mapping):
        return {key: restore_marked_trees(text, table) for key, text in saved.items()}
    is_marked = isinstance(saved, str) and saved.startswith((_PRECISE_PREFIX, _TABLES_PREFIX))
    if not is_marked or saved in table.column_names:
        return saved
    text, tables = _split_level_tables(saved) if saved.startswith(_TABLES_PREFIX) else (saved, {})
    is_precise = text.startswith(_PRECISE_PREFIX)
    tree = read_expression(text.removeprefix(_PRECISE_PREFIX).removesuffix(")") if is_precise else text, table)
    tree = insert_level_tables(tree, tables)
    return make_precise(expand_block_products(tree)) if is_precise else tree


def _split_level_tables(saved: str) -> tuple[str, dict[str, dict[str, float]]]:
    try:
        text, tables = json.loads(saved.removeprefix(_TABLES_PREFIX).removesuffix(")"))
        return str(text), {key: {level: float(value) for level, value in rows.items()} for key, rows in tables.items()}
    except ValueError, TypeError, AttributeError, OverflowError, RecursionError:
        raise InputError(
            _("The model in this saved result is damaged: an expression is malformed. Fit the model again.")
        ) from None


def _parse_saved_tree(text: str, table: Table) -> Node:
    restored = restore_marked_trees(text, table)
    return read_expression(restored, table) if isinstance(restored, str) else restored


@runtime_checkable
class SupportsPrediction(Protocol):
    """A candidate that builds its own prediction. A result registers an `as_prediction` operation instead."""

    def as_prediction(
        self, name: str, bound_objective: BoundObjective, unit: str | None, actual: Node
    ) -> Prediction: ...


def is_model(candidate: Any, table: Table) -> bool:
    """Return whether `candidate` is the text of an unfitted model, such as `y ~ x`."""
    if not isinstance(candidate, str) or find_name(candidate, table.column_names):
        return False
    if not re.search("[=~＝～]", candidate):  # such as a list of ensemble members, which is no expression
        return False
    tree = parse_expression(candidate)
    return isinstance(tree, Call) and tree.op in ("=", "~")


def build_prediction(
    candidate: Any, name: str, bound_objective: BoundObjective, unit: str | None, actual: Node
) -> Prediction:
    """Convert a user's candidate. Predicted numbers are converted to `unit`, which is that of the outcome."""
    if isinstance(candidate, Prediction):
        return candidate
    if isinstance(candidate, ForecastColumns):
        candidate = candidate.select_for(bound_objective.loss, name)
    if bound_objective.loss.is_distribution:
        if isinstance(candidate, Score) and not candidate.objective.units:
            candidate = candidate.predicted
        distribution = read_distribution(
            _split_columns(candidate, bound_objective.table) or candidate, name, bound_objective, unit
        )
        return Prediction(name, (distribution.build_center(),), distribution=distribution)
    if not isinstance(candidate, str) and isinstance(candidate, SupportsPrediction):  # A protocol test is slow.
        return candidate.as_prediction(name, bound_objective, unit, actual)
    if isinstance(candidate, BaseResult):
        if "as_prediction" not in candidate._operations:
            raise InputError(
                _(
                    "{name} is a result of kind {kind}, which makes no predictions. Pass a fit or a score.",
                    name=name,
                    kind=candidate.kind,
                )
            )
        prediction: Prediction = candidate._dispatch("as_prediction", name, bound_objective, unit, actual)
        return prediction
    if is_model(candidate, bound_objective.table):
        raise InputError(
            _(
                "{text} is a model still to be fitted. Pass its fit, or evaluate it on held-out records with risk.",
                text=candidate,
            )
        )
    if len(columns := _split_columns(candidate, bound_objective.table)) > 1:
        candidate = _match_columns_to_classes(columns, name, bound_objective, actual)
    if isinstance(candidate, Mapping):
        return _build_class_prediction(candidate, name, bound_objective)
    tree = bound_objective.resolve_expression(candidate, name)
    if bound_objective.loss.predicts == "number":
        tree = bound_objective.convert_to_unit(tree, unit)[0]
    elif bound_objective.loss.predicts == "probability" or _has_probability_threshold(bound_objective):
        tree = _convert_to_probability(tree, bound_objective)
    else:
        tree = bound_objective.convert_to_unit(tree, None)[0]
    return Prediction(name, (tree,))


def _has_probability_threshold(bound_objective: BoundObjective) -> bool:
    """False in a threshold search, which replaces the loss and keeps its scores in their own unit."""
    return (
        isinstance(bound_objective.loss, LabelLoss) and bound_objective.loss == bound_objective.objective.loss_function
    )


def _split_columns(candidate: Any, table: Table) -> dict[Any, Any]:
    """Return the columns of a block, a data frame or a 2-D array, by name or index. Other candidates have none."""
    if isinstance(candidate, str):
        return {column: column for column in table.matrices.get(candidate, ())}
    is_nested = isinstance(candidate, list | tuple) and candidate and isinstance(candidate[0], list | tuple)
    if is_nested:
        candidate = np.array(candidate, dtype=object)
    if len(getattr(candidate, "shape", ())) != 2:
        return {}
    if detect_library(candidate):
        return {key: candidate[key] for key in getattr(candidate, "column_names", candidate.columns)}
    return dict(enumerate((candidate if np.ma.isMaskedArray(candidate) else np.asarray(candidate)).T))


def _match_columns_to_classes(
    columns: dict[Any, Any], name: str, bound_objective: BoundObjective, actual: Node
) -> dict[Any, Any]:
    """Key the columns by class: by name if they are named after the classes, and otherwise in sorted class order."""
    if not bound_objective.loss.is_classification or not isinstance(actual, Column):
        raise InputError(
            _(
                "{name} has {count} columns. Pass one column, or class probabilities with a classification loss and "
                "a column of labels.",
                name=name,
                count=len(columns),
            )
        )
    levels = find_levels(bound_objective, [actual.name])[actual.name]
    if columns.keys() >= set(levels):
        return columns
    # Libraries disagree on the order of a categorical with its own order, and of numbers that are stored as text.
    is_text = bound_objective.table.get_column_kind(actual.name) == "text"
    if len(levels) != len(columns) or levels != sort_levels(levels) or (is_text and levels != sorted(levels)):
        raise InputError(
            _(
                "The class of each of the {count} columns of {name} is ambiguous, since the outcome has the classes "
                "{classes}. Pass a mapping of each label to its column, as in dict(zip(labels, probabilities.T)).",
                name=name,
                count=len(columns),
                classes=format_list(levels, 20),
            )
        )
    return dict(zip(levels, columns.values(), strict=True))


def _build_class_prediction(columns: Mapping[Any, Any], name: str, bound_objective: BoundObjective) -> Prediction:
    classes = tuple(map(format_label, columns))
    if len(classes) < 2 or len(set(classes)) < len(classes):
        raise InputError(_("{name} needs a column of probabilities for each of two or more labels.", name=name))
    trees = (bound_objective.resolve_expression(column, f"{name}: {label}") for label, column in columns.items())
    return Prediction(name, tuple(_convert_to_probability(tree, bound_objective) for tree in trees), classes)


def _convert_to_probability(tree: Node, bound_objective: BoundObjective) -> Node:
    """Rescale a column that has a unit, such as percent."""
    if isinstance(tree, Column) and tree.name in bound_objective.units:
        return bound_objective.convert_to_unit(tree, "dimensionless")[0]
    return tree


def build_score_prediction(
    score: Score | Threshold, name: str, bound_objective: BoundObjective, unit: str | None, actual: Node
) -> Prediction:
    """Apply the saved expressions of a score to another table, which need not contain every label that they use."""
    if not isinstance(score.predicted, str):
        trees = {label: _parse_saved_tree(text, bound_objective.table) for label, text in score.predicted.items()}
        return _build_class_prediction(trees, name, bound_objective)
    check_column_is_restorable(score.predicted, bound_objective)
    tree = _parse_saved_tree(score.predicted, bound_objective.table)
    if not score.objective.units and isinstance(score, Score):  # a rule's score stays on the scale of its threshold
        return build_prediction(tree, name, bound_objective, unit, actual)
    if score.objective.units and bound_objective.objective.units not in (None, score.objective.units):
        raise InputError(
            _("{name} was scored with other units than this objective's. Pass its expression instead.", name=name)
        )
    return Prediction(name, (tree,))  # the saved expression already includes its unit conversions


def check_column_is_restorable(column: str, bound_objective: BoundObjective) -> None:
    """Reject a saved column that was passed as an array. Such a column is named in parentheses."""
    was_array = column.startswith("(") and column.endswith(")")
    if was_array and column not in (
        WEIGHTS_COLUMN,
        *SERIES_COLUMNS,
        *bound_objective.table.column_names,
        *bound_objective.table.derived_names,
    ):
        raise InputError(
            _(
                "{name} was not a column of the data, and its values are not saved with a result. Put it in a "
                "column, and compute the result again.",
                name=column[1:-1],
            )
        )

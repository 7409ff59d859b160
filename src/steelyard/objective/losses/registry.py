"""The registry of named losses, and the parser of a loss's name and settings."""

import math
from dataclasses import MISSING, fields
from fractions import Fraction
from functools import lru_cache
from typing import Any

from steelyard.errors import InputError, suggest_choices
from steelyard.expressions.ast import Call, Name, Node, NumberLiteral, StringLiteral, list_names
from steelyard.expressions.constraints import evaluate_number
from steelyard.expressions.parser import parse_expression
from steelyard.expressions.printer import format_expression
from steelyard.i18n import _, format_list
from steelyard.objective.call_settings import iter_settings, split_call
from steelyard.objective.losses import metrics
from steelyard.objective.losses.base import Loss
from steelyard.objective.losses.classification import Brier, LogLoss, MisclassificationCost, ZeroOne
from steelyard.objective.losses.clipped import ClippedLogLoss, build_log_loss
from steelyard.objective.losses.costs import CostMatrix, RecordCost
from steelyard.objective.losses.deviance import Gamma, Poisson, Tweedie
from steelyard.objective.losses.metrics import Metric
from steelyard.objective.losses.probabilistic import Crps, IntervalScore, Pinball
from steelyard.objective.losses.regression import (
    Absolute,
    AbsolutePercentage,
    Expectile,
    Huber,
    LogCosh,
    Quantile,
    Squared,
)
from steelyard.objective.losses.sample_metrics import SAMPLE_METRICS

# An entry also enrols the loss in the law tests, the command line's help and the table in docs/objective.md.
LOSSES: list[type[Loss]] = [
    Squared,
    Absolute,
    Quantile,
    Expectile,
    Huber,
    LogCosh,
    AbsolutePercentage,
    LogLoss,
    Poisson,
    Gamma,
    Tweedie,
    Brier,
    ZeroOne,
    MisclassificationCost,
]

DISTRIBUTION_LOSSES: list[type[Loss]] = [Pinball, IntervalScore, Crps]

METRICS: list[type[Metric]] = [
    metrics.SumSquaredError,
    metrics.MeanSquaredError,
    metrics.RootMeanSquaredError,
    metrics.MeanAbsoluteError,
    metrics.MeanAbsolutePercentageError,
    metrics.SymmetricMeanAbsolutePercentageError,
    metrics.WeightedAbsolutePercentageError,
    metrics.MeanAbsoluteScaledError,
    metrics.RootMeanSquaredScaledError,
    metrics.MeanLogLoss,
    *SAMPLE_METRICS,
]
# Names whose nearest spelling is a different metric.
_SYNONYMS = dict.fromkeys(("pr_auc", "auc_pr", "aucpr", "auprc", "ap"), "average_precision")


class CustomLoss(Loss):
    """A user-written expression in `actual`, `predicted` and columns. Its names are resolved for each table."""

    tree: Node
    name = "written"

    @property
    def custom_expression(self) -> Node:
        return self.tree

    def get_range(self, class_count: int = 2) -> tuple[float, float]:
        return -math.inf, math.inf


def format_signature(loss_class: type[Loss | Metric]) -> str:
    """Return the name with the positional settings and their defaults, as in `huber(d)` or `log(base=2)`."""
    settings = [
        setting.name if setting.default is MISSING else f"{setting.name}={setting.default}"
        for setting in fields(loss_class)
        if not setting.kw_only
    ]
    return f"{loss_class.name}({', '.join(settings)})" if settings else loss_class.name


@lru_cache(maxsize=256)
def read_loss(text: str) -> Loss:
    """Parse a named loss with its settings, or a user-written expression. For a metric, return its loss per record."""
    node = parse_expression(text)
    if "predicted" in list_names(node):
        return CustomLoss(node)
    if (metric := read_metric(text)) is not None:
        return metric.build_loss()
    name, arguments = split_call(node)
    classes_by_name = {loss_class.name: loss_class for loss_class in LOSSES + DISTRIBUTION_LOSSES}
    loss_class = classes_by_name.get(name.lower())
    if loss_class is None:
        choices = [*classes_by_name, *(metric_class.name for metric_class in METRICS)]
        raise InputError(
            _(
                "There is no loss {name}. {hint} A loss of your own is an expression in actual and predicted.",
                name=text,
                hint=suggest_choices(_SYNONYMS.get(name.lower(), name), choices),
            )
        )
    if loss_class is LogLoss:
        return build_log_loss(**_bind_settings(ClippedLogLoss, arguments, text))
    if loss_class is MisclassificationCost:
        return _read_cost(arguments, text)
    settings = _bind_settings(loss_class, arguments, text)
    for setting in fields(loss_class):
        if setting.default is MISSING and setting.name not in settings:
            example = f"{name}({setting.metadata.get('example', 0.9)})"
            raise InputError(
                _("{name} loss needs its setting {key}, as in {example}.", name=name, key=setting.name, example=example)
            )
    return loss_class(**settings)


@lru_cache(maxsize=256)
def read_metric(text: str) -> Metric | None:
    """Parse a named metric with its settings. Return None for any other text."""
    name, arguments = split_call(parse_expression(text))
    for metric_class in METRICS:
        if metric_class.name == name.lower():
            return metric_class(**_bind_settings(metric_class, arguments, text))
    return None


def _read_cost(arguments: tuple[Node, ...], text: str) -> Loss:
    """Parse two constant costs, costs in columns, or a matrix of entries `actual:predicted=cost`."""
    entries = []
    for argument in arguments:
        match argument:
            case Call("=", (Call(":", (actual, predicted)), cost)):
                entries.append((_read_label(actual), _read_label(predicted), _read_number(cost, text)))
    if entries and len(entries) == len(arguments):
        return CostMatrix(tuple(entries))
    settings: dict[str, Any] = _bind_settings(RecordCost, arguments, text)
    reads_columns = any(isinstance(value, Node) for value in settings.values())
    return RecordCost(**settings) if reads_columns else MisclassificationCost(**settings)


def _bind_settings(loss_class: type[Loss | Metric], arguments: tuple[Node, ...], text: str) -> dict[str, Any]:
    """Match positional and keyword arguments to the fields of the loss."""
    positional_names = [setting.name for setting in fields(loss_class) if not setting.kw_only]
    all_names = positional_names + [setting.name for setting in fields(loss_class) if setting.kw_only]

    def describe_error(argument: str) -> str:
        names = format_list(all_names) or "—"
        return _(
            "In {text}, {arg} is not a setting of this loss. It takes: {names}.", text=text, arg=argument, names=names
        )

    settings: dict[str, Any] = {}
    for key, value in iter_settings(arguments, all_names, len(positional_names), describe_error):
        if key in ("fp", "fn") and list_names(value):
            settings[key] = value
        else:
            settings[key] = _read_label(value) if key == "positive" else _read_number(value, text)
    return settings


def _read_label(node: Node) -> str:
    match node:
        case StringLiteral(label) | Name(label):
            return label
    return format_expression(node)


def _read_number(node: Node, text: str) -> Fraction:
    if isinstance(node, NumberLiteral):
        return node.value
    if node == Name("e"):
        return Fraction(math.e)
    if list_names(node) or isinstance(node, StringLiteral):
        raise InputError(_("In {text}, {arg} must be a number.", text=text, arg=format_expression(node)))
    return evaluate_number(node)

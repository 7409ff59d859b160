"""Digests that identify the objective and the records of a result."""

import json
from dataclasses import fields, replace
from typing import Any
lazy from hashlib import blake2b

from steelyard.data.table import Block, ColumnRequest
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset, evaluate_float_rows
from steelyard.execution.digest import format_digest, hash_rows
from steelyard.expressions.ast import Column, LabelTest, Node
from steelyard.expressions.parser import parse_expression
from steelyard.expressions.printer import format_expression
from steelyard.objective.objective import Objective
from steelyard.results.record import Record
lazy from steelyard.expressions.units import format_unit, parse_unit
lazy from steelyard.objective.penalties import read_penalty


class Fingerprint(Record):
    objective: str  # of the normalized objective, excluding its reason
    data: str  # of every column in use, independent of row order
    outcomes: str | None  # of the outcomes and weights only; equal for comparable results


def normalize_expression(text: str | None) -> str | None:
    """Return the canonical text of an expression, independent of whitespace and operator spelling."""
    if text is None:
        return None
    try:
        return format_expression(parse_expression(text))
    except InputError:  # a column name need not be a valid expression
        return text


def compute_objective_digest(
    objective: Objective, weights: str | None, outcome: str | None, penalty: str | None = None
) -> str:
    """The digest is saved, so the hashed JSON must stay the same within a format version."""
    loss = objective.loss_function
    encoded_loss: Any
    if loss.custom_expression is not None and not loss.is_classification:
        encoded_loss = format_expression(loss.custom_expression)
    else:
        encoded_loss = [loss.name, {field.name: getattr(loss, field.name) for field in fields(loss)}]
    units = {column: format_unit(parse_unit(unit)) for column, unit in (objective.units or {}).items()}
    content = [encoded_loss, outcome, normalize_expression(weights), objective.weight_kind, objective.aggregate, units]
    if objective.aggregator.is_ratio:
        content.append(repr(objective.metric))
    if penalty is not None:
        content.append([str(read_penalty(penalty)), read_penalty(penalty).is_tuned])
    return blake2b(json.dumps(content, sort_keys=True, default=_encode_setting).encode(), digest_size=8).hexdigest()


def _encode_setting(value: Any) -> str:
    return format_expression(value) if isinstance(value, Node) else str(value)


def sum_outcome_hashes(outcome: Node, block: Block) -> int:
    """Return the sum of the row hashes of the outcomes and weights, which merges by addition."""
    numbers = {"weight": block.get_weights()}
    labels: tuple[str, ...] = ()
    if isinstance(outcome, Column | LabelTest) and outcome.name not in block.numbers:
        labels = (outcome.name,)
    else:
        numbers["actual"] = evaluate_float_rows(outcome, block)
    return int(hash_rows(replace(block, numbers=numbers), ColumnRequest(tuple(numbers), labels))[0].sum())


def compute_outcome_digest(outcome: Node, dataset: Dataset) -> str:
    return format_digest(dataset.map_reduce(lambda block: sum_outcome_hashes(outcome, block)))

"""Validate the known standard uncertainties of a fit, and convert them to the unit of its outcome."""

from steelyard.data.table import Block
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset, build_request, evaluate_float_rows
from steelyard.expressions.ast import Node
from steelyard.expressions.units import get_conversion, have_same_dimension, parse_unit
from steelyard.i18n import _
from steelyard.objective.bound_objective import BoundObjective


def read_sigma_scale(bound_objective: BoundObjective, outcome_unit: str | None) -> float:
    """Validate `sigma`, and return the standard deviation of a record of weight 1 in the unit of the outcome."""
    sigma, loss = bound_objective.objective.sigma, bound_objective.loss
    if not loss.is_least_squares:
        raise InputError(
            _(
                'sigma needs squared loss, not {loss}. Use weights with weight_kind="precision" instead.',
                loss=bound_objective.objective.loss,
            )
        )
    if not isinstance(sigma, str):
        return 1.0
    tree = bound_objective.resolve_expression(sigma, "sigma")
    check_sigma_sign("sigma", tree, bound_objective)
    unit = bound_objective.infer_unit(tree)
    if unit is None or outcome_unit is None:
        return 1.0
    source, target = parse_unit(unit), parse_unit(outcome_unit)
    if not have_same_dimension(source, target) or bound_objective.convert_to_unit(tree, None)[0] != tree:
        raise InputError(
            _(
                "sigma={sigma} must be in a single unit that converts to the outcome's unit {unit}.",
                sigma=repr(sigma),
                unit=outcome_unit,
            )
        )
    return float(get_conversion(source, target)[0])


def check_sigma_sign(name: str, tree: Node, bound_objective: BoundObjective, *, allows_zero: bool = False) -> None:
    """Reject a sigma that is not positive. The weights 1/sigma² would hide its sign."""

    def check_block(block: Block) -> int:
        values = evaluate_float_rows(tree, block)
        if (is_invalid := values < 0 if allows_zero else values <= 0).any():
            index = is_invalid.argmax()
            raise InputError(
                _(
                    "{name} is {value} in row {row}. A standard uncertainty must be greater than 0.",
                    name=name,
                    value=f"{values[index]:g}",
                    row=block.format_row(index),
                )
            )
        return 0

    if (request := build_request(tree)).numbers or request.labels:
        Dataset(bound_objective.table, request, None, bound_objective.options).without_digest().map_reduce(check_block)

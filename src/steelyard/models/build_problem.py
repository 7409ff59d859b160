"""Build the design and the problem of a model that is linear in its parameters."""

from collections.abc import Callable

from steelyard.data.table import Array, Block
from steelyard.design.terms import Design
from steelyard.execution.dataset import Dataset, build_request, evaluate_finite_rows
from steelyard.models.specification import FitSpecification
from steelyard.objective.losses.base import Loss
from steelyard.objective.losses.classification import LogLoss
from steelyard.problems.linear_problem import LinearProblem
from steelyard.scoring.classes import encode_classes
lazy from steelyard.objective.losses.softmax import Softmax


def bind_outcomes(specification: FitSpecification) -> tuple[Loss, Callable[[Block], Array]]:
    """Return the loss of the linear predictor, and a function that gives a block's outcomes as that loss takes them.

    The outcomes are not checked against the loss's domain, which a problem does once, in its first pass.
    """
    model, loss = specification.model, specification.bound_objective.loss
    outcome, classes = model.outcome, model.classes
    if classes:
        assert isinstance(loss, LogLoss)
        loss = Softmax(loss.base)

    def evaluate_actual(block: Block) -> Array:
        if classes:
            return encode_classes(block, build_request(outcome).numbers[0], classes)
        return evaluate_finite_rows(outcome, block)

    return loss, evaluate_actual


def build_problem(specification: FitSpecification, dataset: Dataset, design: Design) -> LinearProblem:
    """Combine `design` with the specification's outcome, loss and constraints."""
    model, (loss, evaluate_actual) = specification.model, bind_outcomes(specification)
    return LinearProblem(
        dataset, design, model.outcome, evaluate_actual, loss, specification.constraint_rows, len(model.predictors)
    )

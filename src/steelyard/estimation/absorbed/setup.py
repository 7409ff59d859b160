"""What fitting and verifying a model with absorbed categories share."""

from collections.abc import Sequence

from steelyard.certificates.absorbed import is_recession_direction
from steelyard.data.table import Array
from steelyard.execution.dataset import Dataset
from steelyard.models.build_problem import bind_outcomes
from steelyard.models.specification import FitSpecification
from steelyard.objective.losses.base import SmoothLoss
from steelyard.problems.absorbed import AbsorbedProblem
from steelyard.results.fit import FitStatus


def build_absorbed_problem(specification: FitSpecification, dataset: Dataset) -> AbsorbedProblem:
    loss, get_outcomes = bind_outcomes(specification)
    assert isinstance(loss, SmoothLoss)
    model = specification.model
    return AbsorbedProblem(dataset, specification.model.design, model.absorbed, model.outcome, get_outcomes, loss)


def exclude_separated_rows(problem: AbsorbedProblem, directions: Sequence[Array]) -> bool:
    """Give no weight to the rows whose loss tends to 0 along `directions`. Return False if any other row moves."""
    if not is_recession_direction(problem, directions):
        return False
    problem.is_active = problem.compute_row_changes(directions) == 0
    return True


def get_proved_status(problem: AbsorbedProblem) -> FitStatus:
    """With separated rows the bound is one on the infimum, which no finite effects reach."""
    return "optimal" if problem.is_active is None or problem.is_active.all() else "not_attained"

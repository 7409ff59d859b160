import pytest

import steelyard as sy
from steelyard.models.model import read_model
from steelyard.objective.bound_objective import BoundObjective


@pytest.fixture
def parse_model():
    """Return a function that reads a model as `fit` does. `data` may be a comma-separated list of column names."""

    def parse(data, text, params=None, reserved_columns=(), **objective_arguments):
        if isinstance(data, str):
            data = {name: [1.0, 2.0] for name in data.split(",")}
        return read_model(text, BoundObjective(data, sy.Objective(**objective_arguments), {}), params, reserved_columns)

    return parse

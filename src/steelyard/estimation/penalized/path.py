"""Fit a path of strengths, and build its result."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from steelyard.errors import InputError
from steelyard.estimation.build_result import build_fit
from steelyard.estimation.penalized.fit import find_optima
from steelyard.estimation.penalized.setup import PenalizedSetup
from steelyard.estimation.penalized.solve import Optimum, build_checked_solution, build_solution
from steelyard.estimation.penalized.tuning import choose_strengths, cross_validate_strengths
from steelyard.execution.blas import single_threaded_blas
from steelyard.execution.dataset import Dataset
from steelyard.expressions.printer import format_expression
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import Message, _
from steelyard.models.specification import FitSpecification
from steelyard.results.fit import Fit
from steelyard.results.fit_path import FitPath, PathPoint
from steelyard.results.record import lazy_field, to_json_types
from steelyard.results.result import encode_message
from steelyard.results.statement import build_common_fields
lazy from steelyard.estimation.feasibility import prove_infeasibility
lazy from steelyard.results.saved import MALFORMED_FILE_ERRORS, decode_result

DEFAULT_STRENGTH_COUNT = 100
_MAX_TRACES = 30
_MAX_SAVED_COEFFICIENTS = 500_000  # of the path of a tuned fit, which would otherwise make the fit too large to load


class _SolvedPath(FrozenDataclass):
    specification: FitSpecification
    dataset: Dataset
    setup: PenalizedSetup
    optima: list[Optimum]

    def build_fit(self, index: int) -> Fit:
        """Return the fit whose objective states the strength at `index`."""
        optimum, bound_objective = self.optima[index], copy(self.specification.bound_objective)
        penalty = str(self.setup.penalty.with_strength(optimum.strength))
        bound_objective.objective = bound_objective.objective.replace(penalty=penalty)
        specification = replace(self.specification, bound_objective=bound_objective)
        solution = build_solution(specification, self.setup, optimum)
        solution.extra_fields["strength"] = optimum.strength
        return build_fit(specification, self.dataset, solution)

    def build_traces(self) -> dict[str, list[float]]:
        setup, coordinates = self.setup, self.setup.layout.coordinates
        scales = np.tile(setup.scales * setup.layout.selections.any(axis=0), setup.problem.output_count)
        effects = np.zeros(len(scales))
        for optimum in self.optima:
            effects[optimum.indices] += np.abs(optimum.values) * scales[optimum.indices]
        largest = np.argsort(-effects[coordinates], kind="stable")[: min(_MAX_TRACES, np.count_nonzero(effects))]
        shown = coordinates[largest]
        traces = np.array([optimum.get_point(len(scales))[shown] * scales[shown] for optimum in self.optima])
        return {
            self.specification.model.params[index]: trace
            for index, trace in zip(largest, traces.T.tolist(), strict=True)
        }


def solve_path(
    specification: FitSpecification, dataset: Dataset, strengths: int | Sequence[float], saves_all: bool = True
) -> FitPath:
    """Solve at the given strengths, or at that many default ones. A strength of `cv` also scores each."""
    with single_threaded_blas(dataset.table.row_count):
        setup, start = PenalizedSetup(specification, dataset), None
        if isinstance(strengths, int):
            strengths, start = choose_strengths(setup, strengths)
        decreasing = sorted(set(strengths), reverse=True)
        positions = np.searchsorted(-np.array(decreasing), -np.array(strengths)).tolist()
        optima = find_optima(setup, decreasing, start)
        is_infeasible = bool(setup.constraint_rows) and not optima[0].bound.is_attained
        is_infeasible = is_infeasible and prove_infeasibility(specification) is not None
        held_out = None
        if setup.penalty.is_tuned and not is_infeasible:
            held_out = cross_validate_strengths(specification, dataset, setup.problem, decreasing)
    solved = _SolvedPath(specification, dataset, setup, [optima[position] for position in positions])
    bounds, model = [optimum.bound for optimum in solved.optima], specification.model
    values = [bound.total / setup.denominator if bound.is_attained else None for bound in bounds]
    is_penalized = np.tile(setup.layout.selections.any(axis=0), setup.problem.output_count)
    nonzero_counts = [int(np.count_nonzero(is_penalized[optimum.indices])) for optimum in solved.optima]
    has_points = saves_all or sum(nonzero_counts) <= _MAX_SAVED_COEFFICIENTS
    objective = specification.bound_objective.objective
    outcome = format_expression(model.outcome) if model.has_transformed_outcome else None
    path: FitPath = FitPath(
        **build_common_fields(dataset, objective, outcome, includes_penalty=True),
        unit=objective.get_value_unit(model.outcome_unit),
        scope=_("An optimal fit has the least value at its own strength. Values do not rank the strengths."),
        model=model.text,
        strengths=list(strengths),
        statuses=["infeasible" if is_infeasible else "optimal" if bound.is_optimal else "unproved" for bound in bounds],
        values=values,
        gaps=[
            None if value is None else value - bound.lower / setup.denominator
            for value, bound in zip(values, bounds, strict=True)
        ],
        nonzero_counts=nonzero_counts,
        traces=lazy_field(solved.build_traces),
        held_out=held_out and [held_out.values[position] for position in positions],
        best_index=held_out and positions.index(int(np.argmin(held_out.values))),
        folds=held_out and held_out.fold_count,
        seed=held_out and specification.seed,
        points=lazy_field(lambda: _encode_points(solved) if has_points else None),
        base_fit=lazy_field(lambda: _encode_base_fit(solved) if has_points else None),
    )
    return path._attach_source(solved, specification.bound_objective.table.paths)


def fit_tuned(specification: FitSpecification, dataset: Dataset) -> Fit:
    """Return the fit at the strength whose held-out loss is least."""
    path = solve_path(specification, dataset, DEFAULT_STRENGTH_COUNT, saves_all=False)
    solved: _SolvedPath = path._get_source()
    optimum = solved.optima[path.best_index or 0]
    solution = build_checked_solution(specification, solved.setup, optimum)
    solution.extra_fields |= {"strength": optimum.strength, "path": path}
    if path.best_index == len(path.strengths) - 1:
        solution.notes.append(
            _("The weakest penalty tried is the best. Try weaker ones with fit_path, or fit without a penalty.")
        )
    return build_fit(specification, dataset, solution)


_POINT_FIELDS = (
    *("status", "objective", "fingerprint", "scope", "strength", "value", "loss_value", "penalty_value"),
    *("lower_bound", "gap", "certificate", "constraints", "derived", "centered"),
)


def _encode_points(solved: _SolvedPath) -> list[PathPoint]:
    points = []
    for fit in map(solved.build_fit, range(len(solved.optima))):
        precise = fit.precise_params and {
            name: value for name, value in fit.precise_params.items() if value != float(value)
        }
        params = fit.params and {name: value for name, value in fit.params.items() if value}
        changes = {name: fit[name] for name in _POINT_FIELDS}
        points.append(PathPoint(params=params, precise_params=precise, changes=changes))
    return points


def _encode_base_fit(solved: _SolvedPath) -> Any:
    return solved.build_fit(0)._replace(largest=[], notes=[], params=None, precise_params=None).to_dict()


def get_path_fit(path: FitPath, index: int) -> Fit:
    if path._has_data:
        solved: _SolvedPath = path._get_source()
        return solved.build_fit(index)
    assert path.points is not None
    point = path.points[index]
    messages: dict[str, Message] = {}
    try:
        content = path.base_fit | to_json_types(point.changes, messages)
        if point.params is not None:
            content["params"] = params = dict.fromkeys(content["model"]["parameters"], 0.0) | point.params
            if point.precise_params:
                precise_params = {name: Fraction(value) for name, value in params.items()} | point.precise_params
                content["precise_params"] = to_json_types(precise_params)
        content["wording"] = [*content["wording"], *map(encode_message, messages.values())]
        fit = decode_result(content)
        assert isinstance(fit, Fit)
    except (*MALFORMED_FILE_ERRORS, AssertionError):
        raise InputError(_("The fits in this saved path are damaged. Fit the path again.")) from None
    return fit._add_input_paths(*path._input_paths)

"""Decide whether one fitted model is a special case of another.

It is if the full model reproduces the reduced fit's predictions, and its tangent space there contains the reduced
model's. A covariance factor F spans the directions that a fit's constraints allow, so the parameters are θ̂ + F·z.
"""

import re
from copy import copy

import numpy as np
lazy from scipy.linalg import orth
lazy from scipy.optimize import least_squares

from steelyard.data.columns import parse_numeric_label
from steelyard.data.table import Array, Block, Labels
from steelyard.design.sampling import sample_records
from steelyard.errors import InputError
from steelyard.execution.dataset import build_request
from steelyard.expressions.ast import ONE, LabelTest, Node, walk_nodes
from steelyard.expressions.evaluate import broadcast_to_rows, evaluate
from steelyard.expressions.linear import extract_linear_form
from steelyard.expressions.serialization import decode_tree
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, join_messages
from steelyard.models.absorbed_terms import restore_categories
from steelyard.models.prediction import build_gradient_trees, evaluate_gradients, get_fitted_params, resolve_saved_tree
from steelyard.results.fit import Fit
from steelyard.tolerances import NESTING_TOLERANCE

_MIN_PROBE_ROWS, _PROBE_ROWS_PER_PARAMETER = 2_000, 20
_PROBE_LOG10_RANGE = (-3, 6)
_RANDOM_START_COUNT = 8


class _ProbedModel(FrozenDataclass):
    fit: Fit
    predictors: list[Node]
    block: Block

    @property
    def estimates(self) -> Array:
        return np.array([*get_fitted_params(self.fit).values()])

    def predict(self, point: Array) -> Array:
        params = dict(zip(self.fit.model.parameters, point, strict=True))
        return np.hstack(
            [broadcast_to_rows(evaluate(tree, self.block, params), len(self.block)) for tree in self.predictors]
        )

    def compute_tangents(self, point: Array) -> Array:
        names = self.fit.model.parameters
        params = dict(zip(names, point, strict=True))
        jacobians = [
            evaluate_gradients(build_gradient_trees(tree, names), params, self.block) for tree in self.predictors
        ]
        return np.asarray(np.vstack(jacobians) @ np.array(self.fit.uncertainty.factor))


def check_nesting(reduced: Fit, full: Fit) -> bool:
    """Raise `InputError` unless `reduced` is nested in `full`. Return whether `full` is identified where they agree."""
    fits = reduced, full
    predictors = [[decode_tree(tree) for tree in fit.model.predictors] for fit in fits]
    if full._has_data:
        bound_objective = copy(full._get_source()[0])
        restore_categories(bound_objective, reduced.model.absorbed)
        request = reduced.data._build_request(bound_objective.table)._replace(exact=reduced._is_exact)
        if bound_objective.open_dataset(request).counts.digest != reduced.data.digest:
            requirement = _("compare_nested needs two fits to the same records under the same objective.")
            raise InputError(join_messages([requirement, _("The input columns have different values.")]))
    if _is_nested_by_structure(reduced, full, predictors[0][0], predictors[1][0]):
        return len(reduced.undetermined) <= len(full.undetermined)
    is_comparable = reduced.model.link == full.model.link and reduced.model.classes == full.model.classes
    if is_comparable and not any(fit.model.blocks or fit.model.absorbed for fit in fits):  # trees omit these terms
        row_count = max(_MIN_PROBE_ROWS, _PROBE_ROWS_PER_PARAMETER * len(full.model.parameters))
        if full._has_data:
            predictors = [
                [resolve_saved_tree(tree, fit, bound_objective) for tree in trees]
                for fit, trees in zip(fits, predictors, strict=True)
            ]
            request = build_request(*predictors[0], *predictors[1]) | full._get_source()[1].request
            block = sample_records(bound_objective.open_dataset(request), row_count / full.n)
        else:
            block = _draw_inputs(fits, [*predictors[0], *predictors[1]], row_count)
        tangents = _match_model(_ProbedModel(reduced, predictors[0], block), _ProbedModel(full, predictors[1], block))
        if tangents is not None:
            return full.model.linear or bool(np.linalg.cond(tangents) < 1 / NESTING_TOLERANCE)
    problem = _(
        "{reduced} was not found to be a special case of {full}. Write it as the full model with a constraint or a "
        "shared parameter, or compare the two by cross-validation, with risk.",
        reduced=reduced.model.text,
        full=full.model.text,
    )
    hint = _("If they are nested only on their own records, load the full fit with sy.load(path, data).")
    raise InputError(problem if full._has_data else join_messages([problem, hint]))


def _is_nested_by_structure(reduced: Fit, full: Fit, reduced_tree: Node, full_tree: Node) -> bool:
    """Recognise a subset of a linear model's terms, and one equation with more shared or constrained parameters."""
    reduced_constraints, full_constraints = ({one.text for one in fit.constraints} for fit in (reduced, full))
    if reduced.model.link != full.model.link or not full_constraints <= reduced_constraints:
        return False
    if not set(reduced.model.absorbed) <= set(absorbed := full.model.absorbed):
        return False
    if not full_constraints and reduced.model.linear and full.model.linear:
        small = extract_linear_form(reduced_tree, set(reduced.model.parameters))
        large = extract_linear_form(full_tree, set(full.model.parameters))
        if small and large and small.offset == large.offset:
            extra_columns = {*small.coefficients.values()} - {
                *large.coefficients.values(),
                *([ONE] if absorbed else []),
            }
            if all(isinstance(column, LabelTest) and column.name in absorbed for column in extra_columns):
                return True

    def split_subscripts(fit: Fit) -> tuple[str, list[str | None]]:
        text, columns = fit.model.text, fit.model.group_columns or dict.fromkeys(fit.model.parameters)
        for name in filter(columns.get, columns):
            text = text.replace(name, name.partition("[")[0])
        return re.sub(r"\s", "", text), list(columns.values())

    (reduced_text, reduced_columns), (full_text, full_columns) = split_subscripts(reduced), split_subscripts(full)
    is_same_equation = (
        reduced_text == full_text and len(reduced_columns) == len(full_columns) and not full.model.formula
    )
    return is_same_equation and all(
        one in (None, other) for one, other in zip(reduced_columns, full_columns, strict=True)
    )


def _draw_inputs(fits: tuple[Fit, Fit], trees: list[Node], row_count: int) -> Block:
    """Return random inputs for fits without data: in the saved range if any, or else of every magnitude."""
    random, request, block = np.random.default_rng(0), build_request(*trees), Block(range(row_count))
    tests = [node for tree in trees for node in walk_nodes(tree) if isinstance(node, LabelTest)]
    for name in request.labels:
        saved_levels = [level for fit in fits for level in fit.model.levels.get(name, ())]
        levels = sorted({*saved_levels, *(test.label for test in tests if test.name == name)})
        levels += [] if saved_levels else ["\0", "\1"]  # stand for the labels that no tree names
        block.labels[name] = Labels(random.integers(len(levels), size=row_count), tuple(levels))
    ranges = {one.column: (one.low, one.high) for fit in fits if (one := fit.calibration) is not None}
    for name in request.numbers:
        if name in block.labels:  # as in y ~ x against y ~ C(x)
            values = np.array([parse_numeric_label(level) for level in block.labels[name].levels], dtype=float)
            block.numbers[name] = values[block.labels[name].codes]
        elif name in ranges:
            low, high = ranges[name]
            block.numbers[name] = low + (high - low) * random.random(row_count) ** 3
        else:
            signs = random.choice([-1, 1], row_count) if fits[1].model.linear else 1
            block.numbers[name] = signs * 10 ** random.uniform(*_PROBE_LOG10_RANGE, row_count)
    return block


def _match_model(reduced: _ProbedModel, full: _ProbedModel) -> Array | None:
    """Return the full model's tangents where it equals the reduced one, or None if no such point is found."""
    targets, reduced_tangents = reduced.predict(reduced.estimates), reduced.compute_tangents(reduced.estimates)
    # Each row is scaled by its standard errors, so that no magnitude of the inputs dominates.
    scales = np.linalg.norm(np.hstack([reduced_tangents, full.compute_tangents(full.estimates)]), axis=1)
    scales += NESTING_TOLERANCE * np.abs(targets)
    rows = np.flatnonzero(np.isfinite(scales) & (scales > 0))
    factor, scales = np.array(full.fit.uncertainty.factor), scales[rows]
    reduced_tangents = reduced_tangents[rows] / scales[:, None]
    if not len(rows) or (
        not full.fit._has_data and np.linalg.matrix_rank(reduced_tangents) < reduced_tangents.shape[1]
    ):
        return None

    def compute_residuals(offsets: Array) -> Array:
        return np.asarray((full.predict(full.estimates + factor @ offsets) - targets)[rows] / scales)

    def compute_jacobian(offsets: Array) -> Array:
        tangents = full.compute_tangents(full.estimates + factor @ offsets)
        return np.asarray(np.nan_to_num(tangents[rows] / scales[:, None]))

    for start in _generate_starts(reduced.fit, full.fit, factor):
        if not np.isfinite(compute_residuals(start)).all():
            continue
        offsets = least_squares(compute_residuals, start, compute_jacobian, max_nfev=100, gtol=1e-14, xtol=1e-14).x
        tangents = compute_jacobian(offsets)
        basis = orth(tangents)
        outside = reduced_tangents - basis @ (basis.T @ reduced_tangents)
        is_tangent = np.linalg.norm(outside) <= NESTING_TOLERANCE * np.linalg.norm(reduced_tangents)
        if is_tangent and np.abs(compute_residuals(offsets)).max() <= NESTING_TOLERANCE:
            return tangents
        if full.fit.model.linear:
            break
    return None


def _generate_starts(reduced: Fit, full: Fit, factor: Array) -> list[Array]:
    """Return offsets z: to the reduced fit's values of the same names, to the full fit, and at random."""
    values, estimates = get_fitted_params(reduced), get_fitted_params(full)
    changes = [values.get(name, values.get(name.partition("[")[0], value)) - value for name, value in estimates.items()]
    norms = np.linalg.norm(factor, axis=1)
    is_free = norms > 0
    matching = np.linalg.lstsq(factor[is_free] / norms[is_free, None], np.array(changes)[is_free] / norms[is_free])[0]
    return [matching, 0 * matching, *3 * np.random.default_rng(0).standard_normal((_RANDOM_START_COUNT, len(matching)))]

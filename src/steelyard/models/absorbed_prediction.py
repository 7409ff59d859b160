"""Predict with absorbed categories, and tabulate their effects."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
lazy import polars as pl

from steelyard.data.table import Block, ColumnRequest
from steelyard.errors import InputError
from steelyard.execution.dataset import build_request
from steelyard.expressions.ast import ZERO, LabelTest, Node, NumberLiteral, make_product, make_sum
from steelyard.expressions.block_products import make_block_product
from steelyard.expressions.evaluate import evaluate
from steelyard.expressions.level_index import LevelIndex
from steelyard.expressions.linear import extract_linear_form
from steelyard.formatting import escape_unencodable
from steelyard.i18n import _
from steelyard.models.absorbed_terms import restore_categories
from steelyard.models.prediction_errors import build_inestimable_error, build_unseen_level_error
from steelyard.objective.bound_objective import BoundObjective
from steelyard.results.fit import Fit
from steelyard.scoring.classes import sort_levels
from steelyard.scoring.prediction import INFINITE_ETA, Prediction


def build_effect_sum(indexes: dict[str, LevelIndex], effects: Iterable[Any]) -> Node:
    """Return the tree of the sum of one effect from each category."""
    pairs = zip(indexes.items(), effects, strict=True)
    return make_sum(make_block_product(LabelTest(name, ""), values, index) for (name, index), values in pairs)


def build_centered_sum(columns: Sequence[Node], origin: Iterable[float], slopes: Iterable[float]) -> Node:
    return make_sum(
        make_product(NumberLiteral(Fraction(slope)), make_sum([column, NumberLiteral(-Fraction(center))]))
        for column, center, slope in zip(columns, origin, slopes, strict=True)
    )


def subtract_level_origins(columns: Sequence[Node], name: str, index: LevelIndex, origins: Iterable[Any]) -> list[Node]:
    """`origins` has, for each of `columns`, a value for each level of the category `name`."""
    pairs = zip(columns, origins, strict=True)
    return [make_sum([column, build_effect_sum({name: index}, [np.negative(values)])]) for column, values in pairs]


def add_absorbed_effects(
    prediction: Prediction, predictor: Node, fit: Fit, bound_objective: BoundObjective
) -> Prediction:
    """Complete the `prediction` of the other terms. `predictor` is their tree, with its parameters unbound."""
    absorbed, form = fit.absorbed, extract_linear_form(predictor, set(fit.model.parameters))
    if form is None or absorbed is None or fit.params is None:
        raise InputError(
            _("The model in this saved result is damaged: an expression is malformed. Fit the model again.")
        )
    categories, columns = absorbed.categories, [form.coefficients.get(name, ZERO) for name in fit.params]
    names = restore_categories(bound_objective, (category.name for category in categories))
    indexes = {name: LevelIndex(category.levels) for name, category in zip(names, categories, strict=True)}
    for name, category in zip(names, categories, strict=True):
        if category.origins is not None:
            columns = subtract_level_origins(columns, name, indexes[name], category.origins)
    direction: Node = ZERO
    null_combination: Node = ZERO
    component_difference: Node = ZERO
    if absorbed.separated_count:
        direction = build_effect_sum(indexes, (category.directions for category in categories))
    if absorbed.null_slopes is not None:
        null_effects = build_effect_sum(indexes, (category.null_effects for category in categories))
        null_combination = make_sum([build_centered_sum(columns, absorbed.origin, absorbed.null_slopes), null_effects])
    if absorbed.component_count > 1:
        components = np.array(categories[0].components), -np.array(categories[1].components)
        component_difference = build_effect_sum(dict(list(indexes.items())[:2]), components)
    validate_terms, tolerance = prediction.validator, absorbed.null_tolerance
    dependent_names = [*fit.dependent, *indexes]

    def validate_block(block: Block) -> None:
        if validate_terms is not None:
            validate_terms(block)
        for name, index in indexes.items():
            if (is_unseen := index.encode(block.labels[name]) < 0).any():
                raise build_unseen_level_error(block, is_unseen, name, block.labels[name], index.levels)
        if np.any(is_disconnected := evaluate(component_difference, block) != 0):
            first, second = list(indexes)[:2]
            raise InputError(
                _(
                    "Row {row} has no prediction: no fitted records connect its {first} with its {second}, so the sum "
                    "of their effects is undetermined. Leave that row out, or fit records that connect them.",
                    row=block.format_row(is_disconnected.argmax()),
                    first=first,
                    second=second,
                )
            )
        is_inestimable = (np.abs(evaluate(null_combination, block)) > tolerance) & (evaluate(direction, block) == 0)
        if np.any(is_inestimable):
            raise build_inestimable_error(block, is_inestimable, dependent_names)

    terms = [
        build_centered_sum(columns, absorbed.origin, fit.params.values()),
        form.offset,
        build_effect_sum(indexes, (category.effects for category in categories)),
        NumberLiteral(Fraction(absorbed.constant)),
        make_product(NumberLiteral(Fraction(INFINITE_ETA)), direction),
    ]
    request = prediction.validator_request | build_request(predictor) | ColumnRequest(labels=tuple(indexes))
    return replace(prediction, trees=(make_sum(terms),), validator=validate_block, validator_request=request)


def build_effects_table(fit: Fit) -> pl.DataFrame | None:
    """The largest category takes the constant. In each component, the first level of every other has the effect 0."""
    absorbed = fit.absorbed
    if absorbed is None or fit.params is None:
        return None
    shifts = np.full(absorbed.component_count, absorbed.constant - np.dot(absorbed.origin, list(fit.params.values())))
    frames = {}
    for category in reversed(absorbed.categories):
        levels = sort_levels(category.levels)
        order = list(map({level: code for code, level in enumerate(category.levels)}.__getitem__, levels))
        effects = np.array(category.effects)[order]
        if category.origins is not None:
            effects -= np.dot(list(fit.params.values()), category.origins)[order]
        components = np.array(category.components or [0] * len(order))[order]
        directions = np.array(category.directions or [0] * len(order))[order]
        if category is absorbed.categories[0]:
            effects += shifts[components]
        else:
            finite_first = np.argsort(directions != 0, kind="stable")
            present, indices = np.unique(components[finite_first], return_index=True)
            references = np.zeros(len(shifts))
            references[present] = effects[finite_first[indices]]
            effects -= references[components]
            shifts += references if category.components else references[0]
        frames[category.name] = pl.DataFrame(
            {
                "category": pl.repeat(escape_unencodable(category.name), len(levels), eager=True),
                "level": list(map(escape_unencodable, levels)),
                "effect": np.where(directions == 0, effects, np.copysign(np.inf, directions)),
                "component": pl.Series(components if category.components else [None] * len(levels), dtype=pl.Int64),
            }
        )
    return pl.concat(frames[name] for name in fit.model.absorbed)

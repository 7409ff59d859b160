"""Reuse a resolved model for tables with the same columns, since a loop often refits one model to small tables."""

from collections.abc import Collection, Hashable, Sequence

from steelyard.models.model import Model, read_model
from steelyard.objective.bound_objective import BoundObjective

_MAX_MODELS = 64
_MAX_COLUMNS = 256

# Each model, with the kind of every column that it mentions.
_models: dict[Hashable, tuple[Model, dict[str, str]]] = {}


def read_model_cached(
    text: str,
    bound_objective: BoundObjective,
    params: Sequence[str] | None,
    reserved_columns: Collection[str],
    *,
    is_saved: bool,
    saved_knots: dict[str, list[float]] | None,
) -> Model:
    """As `read_model`. A model is kept only if it follows from the names and kinds of the columns, not their values."""
    table = bound_objective.table
    key = None if params is not None or saved_knots else _build_key(text, bound_objective, reserved_columns, is_saved)
    if (entry := _models.get(key)) is not None:
        model, kinds = entry
        if [*map(table.get_column_kind, kinds)] == [*kinds.values()]:
            return model
    model = read_model(text, bound_objective, params, reserved_columns, is_saved=is_saved, saved_knots=saved_knots)
    if key is None or model.request.labels or model.knots or model.date_levels:
        return model
    if len(_models) >= _MAX_MODELS:
        _models.clear()
    names = [name for name in (*model.request.numbers, *model.columns.values()) if name not in table.matrices]
    _models[key] = model, {name: table.get_column_kind(name) for name in names}
    return model


def _build_key(
    text: str, bound_objective: BoundObjective, reserved_columns: Collection[str], is_saved: bool
) -> Hashable | None:
    """Return None if the table is not small, or if the objective has a part that the key omits."""
    table, loss = bound_objective.table, bound_objective.loss
    if type(text) is not str or not table.in_memory or len(table.column_names) > _MAX_COLUMNS:
        return None
    if loss.is_classification or bound_objective.units or bound_objective.objective.penalty is not None:
        return None
    blocks = *table.matrices, *map(len, table.matrices.values())
    schema = tuple(table.column_names), blocks, table.index_names, table.derived_names
    return text, schema, loss.link, bound_objective.weights, tuple(reserved_columns), is_saved

"""An objective bound to a table: its weights, units and loss resolved against that table's columns."""

from collections.abc import Mapping
from copy import copy
from numbers import Real
from typing import Any

from steelyard.data.opening import open_table
from steelyard.data.table import ColumnRequest, Table
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset, build_request
from steelyard.execution.row_filter import FilteredTable, find_row_filter
from steelyard.execution.views import attach_array
from steelyard.expressions.ast import Column, Node, make_call
from steelyard.expressions.name_resolution import find_name, read_expression, resolve_column, resolve_names
from steelyard.expressions.printer import format_expression
from steelyard.expressions.units import Unit, parse_unit
from steelyard.i18n import _
from steelyard.objective.aggregates import TailMean
from steelyard.objective.labels import LabelValidator
from steelyard.objective.losses.metrics import ScaledError
from steelyard.objective.losses.sample_metrics import SampleMetric
from steelyard.objective.objective import Objective, to_objective
from steelyard.objective.series_weights import SeriesScaler, remove_series_columns
from steelyard.options import DataOptions, ReadingOptions
from steelyard.validation import format_value
lazy from steelyard.expressions import dimensions

WEIGHTS_COLUMN = "(weights)"  # the name of the column that holds an array of weights


def open_data(data: Any, options: DataOptions) -> Table:
    """Open `data` with the reading options among `options`, and apply `where`. An open table is already filtered."""
    if isinstance(data, Table):
        return data
    reading_options: Any = {name: value for name, value in options.items() if name in ReadingOptions.__optional_keys__}
    table, where = open_table(data, reading_options), options.get("where")
    return table if where is None else filter_rows(table, where, options)


def filter_rows(table: Table, where: Any, options: DataOptions) -> Table:
    if not isinstance(where, str) or not where.strip():
        raise InputError(
            _("where takes a condition, such as \"type == 'Standard'\", not {value}.", value=format_value(where))
        )
    try:
        condition = read_expression(where, table)
    except InputError as error:
        raise InputError(_("In where={text}: {problem}", text=repr(where), problem=error.text)) from None
    LabelValidator(table, options).check([condition])
    return FilteredTable(table, where, condition, options.get("executor"))


def allow_absent_labels(options: DataOptions) -> DataOptions:
    """Allow absent labels: a result's expressions were checked when it was made, and new rows may lack some labels."""
    return {**options, "absent_labels": "allow"}


class BoundObjective:
    """An objective, and the table that its expressions refer to."""

    def __init__(
        self, data: Any, objective: Objective | str | None, options: DataOptions, *, allows_metric: bool = False
    ) -> None:
        self.objective = to_objective(objective)
        self.options = options
        self.loss = self.objective.loss_function
        if isinstance(self.loss, SampleMetric) and not allows_metric:
            raise self.loss.build_unsupported_error()
        self.table = open_data(data, options)
        self.label_validator = LabelValidator(self.table, options)
        self.units = _resolve_column_units(self.objective.units or {}, self.table)
        if self.units and (row_filter := find_row_filter(self.table)):
            self.check_common_units(row_filter.condition)
        self.weights: Node | None = None
        if isinstance(self.objective.weights, str):
            self.weights = read_expression(self.objective.weights, self.table)
        elif self.objective.weights is not None:
            self.weights = self.attach_column(WEIGHTS_COLUMN, self.objective.weights)
        # The tree of a user-written loss, in which `actual` and `predicted` are parameters.
        self.custom_loss_tree: Node | None = None
        if self.loss.custom_expression is not None:
            self.custom_loss_tree = resolve_names(self.loss.custom_expression, self.table, ("actual", "predicted"))
        self.label_validator.check([self.weights, self.custom_loss_tree])
        self.cost_unit: str | None = None  # that of misclassification costs in columns
        if self.loss.has_error_costs and self.custom_loss_tree is not None:
            self.cost_unit = self.infer_unit(self.custom_loss_tree)
            self.custom_loss_tree = self.convert_to_unit(self.custom_loss_tree, self.cost_unit)[0]
        aggregator = self.objective.aggregator
        group_columns = aggregator.columns if isinstance(aggregator, TailMean) else ()
        self.tail_columns = tuple(resolve_column(name, self.table) for name in group_columns)  # of worst_group
        self.outcome: Node | None = None  # set once it is known, since the denominator of a ratio depends on it
        self.series_scaler: SeriesScaler | None = None
        if isinstance(metric := self.objective.metric, ScaledError):
            self.series_scaler = SeriesScaler(metric, self.objective._series_options, self.table, options)

    def split_series(self, group_column: str) -> BoundObjective:
        """Return a copy under which each group's value is that of the objective on the group's records alone."""
        split = copy(self)
        split.series_scaler = self.series_scaler and self.series_scaler.split_by_group(group_column)
        return split

    def attach_column(self, name: str, values: Any) -> Column:
        """Add an array to the table as a column. An n × 1 array or frame is flattened."""
        if len(getattr(values, "shape", ())) == 2 and values.shape[1] == 1:
            values = values.reshape(-1) if hasattr(values, "reshape") else values.squeeze()
        self.table = attach_array(self.table, name, values)
        return Column(name)

    def resolve_expression(self, value: Any, name: str) -> Node:
        """Convert an expression, a number or an array to a tree over the table. Messages call an array `name`."""
        if isinstance(value, Node):
            return value
        if isinstance(value, Real):
            value = str(value + 0)  # adding 0 converts a bool to an int
        if hasattr(type(value), "predict"):  # such as a scikit-learn estimator, or a fit given as one quantile
            raise InputError(_("{name} is a model. Pass its predictions, as an array or a column.", name=name))
        if not isinstance(value, str):
            return self.attach_column(f"({name})", value)
        tree = read_expression(value, self.table)
        self.label_validator.check([tree])
        return tree

    def infer_unit(self, tree: Node) -> str | None:
        """Return the unit that the columns give an expression, if any."""
        if not self.units:
            return None
        if isinstance(tree, Column):
            return self.units.get(tree.name)
        return dimensions.infer_unit(tree, self.units)

    def convert_to_unit(self, tree: Node, unit: str | None) -> tuple[Node, dict[str, Unit]]:
        """Return the tree converted to `unit`, and the inferred units of its parameters."""
        if not self.units:
            return tree, {}
        return dimensions.convert_to_unit(tree, unit, self.units)

    def check_common_units(self, tree: Node) -> None:
        """Reject a `where` or `by` that needs a unit conversion. They are also evaluated without an objective."""
        units = {self.units[name] for name in build_request(tree).numbers if name in self.units}
        if len(units) > 1 and self.convert_to_unit(tree, None)[0] != tree:
            raise InputError(
                _(
                    "{text} combines columns with different units, which where= and by= do not convert. Convert "
                    "those columns to one unit in the data.",
                    text=format_expression(tree),
                )
            )

    def open_dataset(self, request: ColumnRequest) -> Dataset:
        """Return the weighted records, with the requested columns and those that the loss reads."""
        if self.series_scaler is not None and self.series_scaler.can_scale(self.outcome):
            return self.series_scaler.open_dataset(self.table, request, self.weights, self.outcome)
        denominator = make_call("abs", self.outcome) if self.objective.aggregator.is_ratio and self.outcome else None
        request = remove_series_columns(request)
        if self.custom_loss_tree or denominator:
            request |= build_request(self.custom_loss_tree, denominator)
        if self.tail_columns:
            request |= ColumnRequest(labels=self.tail_columns)
        return Dataset(self.table, request, self.weights, self.options, denominator)


def _resolve_column_units(units: Mapping[str, str], table: Table) -> dict[str, str]:
    """Key the units by the table's own column names, expanding each block to its columns."""
    column_units = {}
    for name, unit in units.items():
        block = None if name in table.column_names else find_name(name, table.matrices)
        columns = table.matrices[block] if block else [resolve_column(name, table)]
        column_units.update(dict.fromkeys([*columns, block] if block else columns, unit))
    for name, unit in column_units.items():
        if table.is_temporal(name) and parse_unit(unit) != parse_unit("day"):
            raise InputError(
                _(
                    "Column {name} holds dates or durations, which are read as days and not as {unit}. Give it the "
                    "unit day, or convert it to numbers first.",
                    name=name,
                    unit=unit,
                )
            )
    return column_units

"""The options `target` and `target_columns`, which `risk` and `compare` share."""

from collections.abc import Collection, Sequence
from typing import Any

from steelyard.data.table import ColumnRequest
from steelyard.errors import InputError
from steelyard.execution.dataset import build_request
from steelyard.expressions.name_resolution import read_expression
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.objective.bound_objective import BoundObjective
from steelyard.reweighting.loss_stream import LossStream
from steelyard.reweighting.margins import TargetMargin, is_share_mapping, parse_margins
from steelyard.reweighting.raking import Raking, rake_to_margins
from steelyard.reweighting.target_table import TargetTable, read_target_table
from steelyard.scoring.scorer import merge_requests


class Target(FrozenDataclass):
    """Stated margins, or a table from which they are estimated."""

    margins: list[TargetMargin]
    table: TargetTable | None = None

    @property
    def request(self) -> ColumnRequest:
        return self.table.request if self.table else merge_requests([margin.request for margin in self.margins])

    @property
    def paths(self) -> tuple[str, ...]:
        return self.table.records.table.paths if self.table else ()

    @property
    def row_count(self) -> int | None:
        """The size of the sample from which the margins are estimated. None if they are stated."""
        return self.table.records.counts.positive_count if self.table else None

    def rake_stream(self, stream: LossStream, row_count: int) -> tuple[Raking, list[str]]:
        """Return the raking of the records, and any notes about the target."""
        margins, notes = self.table.build_margins(stream, row_count) if self.table else (self.margins, [])
        return rake_to_margins(stream, margins), notes


def read_target(
    target: Any,
    target_columns: Sequence[str] | str | None,
    bound_objective: BoundObjective,
    actual: Any,
    reserved_columns: Collection[str],
) -> Target | None:
    """A table is by default matched on neither the outcome, the weights nor `reserved_columns`."""
    table = bound_objective.table
    if target is None or is_share_mapping(target):
        stated = None if target is None else Target(parse_margins(target, table))
        if target_columns is not None:
            raise InputError(_("target_columns= applies only when target= is a table. Omit target_columns."))
        return stated
    request = build_request(
        bound_objective.weights, read_expression(actual, table) if isinstance(actual, str) else None
    )
    reserved_columns = {*reserved_columns, *request.numbers, *request.labels}
    return Target([], read_target_table(target, target_columns, table, reserved_columns, bound_objective.options))

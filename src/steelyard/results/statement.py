"""The saved descriptions of a result's objective and of the records that it was applied to."""

from collections.abc import Callable, Collection
from dataclasses import field
from typing import Any, cast

from steelyard.data.table import ColumnRequest, Table
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset, RecordCounts
from steelyard.execution.digest import format_digest, hash_rows
from steelyard.execution.row_filter import find_row_filter
from steelyard.execution.views import find_pivot
from steelyard.expressions.name_resolution import resolve_input
from steelyard.formatting import format_number
from steelyard.i18n import _, format_list, gloss_keyword, join_messages
from steelyard.objective.bound_objective import WEIGHTS_COLUMN
from steelyard.objective.losses.sample_metrics import SampleMetric
from steelyard.objective.objective import Objective, WeightList, attach_series_options
from steelyard.objective.series_options import SeriesOptions
from steelyard.objective.series_weights import SERIES_COLUMNS, ScaledTable
from steelyard.options import DataOptions
from steelyard.results.fingerprint import Fingerprint, compute_objective_digest
from steelyard.results.record import Record, lazy_field

_SIGMA_ARRAY = "(sigma)"


class SeriesScales(Record):
    """The scales of MASE or RMSSE, which are saved so that a loaded result needs no training data."""

    columns: list[str]
    cutoff: str | None
    scales: dict[str, float]  # by the series' labels, followed by the cutoff


class ObjectiveStatement(Record):
    """An objective as it was applied: its settings, its denominator, and a description in `text`."""

    loss: str
    outcome: str | None  # the outcome expression, if it is transformed
    weights: str | None
    weight_kind: str | None
    aggregate: str
    denominator: float
    units: dict[str, str] | None
    reason: str | None
    text: str
    weight_list: str | None = None  # the weights, if they were typed as a list such as "1,2,1"
    penalty: str | None = None
    sigma: str | None = None
    series: SeriesScales | None = None

    def __str__(self) -> str:
        return self.text

    def _restore_objective(self, weights: Any = None) -> Objective:
        """Rebuild the `Objective`. `weights` is required if they were an array, since arrays are not saved."""
        settings = {name: self[name] for name in ("aggregate", "units", "reason", "penalty")}
        if self.sigma not in (None, _SIGMA_ARRAY) and (weights is None or str(weights) == self.weights):
            return Objective(self.loss, sigma=self.sigma, **settings)
        if weights is None and self.weight_list is not None:
            weights = self.weight_list
        elif weights is None:
            if self.weights == WEIGHTS_COLUMN:
                raise InputError(
                    _(
                        "The weights of this result were an array, which is not saved with it. Pass it again as "
                        "weights=, or keep weights in a column of the data."
                    )
                )
            weights = self.weights
        saved = self.series
        series = None if saved is None else SeriesOptions(saved.columns, cutoff=saved.cutoff, saved_scales=saved.scales)
        return attach_series_options(Objective(self.loss, weights, self.weight_kind, **settings), series)


class Pivot(Record):
    """The arguments with which a long table was given one row per record."""

    key: list[str]
    long: str | None
    column: str  # of the predictions


class ModelInputs(Record):
    """Digests of only the model's columns, which identify its records without their weights, clusters or times."""

    digest: str
    table_digest: str  # also covers the rows with a zero weight, or a missing value in another column
    numbers: list[str]
    labels: list[str]


def compute_model_inputs(request: ColumnRequest, get_records: Callable[[], Dataset]) -> ModelInputs | None:
    """Return None if the records have no columns but those of `request`, or have changed since the fit."""
    records = get_records()
    if {*records.request.numbers, *records.request.labels} <= {*request.numbers, *request.labels}:
        return None
    try:
        digest = format_digest(records.map_reduce(lambda block: int(hash_rows(block, request)[0].sum())))
        table_digest = digest
        if records.counts.positive_count < records.counts.complete_count + records.counts.dropped_count:
            table_digest = records.select_unweighted(request).counts.digest
    except InputError:
        return None
    return ModelInputs(
        digest=digest, table_digest=table_digest, numbers=list(request.numbers), labels=list(request.labels)
    )


class Provenance(Record):
    """The columns that were read, and a digest of their records that does not depend on row order."""

    digest: str
    numbers: list[str]
    labels: list[str]
    missing: str
    where: str | None = None
    filtered_out: int | None = None  # the number of rows that `where` left out
    pivot: Pivot | None = None
    inputs: ModelInputs | None = field(default_factory=lambda: None)  # lazy, so not a class attribute

    def _restore_options(self, options: DataOptions) -> DataOptions:
        """Return the options that select the same records again, unless `options` overrides them."""
        return cast("DataOptions", {"missing": self.missing, "where": self.where, **options})

    def _list_unused_columns(self, table: Table, ignored: Collection[str | None] = ()) -> list[str]:
        """Return the columns that "." in a formula must omit to mean the same again: all but those that were read."""
        names = [name for name in (*self.numbers, *self.labels) if name not in ignored]
        used = {column.casefold() for name in names for column in table.matrices.get(name, (name,))}
        return [column for column in table.column_names if column.casefold() not in used]

    def _build_request(self, table: Table) -> ColumnRequest:
        """Return the request for the same columns of `table`, in the order that the digest used."""

        def resolve_columns(names: list[str]) -> tuple[str, ...]:
            return tuple(
                name if name in (WEIGHTS_COLUMN, *SERIES_COLUMNS, *table.derived_names) else resolve_input(name, table)
                for name in names
            )

        return ColumnRequest(resolve_columns(self.numbers), resolve_columns(self.labels))


def build_statement(
    objective: Objective,
    counts: RecordCounts,
    outcome: str | None = None,
    table: Table | None = None,
    penalty: str | None = None,
) -> ObjectiveStatement:
    """Describe `objective` on the counted records. Pass `outcome` if it is transformed, which changes the objective."""
    weights = _get_weights_text(objective)
    weight_list = str(objective.weights) if isinstance(objective.weights, WeightList) else None
    denominator = objective.get_denominator(counts)
    metric = objective.metric
    loss = _("{loss} loss", loss=gloss_keyword(objective.loss if metric is None else metric.format_loss()))
    if isinstance(metric, SampleMetric):
        loss = metric.describe_value()
    elif objective.loss == "predicted":
        loss = _("the candidate's column")
    if outcome is not None:
        loss = _("{loss} on {outcome}", loss=loss, outcome=outcome)
    if weights is not None:
        loss = _("{loss}, weighted by {weights}", loss=loss, weights=weight_list or weights)
    phrases = [objective.aggregator.describe(loss, format_number(denominator), weighted=weights is not None)]
    if metric is not None:
        phrases = [
            metric.describe(loss if isinstance(metric, SampleMetric) else phrases[0], format_number(denominator))
        ]
    series = None
    if isinstance(table, ScaledTable):
        columns, cutoff = list(table.scaler.series_columns), table.scaler.cutoff
        series = SeriesScales(columns=columns, cutoff=cutoff, scales=lazy_field(lambda: table.scales_by_name))
        details = {"series": format_list(columns), "cutoff": cutoff, "weights": weights, "actual": outcome}
        phrases += [_("({name}: {value})", name=name, value=value) for name, value in details.items() if value]
    if penalty is not None:
        phrases[0] = _("{loss}, plus the penalty {penalty}", loss=phrases[0], penalty=penalty)
    if objective.weight_kind is not None:
        phrases.append(_("(weight kind: {kind})", kind=gloss_keyword(objective.weight_kind)))
    if objective.units:
        units = format_list((f"{column} [{unit}]" for column, unit in objective.units.items()), 20)
        phrases.append(_("(units: {units})", units=units))
    return ObjectiveStatement(
        loss=objective.loss,
        outcome=outcome,
        weights=weights,
        weight_list=weight_list,
        weight_kind=objective.weight_kind,
        aggregate=objective.aggregate,
        denominator=denominator,
        units=dict(objective.units) if objective.units else None,
        reason=objective.reason,
        penalty=penalty,
        sigma=objective.sigma if isinstance(objective.sigma, str | None) else _SIGMA_ARRAY,
        series=series,
        text=phrases[0] if len(phrases) == 1 else join_messages(phrases),
    )


def build_common_fields(
    dataset: Dataset,
    objective: Objective,
    outcome: str | None = None,
    outcome_digest: str | None = None,
    includes_penalty: bool = False,
    inputs: ModelInputs | None = None,
) -> dict[str, Any]:
    """Return the result fields that depend only on the records and the objective. `outcomes` is the outcome digest."""
    counts, request, row_filter = dataset.counts, dataset.request, find_row_filter(dataset.table)
    penalty = objective.penalty if includes_penalty else None  # a score never includes it
    filtered_out = None if row_filter is None else row_filter.filtered_out

    def build_fingerprint() -> Fingerprint:
        digest = lazy_field(lambda: compute_objective_digest(objective, _get_weights_text(objective), outcome, penalty))
        return Fingerprint(objective=digest, data=counts.digest, outcomes=outcome_digest)

    def build_provenance() -> Provenance:
        return Provenance(
            digest=counts.digest,
            numbers=list(request.numbers),
            labels=list(request.labels),
            missing=dataset.options.get("missing") or "error",
            where=dataset.options.get("where"),
            filtered_out=filtered_out,
            pivot=find_pivot(dataset.table),
            inputs=inputs,
        )

    return {
        "objective": lazy_field(lambda: build_statement(objective, counts, outcome, dataset.table, penalty)),
        "fingerprint": lazy_field(build_fingerprint),
        "n": counts.positive_count,
        "dropped": counts.dropped_count,
        "data": lazy_field(build_provenance),
        "reading": dataset.table.get_notes(request),
    }


def _get_weights_text(objective: Objective) -> str | None:
    """Return the weights expression, or a placeholder if the weights are an array."""
    return objective.weights if isinstance(objective.weights, str | None) else WEIGHTS_COLUMN

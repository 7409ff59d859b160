"""Inverse prediction for a table of samples, from one calibration curve or one for each group."""

import os
from collections.abc import Iterator
from typing import Annotated, Any, Unpack

import numpy as np

from steelyard.calibration.curve import CalibrationCurve
from steelyard.calibration.inversion import (
    build_missing_estimate,
    estimate_samples,
    get_curve_warnings,
    get_interval_notes,
)
from steelyard.calibration.replicate_columns import REPLICATE_COLUMN, ReplicateColumns, stack_replicates
from steelyard.calibration.sample_columns import (
    DILUTION_COLUMN,
    DilutionColumn,
    SampleColumn,
    find_sample_column,
    read_dilutions,
    resolve_dilution,
)
from steelyard.data.extended_table import ExtendedTable
from steelyard.data.table import Array, Block, ColumnRequest, concatenate_blocks
from steelyard.errors import InputError
from steelyard.execution.dataset import Dataset, build_request
from steelyard.execution.group_totals import index_rows_by_key
from steelyard.expressions.ast import Node
from steelyard.expressions.name_resolution import resolve_column
from steelyard.expressions.parser import parse_number_list
from steelyard.i18n import _
from steelyard.objective.bound_objective import BoundObjective, open_data
from steelyard.options import Data, DataOptions, IntervalLevel, Option
from steelyard.results.calibration import SampleEstimate, Samples
from steelyard.results.fit import Fit
from steelyard.results.grouped_fit import Fits
from steelyard.results.result import public_api
from steelyard.results.saved import load_if_path
from steelyard.scoring.group_column import add_group_column, list_group_columns
from steelyard.validation import check_level, format_value
lazy from steelyard.results.assay import Assay

_MAX_READINGS = 200_000


@public_api
def invert(
    fit: Annotated[Fit | Fits | str | os.PathLike[str], Option(syntax="path")],
    data: Data,
    *,
    reading: Annotated[str | None, Option(_("The readings (default: the column that was fitted)."), "COLUMN")] = None,
    replicates: ReplicateColumns = None,
    sample: SampleColumn = None,
    dilution: DilutionColumn = None,
    weight: Annotated[
        float | str | None, Option(_("The weight of one reading (default: the fit's own, at the sample)."), "EXPR")
    ] = None,
    level: IntervalLevel = 0.95,
    **options: Unpack[DataOptions],
) -> Samples:
    """Estimate the input, such as a concentration, of each sample from its readings and a calibration curve.

    Rows with the same sample name and dilution are replicates, and their readings are averaged.

    Parameters
    ----------
    fit : Fit, Fits, str or path-like
        The calibration, or its saved file. With `Fits`, `data` must have the grouping column.
    data : table, str or path-like
        The readings: a data frame, a mapping of names to columns, a file path or a glob pattern. A number, or text
        such as ``"0.5,0.52"``, is the readings of one sample.
    reading : str, optional
        The column of readings. The default is the outcome of the fit.
    replicates : sequence of str, optional
        The columns of replicate readings. By default they are numbered columns such as od1 and od2, if there is no
        column `reading`.
    sample : str, optional
        The column of sample names. The default is a column with a usual name, such as "Sample ID"; without
        one, each row is a sample.
    dilution : str or float, optional
        The column of dilutions, or one dilution for all rows. 10, "10x", "1:10" and "1/10" all mean tenfold. The
        default is a column with a usual name, such as "Dilution Factor"; without one, the factor is 1.
    weight : float or str, optional
        The weight of one reading. The default is the fit's weight expression, evaluated at the sample.
    level : float, default 0.95
        The confidence level of the intervals.
    **options
        The options of every function that reads data, such as `missing`, `sheet` and `lang`.

    Returns
    -------
    Samples

    Examples
    --------
    >>> import steelyard as sy
    >>> calibration = sy.fit({"x": [0, 1, 2, 3], "y": [0.1, 1.9, 3.9, 6.1]}, "y = a*x + b")
    >>> result = sy.invert(calibration, {"sample": ["A", "A", "B"], "y": [2.9, 3.1, 5.0]})
    >>> [(sample.sample, sample.replicates, round(sample.estimate, 6)) for sample in result.samples]
    [('A', 2, 1.5), ('B', 1, 2.5)]
    """
    check_level(level)
    fitted = load_if_path(fit)
    curves = _build_curves(fitted)
    first_curve = next(curve for curve in curves.values() if isinstance(curve, CalibrationCurve))
    if (readings := _parse_readings(data)) is not None:
        if isinstance(fitted, Fits):
            raise InputError(_("This fit has a curve for each group. Give a table with the column {by}.", by=fitted.by))
        data, reading = {"sample": ["1"] * len(readings), first_curve.reading: readings}, None
    reading = reading or first_curve.reading
    bound_objective = BoundObjective(stack_replicates(open_data(data, options), reading, replicates), None, options)
    table = bound_objective.table
    if table.row_count > _MAX_READINGS:
        raise InputError(
            _("invert takes at most {limit} readings at once. Split the table.", limit=f"{_MAX_READINGS:,}")
        )

    reading = resolve_column(reading, table)
    by = add_group_column(bound_objective, fitted.by) if isinstance(fitted, Fits) else None
    used_names = (reading, *list_group_columns(bound_objective.table, by))
    unused_names = [name for name in table.column_names if name not in used_names]
    sample = find_sample_column(unused_names) if sample is None else resolve_column(sample, table)
    dilution = resolve_dilution(dilution, table, [name for name in unused_names if name != sample])
    weight_tree = first_curve.parse_weight(weight, tuple(table.column_names))
    curve_columns = (first_curve.column, first_curve.reading)
    weight_columns = [name for name in build_request(weight_tree).numbers if name not in curve_columns]
    request = ColumnRequest((reading, *weight_columns))
    request |= ColumnRequest(labels=tuple(name for name in (sample, by) if name))
    request |= ColumnRequest(labels=(dilution,) if isinstance(dilution, str) else ())
    block, dropped_count = _read_readings(bound_objective, request, dilution)
    groups = block.labels[by].to_strings() if by else np.full(len(block), None)
    sample_indices, sample_names = _index_samples(block, sample, groups, REPLICATE_COLUMN in table.derived_names)
    notes: list[str] = []
    if sample is None:
        notes.append(_("No column names the samples, so each row is one, named by its number."))
    samples: dict[int, SampleEstimate] = {}
    for group, rows in index_rows_by_key(groups.tolist()).items():
        curve = curves.get(group, _("No curve was fitted for this group."))
        group_block, indices = block.take(np.array(rows)), sample_indices[rows]
        for index, fields in _estimate_group(curve, group_block, indices, reading, weight_tree, level):
            samples[index] = SampleEstimate(group=group, sample=sample_names[index], **fields)
        if isinstance(curve, CalibrationCurve):
            warnings = get_curve_warnings(curve.fit)
            notes += [_("In {name}: {problem}", name=group, problem=text) if by else text for text in warnings]
            notes += get_interval_notes(curve, weight_tree)
    if dropped_count:
        notes.append(_("{count} row(s) with missing values were left out.", count=dropped_count))
    return Samples(
        samples=[samples[index] for index in range(len(sample_names))],
        column=first_curve.column,
        unit=first_curve.unit,
        level=level,
        notes=[*dict.fromkeys(notes), *bound_objective.table.get_notes(request)],
    )._add_input_paths(*fitted._input_paths, *table.paths)


def _estimate_group(
    curve: CalibrationCurve | str,
    block: Block,
    sample_indices: Array,
    reading: str,
    weight_tree: Node | None,
    level: float,
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Return the index and the fields of each sample in `block`. `curve` may be the reason why there is none."""
    members, first_rows, member_of_row = np.unique(sample_indices, return_index=True, return_inverse=True)
    readings, dilutions = block.numbers[reading], block.numbers[DILUTION_COLUMN][first_rows]
    if isinstance(curve, CalibrationCurve):
        estimates = estimate_samples(curve, readings, member_of_row, dilutions, weight_tree, block.numbers, level)
    else:
        estimates = [
            build_missing_estimate(readings[member_of_row == member], factor, "no_fit", curve)
            for member, factor in enumerate(dilutions.tolist())
        ]
    return zip(members.tolist(), estimates, strict=True)


def _read_readings(bound_objective: BoundObjective, request: ColumnRequest, dilution: str | float) -> tuple[Block, int]:
    """Return the complete rows as one block with `DILUTION_COLUMN`, and the number of dropped rows."""
    table = bound_objective.table
    factors = read_dilutions(table, dilution) if isinstance(dilution, str) else np.full(table.row_count, dilution)

    def check_block(block: Block) -> Block:
        for index in np.flatnonzero(block.numbers[DILUTION_COLUMN] == 0)[:1]:
            raise InputError(
                _(
                    "The dilution in row {row} is {value}. It must be above 0: write 1 for none, and 10, 10x, 1:10 or "
                    "1/10 for one in ten.",
                    row=block.format_row(index),
                    value=format_value(block.labels[str(dilution)].to_strings()[index]),
                )
            )
        return block

    request |= ColumnRequest((DILUTION_COLUMN,))
    dataset = Dataset(ExtendedTable(table, {DILUTION_COLUMN: factors}), request, options=bound_objective.options)
    return concatenate_blocks(list(dataset.map_blocks(check_block))), dataset.counts.dropped_count


def _parse_readings(data: Any) -> list[float] | None:
    """Return the readings if `data` is a number, or text of numbers that is not the name of a file."""
    if isinstance(data, int | float):
        return [float(data)]
    numbers = parse_number_list(data) if isinstance(data, str) and not os.path.exists(data) else None
    return None if numbers is None else list(map(float, numbers))


def _build_curves(fitted: Any) -> dict[str | None, CalibrationCurve | str]:
    """Return each group's calibration curve, or a message that says why it has none. At least one has a curve."""
    if isinstance(fitted, Fit):
        return {None: CalibrationCurve(fitted)}
    if isinstance(fitted, Assay):
        raise InputError(
            _(
                "invert cannot apply an assay's blanks, range and verdict. Add the readings to its data with the role "
                "sample, and run analyze_assay (analyze-assay) again. In Python, assay.fit is its curve alone."
            )
        )
    if not isinstance(fitted, Fits):
        raise InputError(
            _("fit must be a Fit, a Fits or the path of a saved one, not {type}.", type=type(fitted).__name__)
        )
    curves: dict[str | None, CalibrationCurve | str] = {}
    for group in fitted.groups:
        try:
            curves[group.name] = (
                _("No curve was fitted for this group.") if group.fit is None else CalibrationCurve(group.fit)
            )
        except InputError as error:
            curves[group.name] = error.text
    if all(isinstance(curve, str) for curve in curves.values()):
        raise InputError(
            _("No group of fit has a usable calibration curve. {problem}", problem=next(iter(curves.values())))
        )
    return curves


def _index_samples(block: Block, sample_column: str | None, groups: Any, is_stacked: bool) -> tuple[Any, list[str]]:
    """Return the sample index of each row, and the name of each sample, in order of first appearance."""
    if sample_column is None:
        rows = block.get_row_numbers()
        is_first = np.append(True, rows[1:] != rows[:-1]) | (not is_stacked)
        return np.cumsum(is_first) - 1, [str(row) for row in rows[is_first]]
    indices: dict[tuple[Any, str, float], int] = {}
    keys = zip(groups, block.labels[sample_column].to_strings(), block.numbers[DILUTION_COLUMN].tolist(), strict=True)
    row_indices = np.array([indices.setdefault(key, len(indices)) for key in keys])
    return row_indices, [name for group, name, dilution in indices]

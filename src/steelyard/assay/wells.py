"""Read each well's role, name, nominal value, dilution and response. An invalid cell affects only its own well."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from steelyard.assay.layout_join import LAYOUT_COLUMN
from steelyard.assay.names import find_column, is_unused, is_well_name, normalize_well, parse_role, strip_plate_prefix
from steelyard.calibration.replicate_columns import REPLICATE_COLUMN
from steelyard.calibration.sample_columns import (
    DILUTION_COLUMN,
    check_decimal_mark,
    read_dilutions,
)
from steelyard.data.table import Array, Block, ColumnRequest, Table
from steelyard.errors import InputError
from steelyard.execution.computed_table import FILE_COLUMN, read_whole_table
from steelyard.execution.dataset import build_request, evaluate_float_rows
from steelyard.execution.digest import format_digest, hash_rows
from steelyard.expressions.ast import Node
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list
from steelyard.validation import format_value


class WellColumns(NamedTuple):
    """Where each property of a well is in the table."""

    response: str  # the name under which the value of `response_tree` is stored
    response_tree: Node
    nominal: str
    role: str | None
    sample: str | None
    dilution: str | float
    group: str | None
    objective_request: ColumnRequest


class Wells(FrozenDataclass):
    """Arrays with one entry for each well. Text that is absent is None."""

    block: Block  # the response, the nominal value, and the columns that the objective reads
    groups: Array
    names: Array  # such as B3, or the column of a replicate
    roles: Array
    samples: Array
    dilutions: Array
    problems: Array  # why the well cannot be used
    exclusions: Array  # the user's reason to leave it out

    def select_rows(self, selection: Array) -> Wells:
        arrays = {field.name: getattr(self, field.name)[selection] for field in fields(self)[1:]}
        return Wells(self.block.take(selection), **arrays)


def read_wells(table: Table, columns: WellColumns) -> tuple[Wells, str, list[str]]:
    """Return the wells that hold anything, their digest, and the reader's notes."""
    well_column = find_column("well", table.column_names)
    derived_columns = [name for name in (LAYOUT_COLUMN, REPLICATE_COLUMN) if name in table.derived_names]
    label_columns = (columns.role, columns.sample, columns.group, well_column, *derived_columns)
    request = build_request(columns.response_tree) | ColumnRequest((columns.nominal,)) | columns.objective_request
    request |= ColumnRequest(labels=tuple(filter(None, label_columns)))
    block, notes = read_whole_table(table, request), table.get_notes(request)

    nominals, samples = block.numbers[columns.nominal], _get_labels(block, columns.sample)
    role_cells = _get_labels(block, columns.role)
    roles = _assign_roles(role_cells if columns.role else None, samples, nominals)
    roles[_is_absent_from_layout(block)] = None
    if columns.role is None and not all(name and parse_role(name) for name in samples[roles == "standard"]):
        notes.append(
            _("No column gives the roles, so wells with a value of {name} are standards.", name=columns.nominal)
        )
    if columns.sample is None:  # a role such as "Sample 3" also names its replicates
        samples = np.array([cell if re.search(r"\d", cell or "") else None for cell in role_cells], dtype=object)
    names = _get_labels(block, well_column or REPLICATE_COLUMN)
    if well_column:
        names = np.array([name and normalize_well(name) for name in names], dtype=object)

    responses = evaluate_float_rows(columns.response_tree, block)
    block.numbers[DILUTION_COLUMN] = dilutions = _assign_dilutions(table, columns.dilution, roles)
    groups = _get_labels(block, columns.group or FILE_COLUMN)
    ignored_label = columns.group if len(set(groups)) == 1 else None  # an only plate may be named after its file
    labels = tuple(name for name in request.labels if name != ignored_label)
    digest = format_digest(int(hash_rows(block, ColumnRequest((*request.numbers, DILUTION_COLUMN), labels))[0].sum()))
    problems, has_reading = _find_problems(block, columns, roles, responses)
    numbers = {name: block.numbers[name] for name in request.numbers}
    numbers[columns.response] = np.where(np.isfinite(responses), responses, np.nan)
    wells = Wells(
        block=Block(block.rows, numbers, {name: block.labels[name] for name in columns.objective_request.labels}),
        groups=groups,
        names=names,
        roles=roles,
        samples=samples,
        dilutions=dilutions,
        problems=problems,
        exclusions=np.full(len(block), None),
    )
    return wells.select_rows(has_reading | roles.astype(bool)), digest, notes


def _get_labels(block: Block, name: str | None) -> Array:
    return block.labels[name].to_strings() if name in block.labels else np.full(len(block), None)


def _is_absent_from_layout(block: Block) -> Array:
    return block.labels[LAYOUT_COLUMN].codes < 0 if LAYOUT_COLUMN in block.labels else np.zeros(len(block), dtype=bool)


def _find_problems(block: Block, columns: WellColumns, roles: Array, responses: Array) -> tuple[Array, Array]:
    """Return each well's first problem or None, and whether any cell of its reading is filled."""
    problems, reading_columns = np.full(len(block), None), build_request(columns.response_tree).numbers

    def add_problem(has_problem: Array, text: str) -> None:
        for index in np.flatnonzero(has_problem & ~problems.astype(bool)).tolist():
            problems[index] = text  # assignment through a mask would convert the message to a plain string

    add_problem(_is_absent_from_layout(block), _("The well is not in the layout."))
    role_cells = _get_labels(block, columns.role or columns.sample)
    for index in np.flatnonzero(~roles.astype(bool)).tolist():
        problems[index] = problems[index] or _describe_role(role_cells[index])

    has_reading = np.any([~np.isnan(block.numbers[name]) for name in reading_columns], axis=0)
    for name, errors in block.cell_errors:
        for index in np.flatnonzero(errors).tolist() if name in (*reading_columns, columns.nominal) else ():
            check_decimal_mark(errors[index], block.format_row(index))
            if name in reading_columns:
                has_reading[index], cell = True, format_value(str(errors[index].cell))
                problems[index] = problems[index] or _("The reading {cell} is not a number.", cell=cell)
    add_problem(~has_reading, _("The well has no reading."))
    add_problem(~np.isfinite(responses), _("{name} has no finite value.", name=columns.response))

    nominals = block.numbers[columns.nominal]
    is_reference = (roles == "standard") | (roles == "anchor") | (roles == "qc")
    add_problem(is_reference & ~np.isfinite(nominals), _("{name} is missing or not a number.", name=columns.nominal))
    add_problem((roles == "qc") & (nominals == 0), _("A control with the nominal value 0 has no recovery."))
    has_invalid_dilution = np.isnan(block.numbers[DILUTION_COLUMN])
    add_problem(has_invalid_dilution, _("The dilution is not valid. Write 10, 10x, 1:10 or 1/10 for one in ten."))
    if columns.group:
        add_problem(block.labels[columns.group].codes < 0, _("{name} is missing.", name=columns.group))
    return problems, has_reading


def _assign_roles(role_cells: Array | None, samples: Array, nominals: Array) -> Array:
    """Without a column of roles, a name such as QC-low gives the role, and otherwise the nominal value does."""
    if role_cells is not None:
        return np.array([cell and parse_role(cell) for cell in role_cells], dtype=object)

    def infer_role(name: str | None, nominal: float) -> str | None:
        if name and is_unused(name):
            return None
        return (name and parse_role(name)) or ("sample" if math.isnan(nominal) else "standard")

    return np.array(list(map(infer_role, samples, nominals.tolist(), strict=True)), dtype=object)


def _describe_role(cell: str | None) -> str:
    if cell is None:
        return _("The well has no role.")
    if is_unused(cell):
        return _("The well is marked as unused.")
    return _("{value} is not a role. Write standard, anchor, blank, QC or sample.", value=format_value(cell))


def _assign_dilutions(table: Table, dilution: str | float, roles: Array) -> Array:
    """Return each well's factor: 1 if its cell is empty, and NaN if it is invalid.

    One factor for all applies only to the samples. A column also applies to the controls, and never to the standards.
    """
    if not isinstance(dilution, str):
        return np.where(roles == "sample", dilution, 1.0)
    factors = read_dilutions(table, dilution)
    return np.where((roles == "sample") | (roles == "qc"), np.where(factors > 0, factors, np.nan), 1.0)


def apply_exclusions(wells: Wells, exclude: Mapping[Any, str]) -> Wells:
    """Record the user's reasons. A key is a row or a well, after a plate or a row if it needs one: 7, B3, 2:B3."""
    if not isinstance(exclude, Mapping) or not all(isinstance(text, str) and text.strip() for text in exclude.values()):
        raise InputError(_("exclude maps each row or well to its reason, as in {example}.", example='{"B3": "bubble"}'))
    rows, exclusions = wells.block.get_row_numbers().astype(str), wells.exclusions.copy()
    plates = np.array([strip_plate_prefix(group or "") for group in wells.groups], dtype=object)
    for key, reason in exclude.items():
        scope, _separator, name = (part.strip() for part in str(key).replace("：", ":").rpartition(":"))
        is_match = (wells.names == normalize_well(name)) | (rows == name)
        if scope:
            is_in_plate = plates == strip_plate_prefix(scope)
            is_match &= is_in_plate if is_in_plate.any() else rows == scope
        _check_exclusion(key, wells, np.flatnonzero(is_match).tolist())
        exclusions[is_match] = reason
    return replace(wells, exclusions=exclusions)


def _check_exclusion(key: Any, wells: Wells, indices: Sequence[int]) -> None:
    if not indices:
        raise InputError(_("exclude names {key}, which is no row or well of the data.", key=format_value(key)))
    names = {name for name in wells.names[indices] if is_well_name(name)}
    if len(set(wells.groups[indices])) > 1 or len(names) > 1:
        choices = (":".join(filter(None, (wells.groups[index], wells.names[index] or str(key)))) for index in indices)
        raise InputError(
            _(
                "exclude names {key}, which could be any of {choices}. Name one.",
                key=format_value(key),
                choices=format_list(choices),
            )
        )

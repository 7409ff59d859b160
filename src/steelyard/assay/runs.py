"""Fit each run's standards, evaluate them and its controls, and reject failed standards one at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property
from typing import Any

import numpy as np

from steelyard.assay import criteria as rules
from steelyard.assay.criteria import CHROMATOGRAPHY, Outcomes
from steelyard.assay.names import is_well_name
from steelyard.assay.wells import Wells
from steelyard.calibration.curve import CalibrationCurve
from steelyard.calibration.inversion import solve_inputs
from steelyard.data.memory import MemoryTable
from steelyard.data.table import Array, Block, Labels, Table, concatenate_blocks
from steelyard.errors import InputError
from steelyard.estimation.fit import fit
from steelyard.estimation.group_rows import GroupTable, build_partitions
from steelyard.execution.dataset import evaluate_float_rows
from steelyard.expressions.ast import ONE, Node
from steelyard.formatting import format_number
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.objective.bound_objective import BoundObjective
from steelyard.objective.objective import Objective
from steelyard.results.assay import AcceptanceCriteria, Check, QuantificationRange, Verdict
from steelyard.results.fit import Fit
from steelyard.tolerances import RECOVERY_ROUNDING

_FIT_COLUMN = "(fit)"
_MAX_REJECTION_CANDIDATES = 6


class AssayMethod(FrozenDataclass):
    """What all runs share."""

    model: str
    objective: Objective
    fit_options: Mapping[str, Any]
    schema: Table  # has the columns of the wells' block
    response: str
    nominal: str
    criteria: AcceptanceCriteria | None
    subtracts_blank: bool
    fits_zero_standards: bool

    @cached_property
    def weight_tree(self) -> Node:
        return BoundObjective(self.schema, self.objective, {"absent_labels": "allow"}).weights or ONE


def build_schema(block: Block, paths: tuple[str, ...]) -> Table:
    schema = MemoryTable(
        {
            **{name: labels.to_strings() for name, labels in block.labels.items()},
            **block.numbers,
            _FIT_COLUMN: np.zeros(len(block)),
        }
    )
    schema.paths = paths
    return schema


class Run(FrozenDataclass):
    """The wells that share a curve, and everything about them that does not depend on it."""

    name: str | None
    wells: Wells
    method: AssayMethod

    @cached_property
    def nominals(self) -> Array:
        return self.wells.block.numbers[self.method.nominal]

    @cached_property
    def is_used(self) -> Array:
        return np.asarray(~self.wells.problems.astype(bool) & ~self.wells.exclusions.astype(bool))

    @cached_property
    def is_calibrator(self) -> Array:
        return np.asarray((self.wells.roles == "standard") | (self.wells.roles == "anchor"))

    @cached_property
    def is_standard(self) -> Array:
        """The calibrators that are evaluated: all but the anchors outside their range in a ligand binding assay."""
        is_standard, criteria = (self.wells.roles == "standard") & (self.nominals != 0), self.method.criteria
        known = self.nominals[is_standard & np.isfinite(self.nominals)]
        is_inside = (self.nominals >= known.min(initial=np.inf)) & (self.nominals <= known.max(initial=-np.inf))
        has_no_anchors = criteria is not None and criteria.preset == CHROMATOGRAPHY
        return np.asarray(is_standard | (self.is_calibrator & (self.nominals != 0) & (is_inside | has_no_anchors)))

    @cached_property
    def standard_range(self) -> tuple[float, float]:
        nominals = self.nominals[self.is_standard & np.isfinite(self.nominals)]
        return nominals.min(initial=np.inf), nominals.max(initial=-np.inf)

    @cached_property
    def is_dilution_control(self) -> Array:
        """A control above the range that is diluted into it. It decides only on the diluted samples (§3.3.2)."""
        is_qc, dilutions = self.wells.roles == "qc", self.wells.dilutions
        is_further_diluted = dilutions > np.fmin.reduce(dilutions[is_qc], initial=np.inf)
        return np.asarray(is_qc & is_further_diluted & (self.nominals > self.standard_range[1]))

    @cached_property
    def is_control(self) -> Array:
        return np.asarray((self.wells.roles == "qc") & ~self.is_dilution_control)

    @cached_property
    def tolerances(self) -> Array:
        """Each well's tolerance, or NaN. A level that becomes an end of the range keeps its own (§3.3.2, §4.3.2)."""
        tolerances, criteria = np.full(len(self.nominals), np.nan), self.method.criteria
        if criteria is not None:
            tolerances[self.wells.roles == "qc"] = criteria.qc_tolerance
            tolerances[self.is_standard] = criteria.tolerance
            tolerances[self.is_standard & (self.nominals == self.standard_range[1])] = criteria.uloq_tolerance
            tolerances[self.is_standard & (self.nominals == self.standard_range[0])] = criteria.lloq_tolerance
        return tolerances

    @cached_property
    def replicate_indices(self) -> Array:
        """For each well, the index of the first with the same role, name, nominal value and dilution."""
        wells, first_indices = self.wells, dict[Any, int]()
        nominals = np.where(wells.roles == "sample", 0, self.nominals).tolist()
        keys = zip(wells.roles, self.sample_names, nominals, np.nan_to_num(wells.dilutions).tolist(), strict=True)
        return np.array([first_indices.setdefault(key, index) for index, key in enumerate(keys)])

    @cached_property
    def sample_names(self) -> list[str]:
        """A well with no name is named after its position or its row."""
        rows = self.wells.block.get_row_numbers().tolist()
        return [
            sample or (name if is_well_name(name) else str(row))
            for sample, name, row in zip(self.wells.samples, self.wells.names, rows, strict=True)
        ]

    @cached_property
    def unit_indices(self) -> Array:
        """For each well, the index of the first of those that are evaluated together."""
        is_averaged = self.method.criteria is not None and self.method.criteria.replicates == "mean"
        return self.replicate_indices if is_averaged else np.arange(len(self.nominals))

    @cached_property
    def blank_mean(self) -> float | None:
        """The mean of the blanks or else of the zero standards, if it is subtracted and there are any."""
        responses = self.wells.block.numbers[self.method.response]
        for is_blank in (self.wells.roles == "blank", self.is_calibrator & (self.nominals == 0)):
            if self.method.subtracts_blank and (is_blank & self.is_used).any():
                return float(responses[is_blank & self.is_used].mean())
        return None

    @cached_property
    def block(self) -> Block:
        block, response = self.wells.block, self.method.response
        return replace(block, numbers={**block.numbers, response: block.numbers[response] - (self.blank_mean or 0)})

    @property
    def responses(self) -> Array:
        return self.block.numbers[self.method.response]

    @cached_property
    def weights(self) -> Array:
        return evaluate_float_rows(self.method.weight_tree, self.block)

    @cached_property
    def unfitted_reasons(self) -> dict[int, str]:
        """Why each usable calibrator that cannot enter the regression does not."""
        reasons: dict[int, str] = {}
        is_usable = self.is_calibrator & self.is_used
        for index in np.flatnonzero(is_usable & ~((self.weights > 0) & (self.weights < np.inf))).tolist():
            reasons[index] = _("Its weight is not a positive number, so it is not fitted.")
        if not self.method.fits_zero_standards:
            for index in np.flatnonzero(is_usable & (self.nominals == 0)).tolist():
                reasons[index] = _("A zero standard is not part of the regression under ICH M10.")
        return reasons


class RunCalibration(FrozenDataclass):
    """A run with a curve, which was fitted without the `rejected` standards."""

    run: Run
    rejected: Mapping[int, str] = field(default_factory=dict)  # the reason, by the well's index
    outcome: Fit | str = ""  # the fit, or why there is none

    @cached_property
    def is_fitted(self) -> Array:
        is_fitted = self.run.is_calibrator & self.run.is_used
        is_fitted[[*self.run.unfitted_reasons, *self.rejected]] = False
        return np.asarray(is_fitted)

    @cached_property
    def _curve_or_problem(self) -> CalibrationCurve | str:
        try:
            return self.outcome if isinstance(self.outcome, str) else CalibrationCurve(self.outcome)
        except InputError as error:
            return error.text

    @property
    def curve(self) -> CalibrationCurve | None:
        return None if isinstance(self._curve_or_problem, str) else self._curve_or_problem

    @cached_property
    def found(self) -> Array:
        """The back-calculated value of each calibrator and control, excluded ones too."""
        run, found = self.run, np.full(len(self.run.nominals), np.nan)
        if self.curve is not None:
            is_reference = (run.is_calibrator | (run.wells.roles == "qc")) & np.isfinite(run.responses)
            targets = self.curve.transform_readings(run.responses[is_reference])
            found[is_reference] = solve_inputs(self.curve, targets)[0]
        return np.asarray(found * run.wells.dilutions)

    @cached_property
    def recoveries(self) -> Array:
        return np.where(self.run.nominals == 0, np.nan, 100 * self.found / self.run.nominals)

    @cached_property
    def _errors(self) -> Array:
        """The relative error, in percent, of the used wells that are evaluated together with each well."""
        run = self.run
        sums = np.bincount(run.unit_indices, np.where(run.is_used, self.recoveries - 100, 0))
        return np.asarray((sums / np.bincount(run.unit_indices, run.is_used))[run.unit_indices])

    @cached_property
    def passed(self) -> Array:
        passed = np.abs(self._errors) <= self.run.tolerances + RECOVERY_ROUNDING
        passed[list(self.rejected)] = False
        return np.asarray(passed)

    def get_outcomes(self, is_selected: Array) -> Outcomes:
        indices = np.unique(self.run.unit_indices[is_selected])
        return Outcomes(self.run.nominals[indices], self.passed[indices])

    @cached_property
    def range(self) -> QuantificationRange | None:
        run, criteria = self.run, self.run.method.criteria
        if criteria is None:
            levels = run.nominals[run.is_standard & self.is_fitted]
        else:
            levels = self.get_outcomes(run.is_standard).split_levels(criteria)[0]
        if self.curve is None or not len(levels):
            return None
        return QuantificationRange(low=float(levels.min()), high=float(levels.max()))

    @cached_property
    def checks(self) -> list[Check]:
        run, criteria = self.run, self.run.method.criteria
        if isinstance(self._curve_or_problem, str):
            text = _("There is no valid curve. {problem}", problem=self._curve_or_problem)
            return [Check(rule="curve", passed=False, text=text, source=None)]
        if criteria is None:
            return []
        controls = self.get_outcomes(run.is_control)
        sample_count = len(np.unique(run.replicate_indices[run.wells.roles == "sample"]))
        covered_count = rules.count_covered_levels((run.nominals / run.wells.dilutions)[run.is_control], self.range)
        return [
            *rules.check_standards(criteria, self.get_outcomes(run.is_standard)),
            *rules.check_control_design(criteria, controls, sample_count, covered_count),
            *rules.check_controls(criteria, controls),
        ]

    @property
    def verdict(self) -> Verdict:
        if self.run.method.criteria is None:
            return "not_evaluated"
        return "accepted" if all(check.passed for check in self.checks) else "rejected"

    @cached_property
    def has_failed_dilution_controls(self) -> bool:
        criteria, controls = self.run.method.criteria, self.get_outcomes(self.run.is_dilution_control)
        return criteria is not None and not all(check.passed for check in rules.check_controls(criteria, controls))

    def list_rejections(self) -> list[RunCalibration]:
        """Return a calibration, not yet fitted, without each of the worst failed standards.

        There is none once so many standards are out that no further refit could meet the criteria.
        """
        run, criteria = self.run, self.run.method.criteria
        if criteria is None or self.curve is None:
            return []
        failed_units = np.unique(run.unit_indices[run.is_standard & self.is_fitted & ~self.passed])
        remaining_count = len(np.unique(run.unit_indices[run.is_standard & self.is_fitted])) - 1
        standard_count = len(np.unique(run.unit_indices[run.is_standard]))
        if not rules.meets_fraction(remaining_count, standard_count, criteria.standard_fraction):
            return []
        excesses = np.nan_to_num(np.abs(self._errors) / run.tolerances, nan=np.inf)[failed_units]
        candidates = []
        for unit in failed_units[np.argsort(-excesses, kind="stable")][:_MAX_REJECTION_CANDIDATES].tolist():
            reason = _("It failed: its reading is off the curve.")
            if np.isfinite(self._errors[unit]):
                reason = _(
                    "It failed: it read back at {recovery}%, outside ±{tolerance}%.",
                    recovery=format_number(round(100 + self._errors[unit], 2)),
                    tolerance=format_number(run.tolerances[unit]),
                )
            indices = np.flatnonzero((run.unit_indices == unit) & self.is_fitted).tolist()
            candidates.append(RunCalibration(run, {**self.rejected, **dict.fromkeys(indices, reason)}))
        return candidates


def fit_runs(calibrations: Sequence[RunCalibration]) -> list[RunCalibration]:
    """Fit the calibrations, which share a method, as the groups of one call of `fit`."""
    outcomes: dict[int, Fit | str] = {}
    blocks = []
    for index, calibration in enumerate(calibrations):
        run = calibration.run
        if not calibration.is_fitted.any():
            outcomes[index] = _("No standard has a usable reading.")
        elif run.method.subtracts_blank and run.blank_mean is None:
            outcomes[index] = _("No blank has a usable reading to subtract.")
        else:
            blocks.append(run.block.take(calibration.is_fitted))
            blocks[-1].labels[_FIT_COLUMN] = Labels(np.zeros(len(blocks[-1]), dtype=np.intp), (str(index),))
    if blocks:
        method = calibrations[0].run.method
        table = GroupTable(method.schema, build_partitions(concatenate_blocks(blocks)))
        fits = fit(table, method.model, method.objective, by=_FIT_COLUMN, absent_labels="allow", **method.fit_options)
        for group in fits.groups:
            is_valid = group.fit is not None and group.fit.answered and group.params is not None
            problem = group.problem or _("The fit is {status}.", status=group.status)
            outcomes[int(group.name)] = group.fit if is_valid and group.fit else problem
    return [replace(calibration, outcome=outcomes[index]) for index, calibration in enumerate(calibrations)]


def reject_failed_standards(calibrations: Sequence[RunCalibration]) -> list[RunCalibration]:
    """Reject one failed standard in each run and refit (§3.2.4, §3.3.2), until none fails or too few are left.

    An outlier with high leverage makes its neighbours fail by more than itself. So the one to go is the failed standard
    without which the others fit best.
    """
    results, pending = list(calibrations), list(range(len(calibrations)))
    while pending:
        trials = [(index, trial) for index in pending for trial in results[index].list_rejections()]
        fitted = fit_runs([trial for _index, trial in trials])
        pending = []
        for (index, _trial), trial in sorted(zip(trials, fitted, strict=True), key=lambda pair: _get_scatter(pair[1])):
            if index not in pending:
                results[index] = trial
                pending.append(index)
    return results


def _get_scatter(calibration: RunCalibration) -> float:
    if isinstance(calibration.outcome, str) or calibration.outcome.undetermined:
        return np.inf
    return calibration.outcome.uncertainty.residual_sd or calibration.outcome.value or 0.0

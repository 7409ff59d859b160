"""Dimensional analysis of one linear constraint over parameters that have units."""

from collections.abc import Collection, Iterable, Mapping
from fractions import Fraction
from typing import Self

from steelyard.errors import InputError
from steelyard.expressions.units import (
    Unit,
    format_unit,
    get_conversion,
    get_unit_registry,
    have_same_dimension,
    parse_unit,
)
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _


class ConstraintUnitError(InputError):
    """A constraint combines parameters of different dimensions, or has a constant whose unit is ambiguous."""


class ParameterUnits(FrozenDataclass):
    """The units that constraints are checked against. They are held as text, since Pint's do not survive pickling."""

    parameter_units: Mapping[str, str]  # omits the parameters whose unit is unknown
    predictor_unit: str  # of the model's right side
    column_units: tuple[str, ...]

    @classmethod
    def from_units(cls, units: Mapping[str, Unit], predictor_unit: str | None, column_units: Iterable[str]) -> Self:
        parameter_units = {name: str(unit) for name, unit in units.items()}
        return cls(parameter_units, predictor_unit or "", tuple(dict.fromkeys(column_units)))

    def convert_constraint(
        self, coefficients: Mapping[str, Fraction], bound: Fraction, scaled_names: Collection[str], text: str
    ) -> tuple[Mapping[str, Fraction], Fraction]:
        """Rewrite Σ coefficient·parameter ≤ bound for parameter values in their own units.

        `coefficients` is in the order written, and `scaled_names` are the parameters written with a numeric factor.
        A parameter of unknown unit is taken to be in the unit that the constraint requires.
        """
        units = {
            name: get_unit_registry().parse_units(self.parameter_units[name])
            for name in coefficients
            if name in self.parameter_units
        }
        if len(coefficients) == 1 or not units:
            return coefficients, bound
        first_name, first_unit = next(iter(units.items()))
        incompatible_name = next(
            (name for name, unit in units.items() if not have_same_dimension(unit, first_unit)), None
        )
        if incompatible_name is not None:
            if self._is_prediction(units, scaled_names):
                return coefficients, bound
            raise _make_dimension_error(text, first_name, incompatible_name, units)

        target = self._choose_unit(list(units.values()), bound)
        # A homogeneous constraint means the same at every scale. A contrast also means the same at every zero point.
        is_homogeneous = bound == 0
        is_contrast = is_homogeneous and sum(coefficients.values()) == 0
        converted = dict(coefficients)
        for name, unit in units.items():
            factor, offset = get_conversion(unit, target)
            is_ambiguous = (factor != 1 and not is_homogeneous) or (offset != 0 and not is_contrast)
            if is_ambiguous and not target.dimensionless:
                raise _make_ambiguity_error(text, target, unit)
            converted[name] *= factor
            bound -= coefficients[name] * offset
        return converted, bound

    def _is_prediction(self, units: Mapping[str, Unit], scaled_names: Collection[str]) -> bool:
        """Return whether each term is in the predictor's unit, with a numeric factor read as a value of the data."""
        predictor_unit = parse_unit(self.predictor_unit)
        return all(
            name in scaled_names
            or (have_same_dimension(unit, predictor_unit) and get_conversion(unit, predictor_unit)[0] == 1)
            for name, unit in units.items()
        )

    def _choose_unit(self, units: list[Unit], bound: Fraction) -> Unit:
        """Return the unit in which the terms are added: a pure number for ratios such as cm/mm, else the first one."""
        first = units[0]
        if not first.dimensionless:
            # A temperature difference has no zero point, so temperatures cannot be converted to it.
            return next((unit for unit in units if "delta_" not in str(unit)), first)
        is_shared = all(unit == first for unit in units)
        if is_shared and (bound == 0 or any(first == parse_unit(text) for text in self.column_units)):
            return first
        return get_unit_registry().dimensionless


def _make_dimension_error(text: str, first_name: str, second_name: str, units: Mapping[str, Unit]) -> InputError:
    return ConstraintUnitError(
        _(
            "In the constraint {text}, {first} is in {first_unit} and {second} is in {second_unit}: unlike things "
            "cannot be added or compared. Check the units. To constrain a prediction, multiply each slope by the "
            "value of its column, as in 1*a + b == 3.",
            text=text,
            first=first_name,
            first_unit=format_unit(units[first_name]) or "1",
            second=second_name,
            second_unit=format_unit(units[second_name]) or "1",
        )
    )


def _make_ambiguity_error(text: str, first_unit: Unit, second_unit: Unit) -> InputError:
    return ConstraintUnitError(
        _(
            "The constraint {text} could be in {first_unit} or in {second_unit}, and the two readings differ. Declare "
            "the outcome's unit and convert the columns to one unit, or constrain each parameter separately.",
            text=text,
            first_unit=format_unit(first_unit),
            second_unit=format_unit(second_unit),
        )
    )

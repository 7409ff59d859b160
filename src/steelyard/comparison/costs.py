"""Costs other than the loss: their weighted sum at the user's exchange rates, and the Pareto frontier."""

from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from steelyard.comparison.envelope import build_flips, build_intervals, compute_lower_envelope
from steelyard.comparison.quantities import Quantity, parse_quantity
from steelyard.comparison.ranking import compute_ranks
from steelyard.comparison.rounding import BoundedValue, Scalar, merge_ties, to_scalar
from steelyard.data.table import format_label
from steelyard.errors import InputError, suggest_choices
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.results.comparison import LOSS_NAME, CandidateCost, RateSensitivity
from steelyard.tolerances import TIE_TOLERANCE
lazy from steelyard.expressions.units import (
    format_unit,
    get_conversion,
    get_difference_unit,
    get_unit_registry,
    have_same_dimension,
    parse_unit,
)

_UNITLESS_ZERO = Quantity(Fraction(0), None)  # compatible with every unit


class ExactCost(FrozenDataclass):
    """One cost for every candidate, converted to a common unit."""

    unit: str | None
    magnitudes: dict[str, Fraction]

    def to_record(self, name: str) -> CandidateCost:
        values = {candidate: float(magnitude) for candidate, magnitude in self.magnitudes.items()}
        return CandidateCost(name=name, unit=self.unit, values=values)


def parse_costs(costs: Any, candidate_names: Collection[str]) -> dict[str, ExactCost]:
    """Validate and parse the `costs` argument."""
    if costs is None:
        return {}
    if not isinstance(costs, Mapping) or not all(isinstance(values, Mapping) for values in costs.values()):
        raise InputError(
            _(
                "costs must map each cost name to a value for every candidate, such as "
                '{"wait": {"A": "120 ms", "B": "40 ms"}}.'
            )
        )
    if LOSS_NAME in costs:
        raise InputError(_("In costs, the name loss is reserved for the value of the objective. Rename that cost."))
    return {str(name): _parse_cost(str(name), values, candidate_names) for name, values in costs.items()}


def _parse_cost(cost_name: str, values: Mapping[Any, Any], candidate_names: Collection[str]) -> ExactCost:
    values = {format_label(name): value for name, value in values.items()}
    for name in values:
        if name not in candidate_names:
            hint = suggest_choices(name, candidate_names)
            raise InputError(_("In {cost}, {name} is not a candidate. {hint}", cost=cost_name, name=name, hint=hint))
    for name in candidate_names:
        if name not in values:
            raise InputError(
                _(
                    "In costs, candidate {name} has no {cost}. Specify a value for every candidate; it may be 0.",
                    name=name,
                    cost=cost_name,
                )
            )
    labels = {name: _("The {cost} of {name}", cost=cost_name, name=name) for name in candidate_names}
    quantities = {name: parse_quantity(values[name], label) for name, label in labels.items()}
    unit = next((quantity.unit for quantity in quantities.values() if quantity.unit), None)
    magnitudes = {
        name: quantity.magnitude if quantity == _UNITLESS_ZERO else quantity.convert_to(unit, labels[name])
        for name, quantity in quantities.items()
    }
    return ExactCost(unit, magnitudes)


class ExchangeRates(FrozenDataclass):
    """The rates that convert the loss and each cost into one total.

    In the methods, `losses` maps each candidate to its value under the objective.
    """

    total_unit: str | None
    rates: dict[str, Quantity]
    unit_factors: dict[str, Fraction]  # convert (magnitude of rate) × (magnitude of cost) to `total_unit`
    costs: dict[str, ExactCost]
    exact: bool

    def _compute_slope(self, rate_name: str, candidate: str, losses: Mapping[str, BoundedValue]) -> BoundedValue:
        """Return the derivative of a candidate's total with respect to one rate."""
        if rate_name == LOSS_NAME:
            value, error = losses[candidate]
        else:
            value, error = to_scalar(self.costs[rate_name].magnitudes[candidate], self.exact), 0
        if not self.exact and abs(value) != np.inf:
            error += TIE_TOLERANCE * abs(value)
        factor = self.unit_factors[rate_name]
        return BoundedValue(value * factor, error * factor)

    def compute_totals(self, losses: Mapping[str, BoundedValue], exclude: str | None = None) -> dict[str, BoundedValue]:
        """Return each candidate's total, without the term of the rate named `exclude`."""
        totals = {}
        for candidate in losses:
            total = error = to_scalar(0, self.exact)
            for rate_name, rate in self.rates.items():
                if rate_name != exclude:
                    slope = self._compute_slope(rate_name, candidate, losses)
                    total += rate.magnitude * slope.value
                    error += rate.magnitude * slope.error
            totals[candidate] = BoundedValue(total, error)
        return totals

    def compute_offsets(self, losses: Mapping[str, BoundedValue]) -> dict[str, Scalar]:
        """Return each candidate's other costs in excess of the lowest, in units of the objective's value."""
        loss_rate = self.rates[LOSS_NAME].magnitude * self.unit_factors[LOSS_NAME]
        other_costs = merge_ties(list(self.compute_totals(losses, exclude=LOSS_NAME).values()))
        lowest = min(other_costs, default=0)
        return {candidate: (cost - lowest) / loss_rate for candidate, cost in zip(losses, other_costs, strict=True)}

    def compute_sensitivities(self, losses: Mapping[str, BoundedValue]) -> list[RateSensitivity]:
        """Find the winner as a function of each rate, with the other rates fixed."""
        candidates = list(losses)
        sensitivities = []
        for rate_name, rate in self.rates.items():
            intercepts = list(self.compute_totals(losses, exclude=rate_name).values())
            slopes = [self._compute_slope(rate_name, candidate, losses) for candidate in candidates]
            segments = compute_lower_envelope(candidates, intercepts, slopes) if candidates else []
            sensitivities.append(
                RateSensitivity(
                    name=rate_name,
                    rate=float(rate.magnitude),
                    unit=rate.unit,
                    slopes={name: float(slope.value) for name, slope in zip(candidates, slopes, strict=True)},
                    leads=build_intervals(segments),
                    flips=build_flips(segments),
                    exact_factor=rate.magnitude * self.unit_factors[rate_name] if self.exact else None,
                )
            )
        return sensitivities


def parse_rates(
    rates: Any, costs: dict[str, ExactCost], loss_unit: str | None, bounded_costs: Collection[str], exact: bool
) -> ExchangeRates | None:
    """Validate and parse the `rates` argument. Only `bounded_costs`, which have a requirement, may lack a rate."""
    if rates is None:
        return None
    if not isinstance(rates, Mapping):
        raise InputError(_('rates must map loss and each cost name to an exchange rate, such as {"wait": "5 CNY/s"}.'))
    if not rates:
        return None
    units = {LOSS_NAME: loss_unit} | {name: cost.unit for name, cost in costs.items()}
    for name in rates:
        if name not in units:
            hint = suggest_choices(str(name), units)
            raise InputError(_("In rates, there is no cost {name}. {hint}", name=name, hint=hint))
    for name in units:
        if name not in rates and name not in bounded_costs:
            raise InputError(
                _("rates has no rate for {name}, and there is no default. Add one, or omit rates.", name=name)
            )
    parsed = {name: parse_quantity(rates[name], _("The rate for {name}", name=name)) for name in units if name in rates}
    if parsed[LOSS_NAME].magnitude <= 0 or any(rate.magnitude < 0 for rate in parsed.values()):
        raise InputError(_("The rate for the loss must be above 0, and no other rate may be below 0."))
    parsed = {name: rate for name, rate in parsed.items() if rate != _UNITLESS_ZERO}
    total_unit, unit_factors = _find_common_unit(parsed, units)
    return ExchangeRates(total_unit, parsed, unit_factors, costs, exact)


def _find_common_unit(
    rates: dict[str, Quantity], cost_units: dict[str, str | None]
) -> tuple[str | None, dict[str, Fraction]]:
    """Return the simplest unit among the products rate × cost, and the factor that converts each product to it."""
    if not any(rate.unit or cost_units[name] for name, rate in rates.items()):
        return None, dict.fromkeys(rates, Fraction(1))
    products = {
        name: get_difference_unit(parse_unit(rate.unit or "")) * get_difference_unit(parse_unit(cost_units[name] or ""))
        for name, rate in rates.items()
    }
    reduced = {
        name: get_unit_registry().Quantity(1.0, unit).to_reduced_units().units for name, unit in products.items()
    }
    common_unit = min(reduced.values(), key=lambda unit: (len(unit.dimensionality), len(format_unit(unit))))
    for name, product in products.items():
        if not have_same_dimension(product, common_unit):
            raise InputError(
                _(
                    "The rate for {name} converts {unit} to {converted}, which cannot be added to {expected}. Correct "
                    "the rate's unit, or declare the outcome's unit with units= (--unit).",
                    name=name,
                    unit=cost_units[name] or _("dimensionless"),
                    converted=format_unit(reduced[name]) or _("dimensionless"),
                    expected=format_unit(common_unit) or _("dimensionless"),
                )
            )
    factors = {name: get_conversion(product, common_unit)[0] for name, product in products.items()}
    return format_unit(common_unit) or None, factors


def find_pareto_frontier(losses: Mapping[str, BoundedValue], costs: Mapping[str, ExactCost]) -> list[str]:
    """Return the candidates that no other dominates on the loss and the costs, in order of loss."""
    loss_ranks = compute_ranks(losses)
    criteria = [loss_ranks]
    for cost in costs.values():
        criteria.append(compute_ranks({name: BoundedValue(cost.magnitudes[name]) for name in losses}))
    rank_matrix = np.array([[ranks[name] for name in loss_ranks] for ranks in criteria]).T
    frontier = []
    for name, ranks in zip(loss_ranks, rank_matrix, strict=True):
        dominates = (rank_matrix <= ranks).all(axis=1) & (rank_matrix < ranks).any(axis=1)
        if not dominates.any():
            frontier.append(name)
    return frontier

"""Parse, format and convert units, using Pint."""

import math
import re
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

lazy import pint

from steelyard.errors import InputError
from steelyard.expressions.parser import HOMOGLYPHS, SUPERSCRIPTS
from steelyard.i18n import _, format_list

type Unit = Any  # a pint.Unit of the application's registry

# Each of these is the base unit of its own dimension, so it converts to no other.
_CURRENCIES = ("CNY", "USD", "EUR", "GBP", "JPY", "HKD", "TWD", "KRW", "INR", "CHF", "CAD", "AUD", "SGD")
_LABORATORY_UNITS = ("RFU", "RLU", "OD", "IU", "CFU", "NTU", "cells", "copies", "bp", "nt", "pcs", "units")
_LOGARITHMIC_UNITS = ("pH", "dB", "dBm")
_CHINESE_UNITS = {
    "千米": "km", "公里": "km", "米": "m", "分米": "dm", "厘米": "cm", "毫米": "mm", "微米": "µm", "纳米": "nm",
    "平方米": "(m**2)", "平方厘米": "(cm**2)", "平方毫米": "(mm**2)", "立方米": "(m**3)",
    "吨": "t", "千克": "kg", "公斤": "kg", "克": "g", "毫克": "mg", "微克": "µg", "纳克": "ng",
    "升": "L", "毫升": "mL", "微升": "µL", "摩尔": "mol", "毫摩尔": "mmol", "微摩尔": "µmol",
    "年": "year", "天": "day", "小时": "hour", "分钟": "min", "秒": "s", "毫秒": "ms", "微秒": "µs",
    "摄氏度": "°C", "℃": "°C", "华氏度": "°F", "开尔文": "K", "伏": "V", "毫伏": "mV", "安": "A", "毫安": "mA",
    "瓦": "W", "千瓦": "kW", "千瓦时": "kWh", "牛": "N", "帕": "Pa", "千帕": "kPa", "比特": "bit", "奈特": "nat",
    "元": "CNY", "人民币": "CNY", "美元": "USD", "欧元": "EUR", "英镑": "GBP", "日元": "JPY", "港元": "HKD", "每": "/",
    "万元": "万CNY", "亿元": "亿CNY", "分贝": "dB",
}  # fmt: skip
_CHINESE_UNIT = re.compile("|".join(sorted(_CHINESE_UNITS, key=len, reverse=True)))
# Abbreviations that Pint lacks, or reads as a prefix and an unrelated unit: pct would be a picocarat.
_ALIASES = {"RPM": "rpm", "pct": "percent", "ac": "acre", "doz": "dozen", "unit": "units"}
_DEFINITIONS = (
    "ppb = 1e-9", "ppmv = 1e-6", "ppbv = 1e-9", "pptv = 1e-12", "pp = 1e-2", "dozen = 12 * pcs",
    # These have no symbol, since Pint's would be ambiguous when a result's unit is parsed again.
    "kilotonne = 1000 * metric_ton", "short_ton = 2000 * pound", "grain = 64.79891 * milligram",
    "kilobit = 1e3 * bit = kbit", "megabit = 1e6 * bit = Mbit", "gigabit = 1e9 * bit = Gbit",
    "MMBtu = 1e6 * Btu",
)  # fmt: skip
# Abbreviations with several meanings in common use, and an unambiguous spelling of each meaning.
AMBIGUOUS_UNITS = {
    "mt": ("t", "Mt"), "MT": ("t", "Mt"), "kt": ("kilotonne", "knot"), "ton": ("t", "short_ton", "long_ton"),
    "ppt": ("‰", "pptv", "ng/kg"), "mb": ("mbar", "MB"), "kb": ("kbit", "kB", "kbp"), "Mb": ("Mbit", "MB", "Mbp"),
    "Gb": ("Gbit", "GB", "Gbp"), "mbps": ("Mbit/s", "MB/s"), "MBtu": ("kBtu", "MMBtu"), "MM": ("mm", "mM"),
    "tons": ("t", "short_ton", "long_ton"),
    "gr": ("g", "grain"), "fps": ("ft/s", "Hz"), "pa": ("Pa", "1/year"), "PA": ("Pa", "pA"), "PM": ("pM", "pm"),
}  # fmt: skip
# A prefix on one of these is an abbreviation of something else: mbbl is a thousand barrels, and ma a milliampere.
_UNPREFIXED_UNITS = frozenset({
    "acre", "barrel", "carat", "cup", "day", "foot", "hour", "knot", "mile", "minute", "nit", "ounce", "pint", "point",
    "speed_of_light", "technical_atmosphere", "ton", "unified_atomic_mass_unit",
})  # fmt: skip
_LARGE_PREFIX_UNITS = frozenset({"metric_ton", "year", *_CURRENCIES})  # mUSD is a million dollars
_LARGE_PREFIXES = ("deci", "kilo", "mega", "giga")  # and dt, the decitonne of crop yields
_UNIT_NAME = re.compile(r"[^\W\d⁰¹²³⁴-⁹]+")
_PERCENT_BASIS = re.compile(r"\b(?:mol|wt|vol|at)\s*%")  # Pint would multiply by the mole
_CYCLE_RATE = re.compile("hertz|revolutions_per")
_MAX_LENGTH = 100
# Only small literal exponents are accepted, since Pint would evaluate a power tower of any height.
_EXPONENT = re.compile(r"(?:\*\*|\^)\s*-?\d{1,2}(?:\.\d+)?(?!\s*(?:\*\*|\^|\d))|⁻?[⁰¹²³⁴-⁹]{1,2}(?![⁰¹²³⁴-⁹])")
_POWER_OR_NUMBER = re.compile(r"\*\*|\^|[⁰¹²³⁴-⁹]|\b\d")
_SUPERSCRIPT_DECIMAL = re.compile("⁻?[⁰¹²³⁴-⁹]+⋅[⁰¹²³⁴-⁹]+")  # Pint prints fractional powers so, but cannot parse them


@cache
def get_unit_registry() -> Any:
    """Return the application's Pint registry."""
    units: Any = pint.UnitRegistry(on_redefinition="ignore")
    for name in (*_CURRENCIES, *_LABORATORY_UNITS, *_LOGARITHMIC_UNITS):
        units.define(f"{name} = [{name}]")
    units.define(f"nat = {1 / math.log(2)!r} * bit")
    units.define("万CNY = 1e4 * CNY")
    units.define("亿CNY = 1e8 * CNY")
    for definition in _DEFINITIONS:
        units.define(definition)
    return units


@lru_cache(maxsize=256)
def parse_unit(text: str) -> Unit:
    """Parse a unit. Raise `InputError` unless it is a known unit on a linear scale."""
    normalised = _normalise_unit_text(text)
    _check_unit_names(normalised[:_MAX_LENGTH])
    without_exponents = re.sub("^1(/|$)", "", _EXPONENT.sub("", normalised))
    try:
        if len(normalised) > _MAX_LENGTH or _POWER_OR_NUMBER.search(without_exponents):
            raise ValueError("unsupported exponent or numeric factor")
        unit = get_unit_registry().parse_units(normalised)
        if not _is_linear_scale(unit):
            raise ValueError("nonlinear scale")
    except Exception as error:  # Pint's parser raises many exception types, with no common base class
        raise InputError(
            _("{unit} is not a known unit. Write it like cm, mg/L, m/s**2 or CNY.", unit=repr(text[:60]))
        ) from error
    return unit


def _normalise_unit_text(text: str) -> str:
    text = _SUPERSCRIPT_DECIMAL.sub(lambda match: "**" + match[0].replace("⋅", ".").translate(SUPERSCRIPTS), text)
    text = _CHINESE_UNIT.sub(lambda match: _CHINESE_UNITS[match[0]], text.translate(HOMOGLYPHS))
    return _UNIT_NAME.sub(lambda match: _ALIASES.get(match[0], match[0]), _PERCENT_BASIS.sub("%", text)).strip()


def _check_unit_names(text: str) -> None:
    """Reject an abbreviation that Pint would accept with a meaning that its writer is unlikely to intend."""
    for name in _UNIT_NAME.findall(text):
        parses = get_unit_registry().parse_unit_name(name)
        if meanings := AMBIGUOUS_UNITS.get(name):
            raise InputError(
                _("The unit {unit} is ambiguous. Write one of: {units}.", unit=name, units=format_list(meanings))
            )
        if not parses or any(not prefix and not suffix for prefix, _base, suffix in parses):
            continue
        prefix, base, _suffix = parses[0]
        if prefix and (base in _UNPREFIXED_UNITS or (base in _LARGE_PREFIX_UNITS and prefix not in _LARGE_PREFIXES)):
            raise InputError(
                _(
                    "The unit {unit} would be read as {reading}. Write the unit's full name, without a prefix.",
                    unit=name,
                    reading=f"{prefix}-{base}",
                )
            )


def _is_linear_scale(unit: Unit) -> bool:
    zero, one, two = (get_unit_registry().Quantity(value, unit).to_root_units().magnitude for value in (0.0, 1.0, 2.0))
    return bool(zero < one < math.inf) and math.isclose(two - one, one - zero)


def format_unit(unit: Unit) -> str:
    """Format a unit with symbols, as in cm/s². A pure number gives ""."""
    return f"{unit:~P}"


def get_difference_unit(unit: Unit) -> Unit:
    """Return the unit of a difference of two values, such as Δ°C for °C."""
    return (get_unit_registry().Quantity(1.0, unit) - get_unit_registry().Quantity(0.0, unit)).units


def format_residual_unit(outcome_unit: str | None, power: float = 1) -> str | None:
    """Format the unit of residual**power."""
    return None if outcome_unit is None else format_unit(get_difference_unit(parse_unit(outcome_unit)) ** power)


def have_same_dimension(first: Unit, second: Unit) -> bool:
    """Return whether two units have the same dimension."""
    return bool(first.dimensionality == second.dimensionality)


def get_conversion(source: Unit, target: Unit) -> tuple[Fraction, Fraction]:
    """Return the factor and offset for which value in `target` = factor·value in `source` + offset."""
    if source == target:
        return Fraction(1), Fraction(0)
    factor = get_unit_registry().Quantity(1.0, get_difference_unit(source)).to(get_difference_unit(target)).magnitude
    if _CYCLE_RATE.search(f"{source} {target}") and source.dimensionality == {"[time]": -1}:
        # Pint counts rpm in radians and hertz in cycles, and treats a radian as 1. A cycle is 2π radians.
        factor *= math.tau ** (_get_radian_exponent(target) - _get_radian_exponent(source))
    is_difference = "delta_" in str(source) or "delta_" in str(target)
    offset = 0.0 if is_difference else get_unit_registry().Quantity(0.0, source).to(target).magnitude
    return _recover_fraction(factor), _recover_fraction(offset)


def _get_radian_exponent(unit: Unit) -> float:
    return float(dict(get_unit_registry().Quantity(1.0, unit).to_root_units().unit_items()).get("radian", 0))


def _recover_fraction(value: float) -> Fraction:
    """Recover the short decimal or ratio that defines a conversion, from Pint's floating-point approximation."""
    candidate = Fraction(value).limit_denominator(10_000)
    if 1e-12 < value < 1e-4:  # a unit fraction, as from milliseconds to minutes
        candidate = Fraction(1, round(1 / value))
    return candidate if math.isclose(candidate, value, rel_tol=1e-14) else Fraction(f"{value:.15g}")

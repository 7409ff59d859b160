"""Penalties on a model's parameters: the lasso (Tibshirani 1996), ridge, and the elastic net (Zou and Hastie 2005)."""

from dataclasses import replace
from fractions import Fraction
from functools import lru_cache

from steelyard.errors import InputError
from steelyard.expressions.ast import Name, Node, StringLiteral, list_names, list_summands
from steelyard.expressions.constraints import evaluate_number
from steelyard.expressions.parser import parse_expression
from steelyard.expressions.printer import format_expression
from steelyard.formatting import format_round_trip
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _
from steelyard.objective.call_settings import iter_settings, split_call

# The share of the strength that multiplies Σ|s·β|. The remainder multiplies Σ(s·β)². None: the setting `l1` gives it.
_L1_RATIOS = {"lasso": Fraction(1), "ridge": Fraction(0), "elastic_net": None}
_MAX_STRENGTH = 10**150  # its square must be finite


class PenaltyTerm(FrozenDataclass):
    """strength · Σ (l1_ratio·|s·β| + (1 − l1_ratio)·(s·β)²), over the parameters that `on` selects."""

    strength: Fraction | None  # None if a path or cross-validation supplies it
    l1_ratio: Fraction
    is_scaled: bool = True  # s is the column's standard deviation, and not 1
    on: Node | None = None  # None selects every parameter but the intercept

    def __str__(self) -> str:
        name = next(name for name, ratio in _L1_RATIOS.items() if ratio in (self.l1_ratio, None))
        settings = [] if self.strength is None else [_format_fraction(self.strength)]
        if _L1_RATIOS[name] is None:
            settings.append(f"l1={_format_fraction(self.l1_ratio)}")
        if not self.is_scaled:
            settings.append("scale=none")
        if self.on is not None:
            settings.append(f"on={format_expression(self.on)}")
        return f"{name}({', '.join(settings)})" if settings else name


class Penalty(FrozenDataclass):
    """A sum of terms. Those without a strength share one, which a path varies."""

    terms: tuple[PenaltyTerm, ...]
    is_tuned: bool = False  # cross-validation chooses the shared strength

    def __str__(self) -> str:
        return " + ".join(map(str, self.terms))

    @property
    def needs_strength(self) -> bool:
        return any(term.strength is None for term in self.terms)

    def with_strength(self, strength: float) -> Penalty:
        """Return the penalty with the shared strength set to the shortest decimal that rounds to `strength`."""
        value = Fraction(repr(float(strength)))
        return Penalty(tuple(replace(term, strength=value) if term.strength is None else term for term in self.terms))


def _format_fraction(value: Fraction) -> str:
    decimal = format_round_trip(float(value))
    return decimal if Fraction(decimal) == value else str(value)


@lru_cache(maxsize=256)
def read_penalty(text: str) -> Penalty:
    """Parse a sum of named penalties with their settings."""
    node = parse_expression(text)
    nodes = list_summands(node)
    terms, tuned_flags = zip(*(_read_term(term, text) for term in nodes), strict=True)
    return Penalty(terms, any(tuned_flags))


def _read_term(node: Node, text: str) -> tuple[PenaltyTerm, bool]:
    """Return the term, and whether its strength is `cv`."""
    name, arguments = split_call(node)
    if name.lower() not in _L1_RATIOS:
        raise InputError(
            _("{text} is not a penalty. Write lasso(a), ridge(a), elastic_net(a, l1=r), or a sum of these.", text=text)
        )
    l1_ratio = _L1_RATIOS[name.lower()]
    settings = _bind_settings(arguments, ("strength", "scale", "on", *(["l1"] if l1_ratio is None else [])), text)
    if l1_ratio is None:
        l1_ratio = _read_number(settings.get("l1"), 1)
        if l1_ratio is None:
            raise InputError(_("In {text}, l1 must be a number from 0 to 1, as in elastic_net(a, l1=0.5).", text=text))
    is_tuned = _read_word(settings.get("strength")) == "cv"
    strength = _read_number(settings.get("strength"), _MAX_STRENGTH)
    if strength is None and "strength" in settings and not is_tuned:
        raise InputError(_("In {text}, the strength must be a number from 0 to 1e150, or cv.", text=text))
    scale = _read_word(settings.get("scale", Name("sd")))
    if scale not in ("sd", "none"):
        raise InputError(_("In {text}, scale must be sd (the default) or none.", text=text))
    return PenaltyTerm(strength, l1_ratio, scale == "sd", settings.get("on")), is_tuned


def _bind_settings(arguments: tuple[Node, ...], names: tuple[str, ...], text: str) -> dict[str, Node]:
    """Match the arguments to `names`, of which only the first may be positional."""

    def describe_error(argument: str) -> str:
        template_values = {"text": text, "arg": argument, "names": ", ".join(names)}
        return _("In {text}, {arg} is not a setting of this penalty. It takes: {names}.", **template_values)

    return dict(iter_settings(arguments, names, 1, describe_error))


def _read_word(node: Node | None) -> str | None:
    match node:
        case Name(word) | StringLiteral(word):
            return word.lower()
    return None


def _read_number(node: Node | None, limit: int) -> Fraction | None:
    """Return the value of a constant expression from 0 to `limit`, or None for anything else."""
    if node is None or list_names(node) or isinstance(node, StringLiteral):
        return None
    value = evaluate_number(node)
    return value if 0 <= value <= limit else None

"""The `records_needed` function: the sample size for a given tolerance."""

import math
from fractions import Fraction
from statistics import NormalDist
from typing import Annotated

from steelyard.errors import InputError
from steelyard.formatting import format_number
from steelyard.i18n import _
from steelyard.options import ConfidenceLevel, Language, LossRange, LossVariance, Option
from steelyard.results.result import public_api
from steelyard.results.risk import Guarantee, RecordsNeeded, RequiredSampleSize
from steelyard.risk_estimation.arguments import parse_loss_range
from steelyard.validation import check_level, validate_integer, validate_positive

_MAX_SAMPLE_SIZE = 10**18
_MAX_CANDIDATES = 10**9


@public_api
def records_needed(
    tolerance: float,
    *,
    level: ConfidenceLevel = 0.95,
    variance: LossVariance = None,
    loss_range: LossRange = None,
    candidates: Annotated[int, Option(_("How many must be within it at once."), "N")] = 1,
    lang: Language = None,
) -> RecordsNeeded:
    """Count the independent records that put the mean loss within `tolerance` of the expected loss.

    At least one of `variance` and `loss_range` is required.

    Parameters
    ----------
    tolerance : float
        The largest acceptable absolute error of the mean loss.
    level : float, default 0.95
        The probability that the error is within `tolerance`.
    variance : float, optional
        The population variance of one record's loss. The default is the largest that `loss_range` allows.
    loss_range : pair of float, optional
        The minimum and maximum possible loss of one record.
    candidates : int, default 1
        The number of candidates that must all be within `tolerance` at once.
    lang : {"en", "zh"}, optional
        The language of errors and of the printed result. The default is the locale's.

    Returns
    -------
    RecordsNeeded
        The smallest sample size with a finite-sample guarantee, and the size from each applicable method.

    Examples
    --------
    >>> import steelyard as sy
    >>> result = sy.records_needed(0.01, loss_range=(0, 1))
    >>> result.n, result.method
    (18445, 'hoeffding')
    """
    check_level(level)
    epsilon = _parse_decimal(validate_positive("tolerance", tolerance))
    candidates = validate_integer("candidates", candidates, 1, _MAX_CANDIDATES)
    alpha = (1 - _parse_decimal(level)) / candidates
    bounds = None if loss_range is None else parse_loss_range(loss_range)
    width = None
    if bounds is not None and math.isfinite(bounds[1] - bounds[0]):
        width = _parse_decimal(bounds[1]) - _parse_decimal(bounds[0])
    loss_variance = _resolve_variance(variance, width)
    sizes = _compute_sample_sizes(epsilon, alpha, loss_variance, width, is_variance_stated=variance is not None)
    smallest = min((size for size in sizes if size.guarantee == "finite_sample"), key=lambda size: size.n)

    assumptions: list[str] = [
        _("The records are independent of each other."),
        _("The predictions were made without these outcomes, and no other candidates were tried on them."),
    ]
    if variance is not None:
        assumptions.append(_("The true variance of the loss is at most {variance}.", variance=format_number(variance)))
    if bounds is not None and width is not None:
        low, high = map(format_number, bounds)
        assumptions.append(_("No loss can be below {low} or above {high}.", low=low, high=high))
    return RecordsNeeded(
        n=smallest.n,
        method=smallest.method,
        methods=sizes,
        tolerance=float(tolerance),
        level=level,
        variance=float(loss_variance),
        loss_range=None if bounds is None else list(bounds),
        candidates=candidates,
        assumptions=assumptions,
        scope=_(
            "A finite-sample count is enough for any distribution that meets the assumptions. Clustered or weighted "
            "records count for less, and a variance taken from a sample makes every count an estimate."
        ),
    )


def _parse_decimal(value: float) -> Fraction:
    """Use the shortest decimal form, so that σ² = 1, ε = 0.1 and level 0.95 give 2,000 records and not 2,001."""
    return Fraction(repr(float(value)))


def _resolve_variance(variance: float | None, width: Fraction | None) -> Fraction:
    """Check the stated variance against Popoviciu's bound width²/4, which is also the default."""
    if variance is None:
        if width is None:
            raise InputError(_("Give the variance of one record's loss as variance=, or its range as loss_range=."))
        return width**2 / 4
    stated_variance = _parse_decimal(validate_positive("variance", variance))
    if width is not None and stated_variance > width**2 / 4:
        raise InputError(
            _(
                "A loss within loss_range cannot have a variance above {maximum}. Correct variance= or loss_range=.",
                maximum=format_number(float(width**2 / 4)),
            )
        )
    return stated_variance


def _compute_sample_sizes(
    epsilon: Fraction, alpha: Fraction, variance: Fraction, width: Fraction | None, is_variance_stated: bool
) -> list[RequiredSampleSize]:
    if max(variance / alpha, width**2 if width else 0) / epsilon**2 > _MAX_SAMPLE_SIZE:
        raise InputError(_("This tolerance needs more than 10¹⁸ records. Use a wider tolerance."))
    sizes = []

    def add_size(method: str, n: Fraction | float, guarantee: Guarantee, formula: str) -> None:
        sizes.append(RequiredSampleSize(method=method, n=max(1, math.ceil(n)), guarantee=guarantee, formula=formula))

    relative_variance, log_term = float(variance / epsilon**2), math.log(2 / alpha)
    add_size("chebyshev", variance / (alpha * epsilon**2), "finite_sample", "σ²/(α·ε²)")
    if width is not None:
        relative_width = float(width / epsilon)
        add_size("hoeffding", relative_width**2 * log_term / 2, "finite_sample", "b²·ln(2/α)/(2ε²)")
        if is_variance_stated:
            bernstein_size = 2 * (relative_variance + relative_width / 3) * log_term
            add_size("bernstein", bernstein_size, "finite_sample", "2(σ² + b·ε/3)·ln(2/α)/ε²")
            # The half-width that `risk` reports if the sample variance equals σ² is a quadratic in 1/√n.
            linear = math.sqrt(2 * relative_variance * math.log(4 / alpha))
            quadratic = 7 * relative_width * math.log(4 / alpha) / 3
            empirical_size = 1 + ((linear + math.sqrt(linear**2 + 4 * quadratic)) / 2) ** 2
            formula = "σ·√(2L/n) + 7b·L/(3(n − 1)) ≤ ε, L = ln(4/α)"
            add_size("empirical_bernstein", empirical_size, "approximate", formula)
    add_size("normal", NormalDist().inv_cdf(float(alpha) / 2) ** 2 * relative_variance, "approximate", "z²·σ²/ε²")
    return sizes

"""The public function `compare_nested`: the extra-sum-of-squares F test, or the likelihood-ratio test."""

import math
import os
from typing import Annotated

lazy from scipy.special import chdtrc, fdtrc

from steelyard.comparison.nesting import check_nesting
from steelyard.errors import InputError
from steelyard.estimation.verify import require_fit
from steelyard.i18n import _, join_messages
from steelyard.objective.aggregates import get_aggregate
from steelyard.objective.losses.base import SmoothLoss
from steelyard.objective.losses.registry import read_loss
from steelyard.objective.objective import specifies_variance
from steelyard.options import Language, Option
from steelyard.results.comparable import find_differences
from steelyard.results.fit import Fit
from steelyard.results.grouped_fit import Fits
from steelyard.results.nested_comparison import NestedComparison, NestedModel
from steelyard.results.result import public_api
from steelyard.results.saved import load_if_path
from steelyard.tolerances import LOCAL_VALUE_TOLERANCE, PREDICTION_ROUNDING

type FitOrPath = Annotated[Fit | str | os.PathLike[str], Option(syntax="path")]


@public_api
def compare_nested(reduced: FitOrPath, full: FitOrPath, *, lang: Language = None) -> NestedComparison:
    """Test whether a model fits significantly better than a special case of it.

    Parameters
    ----------
    reduced, full : Fit, str or path-like
        Fits to the same records under the same objective, or their saved files.
    lang : {"en", "zh"}, optional
        The language of the result and of errors.

    Returns
    -------
    NestedComparison

    Examples
    --------
    >>> import steelyard as sy
    >>> data = {"x": [0, 1, 2, 3], "y": [1, 2, 2, 4]}
    >>> test = sy.compare_nested(sy.fit(data, "y ~ 1"), sy.fit(data, "y ~ x"))
    >>> round(test.statistic, 2), round(test.p_value, 3)
    (11.57, 0.077)
    """
    reduced, full = _load_joint_fit(reduced), _load_joint_fit(full)
    _check_comparable(reduced, full)
    loss, record_count = _read_likelihood_loss(reduced, full), _count_observations(full)
    reduced_count, full_count = _count_parameters(reduced), _count_parameters(full)
    if reduced_count >= full_count:
        raise InputError(
            _(
                "The reduced fit must have fewer free parameters than the full one, but has {reduced} against {full}. "
                "Give the reduced fit first.",
                reduced=reduced_count,
                full=full_count,
            )
        )
    is_identified = check_nesting(reduced, full)
    reduced_deviance, full_deviance = _compute_deviance(reduced, loss), _compute_deviance(full, loss)
    if reduced_deviance < full_deviance * (1 - PREDICTION_ROUNDING - LOCAL_VALUE_TOLERANCE):
        raise InputError(
            _("The full fit is worse than the reduced one, so it is not at its optimum. Refit it with another start=.")
        )
    dof, gain = full_count - reduced_count, max(reduced_deviance - full_deviance, 0.0)
    is_overdispersed = full.uncertainty.method == "robust"
    has_known_dispersion = (full.chi_square is not None or loss.loss_per_nat is not None) and not is_overdispersed
    residual_dof = None if has_known_dispersion else record_count - full_count
    if residual_dof is None:
        statistic, p_value = gain, chdtrc(dof, gain)
    elif full_deviance > LOCAL_VALUE_TOLERANCE**2 * reduced_deviance and residual_dof > 0:
        statistic = gain / dof / (full_deviance / residual_dof)
        p_value = fdtrc(dof, residual_dof, statistic)
    else:
        raise InputError(_("The full fit has no residual error, so there is no F test. Give known errors as sigma."))

    def summarise_fit(fit: Fit, parameter_count: int, deviance: float) -> NestedModel:
        """The AICc is that of Hurvich and Tsai (1989). An estimated dispersion counts as a parameter."""
        count, aicc = parameter_count + (not has_known_dispersion), None
        if record_count > count + 1:
            misfit = deviance if has_known_dispersion else record_count * math.log(deviance / record_count)
            aicc = misfit + 2 * count * record_count / (record_count - count - 1)
        return NestedModel(model=fit.model.text, parameter_count=parameter_count, value=fit.value or 0.0, aicc=aicc)

    notes: list[str] = []
    if not is_identified:  # Davies (1977)
        notes.append(
            _("Under the reduced model a parameter of the full one has no effect, so the p-value may be too small.")
        )
    if is_overdispersed:
        notes.append(_("The outcomes are overdispersed, so this is the quasi-likelihood F test."))
    if full.uncertainty.adjusted is not None:
        notes.append(_("The residuals reject a constant variance, which this test assumes. Use precision weights."))
    return NestedComparison(
        test="likelihood_ratio" if has_known_dispersion else "f",
        statistic=statistic,
        dof=dof,
        residual_dof=residual_dof,
        p_value=float(p_value),
        reduced=summarise_fit(reduced, reduced_count, reduced_deviance),
        full=summarise_fit(full, full_count, full_deviance),
        n=full.n,
        notes=notes,
        scope=_(
            "The test is exact for linear least squares with independent normal errors, and otherwise approximate. A "
            "large p-value does not show that the reduced model is true."
        ),
    )._add_input_paths(*reduced._input_paths, *full._input_paths)


def _load_joint_fit(fit_or_path: Fit | str | os.PathLike[str]) -> Fit:
    result = load_if_path(fit_or_path)
    if isinstance(result, Fits):
        raise InputError(
            _('compare_nested needs one fit to all groups. With by=, pass shared_params=[] (--shared-params "").')
        )
    return require_fit(result)


def _check_comparable(reduced: Fit, full: Fit) -> None:
    differences: list[str] = list(find_differences(reduced, full))
    settings = [(fit.objective.weight_kind, fit.objective.sigma) for fit in (reduced, full)]
    if not differences and settings[0] != settings[1]:
        differences.append(_("The fits differ in weight_kind or sigma."))
    columns = [(fit.data.numbers, fit.data.labels, fit._is_exact) for fit in (reduced, full)]
    if not differences and columns[0] == columns[1] and reduced.data.digest != full.data.digest:
        differences.append(_("The input columns have different values."))
    if differences:
        requirement = _("compare_nested needs two fits to the same records under the same objective.")
        raise InputError(join_messages([requirement, *differences]))


def _read_likelihood_loss(reduced: Fit, full: Fit) -> SmoothLoss:
    """Return the loss, after checking that each fit maximises a likelihood at an interior point."""
    objective, loss = full.objective, read_loss(full.objective.loss)
    is_deviance = isinstance(loss, SmoothLoss) and (loss.loss_per_nat or loss.expected_curvature) is not None
    if not is_deviance or get_aggregate(objective.aggregate).epigraph or objective.penalty or reduced.objective.penalty:
        raise InputError(
            _(
                "compare_nested needs a sum or mean of squared, poisson, gamma or log loss, with no penalty. Compare "
                "other fits by cross-validation, with risk."
            )
        )
    assert isinstance(loss, SmoothLoss)
    for fit in (reduced, full):
        if not fit.answered:
            raise InputError(
                _(
                    "The fit of {model} is {status}, so it has no optimum to test.",
                    model=fit.model.text,
                    status=fit.status,
                )
            )
        is_robust = fit.uncertainty.method == "robust" and loss.loss_per_nat is None
        if fit.cluster or fit.time or is_robust or not specifies_variance(objective.weights, objective.weight_kind):
            raise InputError(
                _(
                    "compare_nested needs independent records, classical standard errors, and precision or frequency "
                    "weights if any. Otherwise estimate the difference with derived=."
                )
            )
        if fit.uncertainty.factor is None or fit.uncertainty.note:
            problem = _("The fit of {model} cannot be tested.", model=fit.model.text)
            raise InputError(join_messages([problem, *filter(None, [fit.uncertainty.note])]))
    return loss


def _count_parameters(fit: Fit) -> int:
    """The covariance factor has a column for each direction that is feasible and identified."""
    assert fit.uncertainty.factor is not None
    if fit.absorbed is not None:  # the factor may omit the levels, and has a zero row for each absorbed regressor
        return fit.absorbed.rank + sum(map(any, fit.uncertainty.factor))
    if fit.uncertainty.shared_column_count is not None:
        return len(fit.model.parameters) - len(fit.uncertainty.invalid)
    return len(fit.uncertainty.factor[0])


def _count_observations(fit: Fit) -> float:
    if fit.objective.weight_kind != "frequency":
        return float(fit.n)
    if get_aggregate(fit.objective.aggregate).divides_by_weight:
        return fit.objective.denominator
    if fit.uncertainty.method == "classical" and fit.uncertainty.dof is not None:
        return fit.uncertainty.dof + _count_parameters(fit)
    raise InputError(_('With frequency weights, compare_nested needs fits under aggregate="mean".'))


def _compute_deviance(fit: Fit, loss: SmoothLoss) -> float:
    """Return −2·log-likelihood up to a constant, times the dispersion if that is unknown."""
    if fit.chi_square is not None:
        return fit.chi_square.statistic
    total = get_aggregate(fit.objective.aggregate).inverse_transform(fit.value) * fit.objective.denominator
    return float(total if loss.loss_per_nat is None else 2 * total / loss.loss_per_nat)
